/* What a folder says of its model, apart from the arithmetic. */
#ifndef DECODED_MODELS_DESCRIBE_H
#define DECODED_MODELS_DESCRIBE_H

#include "client/checkpoint/files.h"
#include "client/models/config.h"

/* Fills in the name, source, vocabulary, context, end tokens and sampling defaults. `text` is the
 * text model's part of config.json, and keeps the first mistake. */
void describe_model(checkpoint *files, config *text, const dcd_add_options *options,
                    dcd_model_spec *spec);

#endif
