/* Sizes are log-uniform, and no call moves more than about MOST_BYTES. */
#include "tests/bench/draw.h"

#include "tests/bench/workload.h"

#include <math.h>
#include <stdio.h>

static const double MOST_BYTES = 600e6;

/* From `least` to `most`. */
static int size(uint64_t *state, double least, double most) {
    const double fraction = random_bits((*state)++) * 0x1p-32;
    return (int)(least * pow((fmax(floor(most), least) + 1) / least, fraction));
}

static bool one_in(uint64_t *state, uint32_t n) { return random_bits((*state)++) % n == 0; }

#define NAME(...) snprintf(drawn->name, sizeof drawn->name, __VA_ARGS__)

static void draw_mla(uint64_t *state, drawn_row *drawn) {
    static const char *const modes[] = {"", "topk/", "invariant/"};
    mla_sizes s = {.format = one_in(state, 2) ? KV_BF16 : KV_FP8, .queries = 1};
    s.mode = one_in(state, 6) ? MLA_TOPK : one_in(state, 6) ? MLA_INVARIANT : MLA_PAGED;
    s.heads = size(state, 4, MLA_MAX_HEADS);
    if (s.mode == MLA_PAGED && one_in(state, 3)) s.queries = size(state, 2, 8);
    s.length = 64 * size(state, 2, s.mode == MLA_TOPK ? 64 : 1024);
    s.batch = size(state, 1, fmin(256, MOST_BYTES / 2 / MLA_KEY / s.length));
    drawn->row = (bench_row){drawn->name, &mla_family,
                             s.mode ? (target){1.5, 8} : (target){1.25, 6}, .mla = s};
    NAME("mla/%sq%d/h%d/%s/%dx%d", modes[s.mode], s.queries, s.heads,
         s.format == KV_FP8 ? "fp8" : "bf16", s.batch, s.length);
}

static void draw_gqa(uint64_t *state, drawn_row *drawn) {
    gqa_sizes s = {.format = one_in(state, 2) ? KV_BF16 : KV_FP8, .queries = 1};
    s.columns = one_in(state, 3) ? 64 : one_in(state, 2) ? 128 : 256;
    s.kv_heads = size(state, 1, 16);
    s.heads = s.kv_heads * size(state, 1, 16);
    if (one_in(state, 4)) s.queries = size(state, 2, 8);
    s.length = 64 * size(state, 2, 512);
    s.batch = size(state, 1, fmin(256, MOST_BYTES / 4 / s.columns / s.kv_heads / s.length));
    drawn->row = (bench_row){drawn->name, &gqa_family, {1.1, 5}, .gqa = s};
    NAME("gqa/%s/q%d/h%d_%dx%d/%dx%d", s.format == KV_FP8 ? "fp8" : "bf16", s.queries, s.heads,
         s.kv_heads, s.columns, s.batch, s.length);
}

static dcd_dtype weight_type(uint64_t *state) {
    return one_in(state, 3) ? DCD_E2M1 : one_in(state, 2) ? DCD_E4M3 : DCD_BF16;
}

static void draw_experts(uint64_t *state, drawn_row *drawn) {
    experts_sizes s = {.w_dtype = weight_type(state)};
    s.hidden = 256 * size(state, 4, 28);
    s.width = 128 * size(state, 2, 16);
    s.experts = (int)fmax(2 * MOST_BYTES / 6 / s.hidden / s.width, 16);
    s.picks = size(state, 2, 10);
    s.tokens = size(state, ceil(8.0 / s.picks), 256.0 / s.picks);
    drawn->row = (bench_row){drawn->name, &experts_family, {1.2, 3}, .experts = s};
    NAME("experts/%s/%dx%dx%d/%dx%d", dcd_dtype_name(s.w_dtype), s.experts, s.hidden, s.width,
         s.tokens, s.picks);
}

static void draw_gemv(uint64_t *state, drawn_row *drawn) {
    gemv_sizes s = {.w_dtype = weight_type(state), .x_dtype = DCD_BF16};
    s.k = 64 * size(state, 4, 256);
    s.m = 8 * size(state, 32, fmin(32768, MOST_BYTES / 16 / s.k));
    s.l = one_in(state, 4) ? size(state, 1, fmin(16, MOST_BYTES / 2 / s.k / s.m)) : 1;
    s.tokens = size(state, 1, 64);
    drawn->row = (bench_row){drawn->name, &gemv_family, {1.3, 3}, .gemv = s};
    NAME("gemv/%s/%dx%dx%d/n%d", dcd_dtype_name(s.w_dtype), s.m, s.k, s.l, s.tokens);
}

static void draw_gdn(uint64_t *state, drawn_row *drawn) {
    gdn_sizes s = {.state_dtype = one_in(state, 2) ? DCD_F32 : DCD_BF16};
    s.tokens = size(state, 1, 8);
    s.batch = size(state, 1, 256.0 / s.tokens);
    drawn->row = (bench_row){drawn->name, &gdn_family, {1.05, 3}, .gdn = s};
    NAME("gdn/%s/t%d/b%d", dcd_dtype_name(s.state_dtype), s.tokens, s.batch);
}

void draw_row(uint32_t seed, uint32_t number, drawn_row *drawn) {
    static void (*const draws[])(uint64_t *, drawn_row *) = {draw_mla, draw_gqa, draw_gemv,
                                                             draw_experts, draw_gdn};
    uint64_t state = (uint64_t)seed << 32 | number << 5;
    draws[number % COUNT_OF(draws)](&state, drawn);
}
