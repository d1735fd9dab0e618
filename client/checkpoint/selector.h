/* The lists by which a quantisation config picks layers. An entry is one of:
 *
 *   lm_head, model.layers.3.mlp.experts    a module, which brings those within it
 *   re:.*down_proj$                        a regular expression of Python's, from the start
 *   model.layers.3*                        a shell pattern
 *   Linear                                 a class of module
 *
 * A name comes before a pattern, and a pattern before a class. */
#ifndef DECODED_CHECKPOINT_SELECTOR_H
#define DECODED_CHECKPOINT_SELECTOR_H

#include "client/checkpoint/arena.h"

#include <jansson.h>

/* What an entry is taken to mean when its layers cannot be told from their names. */
typedef enum unsure { UNSURE_PICKS_NONE, UNSURE_PICKS_ALL } unsure;

typedef struct selector {
    json_t *names; /* the address of each one's value */
    struct pattern *patterns;
    const void *linear, *embedding; /* the classes' values */
    const void *unsure;
    bool whole_names; /* a module's name picks that module alone */
} selector;

/* `value` is what selector_find gives for the layers that the entry picks. */
void selector_add(selector *list, arena *memory, const char *entry, const void *value, unsure rule);
/* NULL if no entry picks the layer. */
const void *selector_find(const selector *list, const char *layer);
void selector_free(selector *list);

#endif
