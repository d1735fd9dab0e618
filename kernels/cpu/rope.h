/* What is done to a head before attention: an RMS norm, and the turn of its position. */
#ifndef DECODED_KERNELS_CPU_ROPE_H
#define DECODED_KERNELS_CPU_ROPE_H

#include "kernels/cpu/kernel.h"

/* One token's, times the rotation's scale. */
typedef struct token_turns {
    const rotation_args *rotation;
    float cos[ROPE_MAX_PAIRS], sin[ROPE_MAX_PAIRS];
} token_turns;

void find_turns(const rotation_args *rotation, int64_t token, token_turns *found);
void turn_head(const token_turns *turns, float *values);
/* Only the values that turn, of each of a token's heads. `to` may be `from`. */
void turn_heads(const token_turns *turns, const operand *from, const operand *to, int64_t token,
                int heads);

/* Does nothing if there is no weight. `count` is at most MLA_VALUE. */
void norm_head(float *values, int count, const operand *weight, float offset, float eps);

#endif
