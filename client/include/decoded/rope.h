/* A model's rotary position embedding (RoPE), as the table of frequencies and the factor that the
 * ops rope, gqa_append and mla_append take. The arithmetic is that of transformers. */
#ifndef DECODED_ROPE_H
#define DECODED_ROPE_H

#include <decoded/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum dcd_rope_kind {
    DCD_ROPE_DEFAULT,
    DCD_ROPE_LINEAR,
    DCD_ROPE_YARN,
    DCD_ROPE_LLAMA3
} dcd_rope_kind;

/* The `rope_parameters` of a config.json. Leave 0 for a key that it lacks. */
typedef struct dcd_rope {
    dcd_rope_kind kind;
    int32_t dims; /* how many values of a head turn: head_dim * partial_rotary_factor */
    double theta;
    double factor;           /* all kinds but the default */
    double original_context; /* YaRN, llama3: original_max_position_embeddings */
    double beta_fast, beta_slow, mscale, mscale_all_dim, attention_factor; /* YaRN; optional */
    int32_t exact_bounds;                     /* YaRN: 1 where `truncate` is false */
    double low_freq_factor, high_freq_factor; /* llama3 */
} dcd_rope;

/* Writes dims / 2 frequencies, and the ops' `scale` or `rope_scale`, which only YaRN moves from 1.
 * DCD_BAD_ARGUMENT names a parameter that is missing or out of range. */
dcd_code dcd_rope_frequencies(const dcd_rope *rope, float *frequencies, double *scale,
                              dcd_error *error);

/* The sm_scale of mla_decode for a DeepSeek or GLM model. `qk_head_dim` is the sum of its
 * qk_nope_head_dim and qk_rope_head_dim. */
double dcd_mla_sm_scale(const dcd_rope *rope, int qk_head_dim);

#ifdef __cplusplus
}
#endif
#endif
