/* What a checkpoint's configuration says of its linear layers.
 *
 * The tensors tell a layer's format. The configuration can add what they do not show, such as a
 * rotation of the input. So every key and value of it must be known to change nothing; any other
 * raises a doubt about the layers that it may concern, and those are refused. */
#ifndef DECODED_CHECKPOINT_QUANTIZATION_H
#define DECODED_CHECKPOINT_QUANTIZATION_H

#include "client/checkpoint/arena.h"

#include <jansson.h>

/* The e4m3 formats have a scale for the tensor, for each row, or for each block. */
typedef enum declared_format {
    DECLARED_16_BIT,
    DECLARED_NVFP4,
    DECLARED_FP8_TENSOR,
    DECLARED_FP8_ROWS,
    DECLARED_FP8_BLOCKS
} declared_format;

typedef struct quantization {
    arena memory;
    struct rule *rules;
} quantization;

/* `config` is config.json and `modelopt` hf_quant_config.json. Either may be NULL. */
dcd_code quantization_read(quantization *settings, json_t *config, json_t *modelopt,
                           dcd_error *error);
/* A safetensors file's own, or NULL. */
void quantization_read_metadata(quantization *settings, json_t *metadata);
/* Raises a doubt about every layer. */
void quantization_doubt_all(quantization *settings, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void quantization_free(quantization *settings);

/* Why the layer may mean something else than its tensors show, or NULL. */
const char *quantization_doubt(const quantization *settings, const char *layer, bool is_quantised);
/* The format that an export with this configuration gives the layer. */
declared_format quantization_format(const quantization *settings, const char *layer);

#endif
