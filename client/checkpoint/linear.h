/* A checkpoint's linear layer: which tensors make it, and what they mean.
 *
 *                           weights          group scales    factors
 *   16 bits                 weight
 *   NVFP4, ModelOpt         weight           weight_scale    weight_scale_2
 *   NVFP4, compressed-t.    weight_packed    weight_scale    1 / weight_global_scale
 *   e4m3                    weight                           weight_scale or weight_scale_inv
 *
 * Fused experts are one 3-D tensor under the layer's own name, and its parts follow a "_". */
#ifndef DECODED_CHECKPOINT_LINEAR_H
#define DECODED_CHECKPOINT_LINEAR_H

#include "client/checkpoint/files.h"

enum { NVFP4_GROUP = 16, FP8_BLOCK = 128 };

/* Lies under a router's name, and is no part of its product. */
#define ROUTER_BIAS "e_score_correction_bias"
/* What GPTQ and AWQ, HQQ, FP-Quant and torchao call their weights. Such a layer gets its cause. */
#define FOREIGN_WEIGHTS "qweight W_q dqweight _weight_qdata"

typedef enum weight_format { FORMAT_BF16, FORMAT_F16, FORMAT_NVFP4, FORMAT_FP8 } weight_format;

/* Floats that multiply the weights: `down` by `across` of them for each matrix. */
typedef struct factor_grid {
    const stored_tensor *tensor; /* NULL in 16 bits */
    int64_t down, across;        /* more than one across means blocks of FP8_BLOCK columns */
    int64_t rows;                /* that each covers */
    bool shared;                 /* all matrices have the same */
    bool divides;
} factor_grid;

typedef struct linear {
    weight_format format;
    int64_t experts; /* 0 for a single matrix */
    int64_t rows, columns;
    const stored_tensor *weights, *scales, *bias; /* `scales` are NVFP4's; `bias` may be NULL */
    factor_grid factors;
    bool fused;
} linear;

/* DCD_NOT_FOUND if `name` is no matrix, as a norm is not. DCD_BAD_ARGUMENT, with the cause, unless
 * every tensor under the name, and all that the configuration says of it, is understood. */
dcd_code linear_find(const checkpoint *files, const char *name, linear *layer, dcd_error *error);
/* For a caller that has no model to tell it the layer's layout. */
dcd_code linear_find_alone(const checkpoint *files, const char *name, linear *layer,
                           dcd_error *error);
/* Whether a tensor's name ends as that of a part which leaves the product alone, such as an input
 * scale. */
bool is_idle_part(const char *tensor_name);

const char *format_op(weight_format format);
static inline int64_t format_row_bytes(weight_format format, int64_t columns) {
    return format == FORMAT_NVFP4 ? columns / 2 : format == FORMAT_FP8 ? columns : columns * 2;
}

/* The down * across factors of one matrix, ready to multiply. */
dcd_code linear_read_factors(const linear *layer, int64_t expert, float *values, dcd_error *error);
/* The factors as a GEMV takes them: the argument's name, its layout and its values. */
const char *linear_factor_argument(const linear *layer);
dcd_layout linear_factor_layout(const linear *layer);
dcd_code linear_fill_factors(const linear *layer, float *values, dcd_error *error);

bool is_float(dcd_dtype dtype);
/* `count` values of a tensor whose dtype is_float. */
dcd_code read_floats(const stored_tensor *tensor, int64_t first, int64_t count, float *values,
                     dcd_error *error);

#endif
