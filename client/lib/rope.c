/* Each kind of scaling divides a share of every frequency by the factor. Frequencies are worked out
 * in f32, as in training: at position 2^18, their last bit is a hundredth of a radian. */
#include "proto/error.h"

#include <decoded/rope.h>
#include <math.h>

static dcd_code expect_above(const char *name, double value, double least, dcd_error *error) {
    if (value > least && isfinite(value)) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "RoPE's %s: got %g, needs a number above %g", name, value,
                least);
}

static double or_else(double value, double usual) { return value != 0 ? value : usual; }

static dcd_code check_rope(const dcd_rope *rope, dcd_error *error) {
    if ((unsigned)rope->kind > DCD_ROPE_LLAMA3)
        return fail(error, DCD_BAD_ARGUMENT, "RoPE has no kind %d", (int)rope->kind);
    if (rope->dims < 2 || rope->dims % 2 != 0)
        return fail(error, DCD_BAD_ARGUMENT, "RoPE turns pairs of values, so it cannot turn %d",
                    rope->dims);
    TRY(expect_above("rope_theta", rope->theta, 1, error));
    if (rope->kind == DCD_ROPE_DEFAULT) return DCD_OK;
    TRY(expect_above("factor", rope->factor, 0, error));
    if (rope->kind == DCD_ROPE_LINEAR) return DCD_OK;
    TRY(expect_above("original_max_position_embeddings", rope->original_context, 0, error));
    if (rope->kind == DCD_ROPE_YARN) {
        TRY(expect_above("beta_fast", or_else(rope->beta_fast, 1), 0, error));
        return expect_above("beta_slow", or_else(rope->beta_slow, 1), 0, error);
    }
    TRY(expect_above("low_freq_factor", rope->low_freq_factor, 0, error));
    return expect_above("high_freq_factor", rope->high_freq_factor, rope->low_freq_factor, error);
}

static double ramp(double x, double low, double high) {
    return fmin(fmax((x - low) / (high - low), 0), 1);
}

/* The pair that makes this many turns within the original context. */
static double pair_with_turns(const dcd_rope *rope, double turns) {
    return rope->dims * log(rope->original_context / (2 * M_PI * turns)) / (2 * log(rope->theta));
}

static double yarn_share(const dcd_rope *rope, int pair) {
    double low = pair_with_turns(rope, or_else(rope->beta_fast, 32));
    double high = pair_with_turns(rope, or_else(rope->beta_slow, 1));
    low = fmax(rope->exact_bounds ? low : floor(low), 0);
    high = fmin(rope->exact_bounds ? high : ceil(high), rope->dims - 1);
    return ramp(pair, low, low == high ? high + 0.001 : high);
}

static double slowed_share(const dcd_rope *rope, int pair, double frequency) {
    if (rope->kind == DCD_ROPE_LINEAR) return 1;
    if (rope->kind == DCD_ROPE_YARN) return yarn_share(rope, pair);
    const double turns = rope->original_context * frequency / (2 * M_PI);
    return 1 - ramp(turns, rope->low_freq_factor, rope->high_freq_factor);
}

static double yarn_gain(const dcd_rope *rope, double mscale) {
    return rope->factor > 1 ? 0.1 * mscale * log(rope->factor) + 1 : 1;
}

static double yarn_scale(const dcd_rope *rope) {
    if (rope->attention_factor != 0) return rope->attention_factor;
    if (rope->mscale == 0 || rope->mscale_all_dim == 0) return yarn_gain(rope, 1);
    return yarn_gain(rope, rope->mscale) / yarn_gain(rope, rope->mscale_all_dim);
}

dcd_code dcd_rope_frequencies(const dcd_rope *rope, float *frequencies, double *scale,
                              dcd_error *error) {
    REQUIRE(rope);
    TRY(check_rope(rope, error));
    REQUIRE(frequencies);
    REQUIRE(scale);
    for (int pair = 0; pair < rope->dims / 2; pair++) {
        const float plain = 1 / powf((float)rope->theta, (float)(2 * pair) / (float)rope->dims);
        frequencies[pair] = plain;
        if (rope->kind == DCD_ROPE_DEFAULT) continue;
        const double share = slowed_share(rope, pair, plain);
        frequencies[pair] = (float)(plain * (1 - share + share / rope->factor));
    }
    *scale = rope->kind == DCD_ROPE_YARN ? yarn_scale(rope) : 1;
    return DCD_OK;
}

double dcd_mla_sm_scale(const dcd_rope *rope, int qk_head_dim) {
    const bool scaled = rope && rope->kind != DCD_ROPE_DEFAULT;
    const double gain = scaled ? yarn_gain(rope, rope->mscale_all_dim) : 1;
    return gain * gain / sqrt(qk_head_dim);
}
