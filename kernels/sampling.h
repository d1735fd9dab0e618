/* What the CPU and GPU kernels of `sample` share: a row's settings, and what they do to a logit. */
#ifndef DECODED_KERNELS_SAMPLING_H
#define DECODED_KERNELS_SAMPLING_H

#include "kernels/draws.h"
#include "proto/ops/ops.h"

/* A row of the settings table, with whatever can have no effect turned off. */
typedef struct sampling {
    float temperature; /* 0: greedy */
    int32_t top_k;     /* 0: off, like the next two */
    float top_p, min_p;
    float presence, frequency, repetition;
    uint32_t flags;
    int32_t penalised; /* not a bool, whose padding an AMD GPU would copy through scratch */
} sampling;

FORMAT_FUNCTION bool is_within(float value, float least, float most) {
    return value >= least && value <= most;
}

/* The column of a setting that is out of range or needs a table that the call lacks, or else -1. */
FORMAT_FUNCTION int find_bad_setting(const sample_args *args, const float *row) {
    const float most = SAMPLE_MAX_SETTING;
    const float flags = row[SAMPLE_FLAGS];
    const float repetition = row[SAMPLE_REPETITION];
    const float penalty = args->counts.dtype ? most : 0;
    if (!is_within(row[SAMPLE_TEMPERATURE], 0, args->seeds.dtype ? most : 0))
        return SAMPLE_TEMPERATURE;
    if (!(row[SAMPLE_TOP_K] >= 0)) return SAMPLE_TOP_K;
    if (!is_within(row[SAMPLE_TOP_P], 0, 1)) return SAMPLE_TOP_P;
    if (!is_within(row[SAMPLE_MIN_P], 0, 1)) return SAMPLE_MIN_P;
    if (!is_within(row[SAMPLE_PRESENCE], -penalty, penalty)) return SAMPLE_PRESENCE;
    if (!is_within(row[SAMPLE_FREQUENCY], -penalty, penalty)) return SAMPLE_FREQUENCY;
    if (repetition != 0 && repetition != 1 && !is_within(repetition, 1 / most, penalty))
        return SAMPLE_REPETITION;
    if (!is_within(flags, 0, 15) || flags != (float)(int)flags) return SAMPLE_FLAGS;
    return (uint32_t)flags & ~args->known_flags ? SAMPLE_FLAGS : -1;
}

/* `row` has no bad setting. A given token is only scored. */
FORMAT_FUNCTION sampling read_sampling(const float *row, int32_t vocabulary, bool given) {
    sampling s = {0, 0, 0, 0, 0, 0, 1, (uint32_t)row[SAMPLE_FLAGS], false};
    if (s.flags & SAMPLE_WANTS_TOP) s.flags |= SAMPLE_WANTS_LOGPROB;
    if (given) {
        s.flags = (s.flags & SAMPLE_WANTS_TOP) | SAMPLE_WANTS_LOGPROB;
        return s;
    }
    s.presence = row[SAMPLE_PRESENCE];
    s.frequency = row[SAMPLE_FREQUENCY];
    if (row[SAMPLE_REPETITION] != 0) s.repetition = row[SAMPLE_REPETITION];
    s.penalised = s.presence != 0 || s.frequency != 0 || s.repetition != 1;
    if (row[SAMPLE_TEMPERATURE] < 1e-5F) return s;
    s.temperature = row[SAMPLE_TEMPERATURE];
    if (row[SAMPLE_TOP_K] < (float)vocabulary) s.top_k = (int32_t)row[SAMPLE_TOP_K];
    if (row[SAMPLE_TOP_P] < 1) s.top_p = row[SAMPLE_TOP_P];
    s.min_p = row[SAMPLE_MIN_P];
    return s;
}

FORMAT_FUNCTION bool is_filtered(const sampling *s) {
    return s->top_k > 0 || s->top_p > 0 || s->min_p > 0;
}

/* The logit that the draw sees. +inf stands for a NaN too, which no mask may hide. No sum follows a
 * product, so no compiler can fuse them, and every copy of this code gives the same bits. */
FORMAT_FUNCTION float adjust_logit(const sampling *s, float logit, float bias, int32_t count,
                                   bool allowed) {
    const int32_t generated = count & (SAMPLE_IN_PROMPT - 1);
    float z = logit + bias;
    if (count != 0) {
        z *= z > 0 ? 1 / s->repetition : s->repetition;
        z = fmaf(-s->frequency, (float)generated, z) - (generated > 0 ? s->presence : 0);
    }
    if (!(z < INFINITY)) return INFINITY;
    return allowed ? z : -INFINITY;
}

/* The inverse of float_to_rank. */
FORMAT_FUNCTION float rank_to_float(uint32_t rank) {
    return bits_to_float(rank >> 31 ? rank ^ 1U << 31 : ~rank);
}

/* A token and its score, as an integer that is larger for a higher score, then for a lower token.
 */
FORMAT_FUNCTION uint64_t candidate(float score, int32_t token) {
    return (uint64_t)float_to_rank(score) << 32 | ~(uint32_t)token;
}
FORMAT_FUNCTION float score_of(uint64_t found) { return rank_to_float((uint32_t)(found >> 32)); }
FORMAT_FUNCTION int32_t token_of(uint64_t found) { return (int32_t) ~(uint32_t)found; }

/* The token, or why there is none. */
FORMAT_FUNCTION int32_t outcome_of(uint64_t best) {
    if (score_of(best) == INFINITY) return SAMPLE_NOT_FINITE;
    return score_of(best) > -INFINITY ? token_of(best) : (int32_t)SAMPLE_NOTHING_ALLOWED;
}

#endif
