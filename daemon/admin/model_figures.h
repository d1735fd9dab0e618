/* What the stats and the metrics tell of each model. */
#ifndef DECODED_DAEMON_ADMIN_MODEL_FIGURES_H
#define DECODED_DAEMON_ADMIN_MODEL_FIGURES_H

#include "daemon/model/models.h"

enum { MODEL_FIGURES = 17 };

typedef struct model_figure {
    const char *name, *help;
    uint64_t value;
    bool only_rises;
} model_figure;

typedef struct model_figures {
    model_figure each[MODEL_FIGURES];
} model_figures;

model_figures figures_of_model(const model *m);

#endif
