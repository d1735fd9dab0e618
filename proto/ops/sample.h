/* sample: from logits to tokens, with settings and tables for each slot. */
#ifndef DECODED_PROTO_OPS_SAMPLE_H
#define DECODED_PROTO_OPS_SAMPLE_H

#include "proto/ops/declare.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    SAMPLE_MAX_VOCABULARY = 1 << 24,
    SAMPLE_TOP_COUNT = 20,
    SAMPLE_IN_PROMPT = 1 << 30, /* in `counts`; the bits below it count generated tokens */
};

/* The columns of `settings`. A 0 turns each one off, so a row of zeros is greedy. */
#define SAMPLE_SETTING_MAP(X)                                                                      \
    X(TEMPERATURE, "temperature", "0 to 1e6, and `seeds` unless it is 0")                          \
    X(TOP_K, "top_k", "0 or more")                                                                 \
    X(TOP_P, "top_p", "0 to 1")                                                                    \
    X(MIN_P, "min_p", "0 to 1")                                                                    \
    X(PRESENCE, "presence penalty", "-1e6 to 1e6, and `counts` unless it is 0")                    \
    X(FREQUENCY, "frequency penalty", "-1e6 to 1e6, and `counts` unless it is 0")                  \
    X(REPETITION, "repetition penalty", "0, or 1e-6 to 1e6, and `counts` unless it is 0 or 1")     \
    X(FLAGS, "flags", "a sum of 1, 2, 4 and 8, and the tensors that those name")
enum {
#define X(constant, name, range) SAMPLE_##constant,
    SAMPLE_SETTING_MAP(X)
#undef X
        SAMPLE_SETTING_COUNT
};
#define SAMPLE_MAX_SETTING 1e6F

enum { SAMPLE_USES_BIAS = 1, SAMPLE_USES_MASK = 2, SAMPLE_WANTS_LOGPROB = 4, SAMPLE_WANTS_TOP = 8 };

/* What `tokens` holds for a row that has none. */
enum {
    SAMPLE_SKIPPED = -1,
    SAMPLE_NOT_FINITE = -2,
    SAMPLE_NOTHING_ALLOWED = -3,
    SAMPLE_BAD_ROW = -4, /* its slot, its settings or its given token */
};

#define SAMPLE_TENSORS(X)                                                                          \
    X(SAMPLE_LOGITS, logits, 2, INPUT, "[B, V] f32")                                               \
    X(SAMPLE_SLOTS, slots, 1, INPUT | INDEX, "[B] each row's slot in the tables; negative skips")  \
    X(SAMPLE_POSITIONS, positions, 1, INPUT | INDEX, "[B] with the seed, decides a draw")          \
    X(SAMPLE_GIVEN, given, 1, INPUT | OPTIONAL | INDEX, "[B] a token to score; negative draws")    \
    X(SAMPLE_SETTINGS, settings, 2, INPUT | OPTIONAL, "[slots, 8] f32; zeros are greedy")          \
    X(SAMPLE_SEEDS, seeds, 2, INPUT | OPTIONAL, "[slots, 2] i32: the low and the high half")       \
    X(SAMPLE_COUNTS, counts, 2, UPDATED | OPTIONAL, "[slots, V] i32, for the penalties")           \
    X(SAMPLE_BIAS, bias, 2, INPUT | OPTIONAL, "[slots, V] f32")                                    \
    X(SAMPLE_MASK, mask, 2, INPUT | OPTIONAL, "[slots, ceil(V / 32)] i32; a set bit allows")       \
    X(SAMPLE_LAST_TOKENS, last_tokens, 1, UPDATED | OPTIONAL, "[slots] i32")                       \
    X(SAMPLE_TOKENS, tokens, 1, OUTPUT, "[B] i32")                                                 \
    X(SAMPLE_LOGPROBS, logprobs, 1, OUTPUT | OPTIONAL, "[B] f32")                                  \
    X(SAMPLE_TOP_TOKENS, top_tokens, 2, OUTPUT | OPTIONAL, "[B, 20] i32")                          \
    X(SAMPLE_TOP_LOGPROBS, top_logprobs, 2, OUTPUT | OPTIONAL, "[B, 20] f32")
#define SAMPLE_OPTIONS(X)                                                                          \
    X(SAMPLE_STRICT, strict, FLAG(true), "a row that gets no token makes the call bad_index")
enum { SAMPLE_TENSORS(OP_CONSTANT) };
enum { SAMPLE_OPTIONS(OP_CONSTANT) };

typedef struct sample_shape {
    int32_t batch, vocabulary;
} sample_shape;

typedef struct sample_args {
    sample_shape shape;
    SAMPLE_TENSORS(OP_OPERAND)
    int32_t slot_count;
    uint32_t known_flags; /* those whose tensors the call has */
    bool strict;
} sample_args;

/* Two faults of a row name no index: that of `tokens` holds what the row got, and that of
 * `settings` the column. DCD_OK for any other tensor. */
dcd_code sample_fault_error(int tensor, int32_t row, int32_t value, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
