/* The table of rows and their targets, which hold for an H100. */
#include "tests/bench/rows.h"

#include <fnmatch.h>
#include <string.h>

/* clang-format off */
#define MLA(name, factor, us, ...)  {"mla/" name, &mla_family, {factor, us}, .mla = {__VA_ARGS__}}
#define GEMV(name, factor, us, ...) {"gemv/" name, &gemv_family, {factor, us}, .gemv = {__VA_ARGS__}}
#define GDN(name, factor, us, ...)  {"gdn/" name, &gdn_family, {factor, us}, .gdn = {__VA_ARGS__}}

#define GQA(name, factor, us, ...)  {"gqa/" name, &gqa_family, {factor, us}, .gqa = {__VA_ARGS__}}

#define MLA_HEADS(name, format, heads, batch, length)                                              \
    MLA("h" #heads "/" name "/" #batch "x" #length, 1.25, 6, format, batch, length, heads, 1, false, MLA_PAGED)
#define MLA_MODE(name, mode, format, heads, batch, length)                                         \
    MLA(name "/" #batch "x" #length, 1.5, 8, format, batch, length, heads, 1, false, mode)
#define MLA_PROMPT(queries, length)                                                                \
    MLA("prompt/h20/" #queries "x" #length, 2, 8, KV_BF16, 1, length, 20, queries, false, MLA_PAGED)
#define GQA_TOKENS(name, format, h, kv, d, batch, length)                                          \
    GQA(name "/h" #h "_" #kv "x" #d "/" #batch "x" #length, 1.1, 5, format, h, kv, d, batch, length, 1)
#define GQA_MODEL(...)                                                                             \
    GQA_TOKENS(__VA_ARGS__, 1, 1024), GQA_TOKENS(__VA_ARGS__, 1, 32768),                           \
    GQA_TOKENS(__VA_ARGS__, 64, 1024), GQA_TOKENS(__VA_ARGS__, 64, 8192)
#define GQA_PROMPT(h, kv, d, queries, length)                                                      \
    GQA("prompt/h" #h "_" #kv "x" #d "/" #queries "x" #length, 2.5, 8, KV_BF16, h, kv, d, 1, length, queries)

#define MLA_BATCH(name, format, factor, batch)                                                     \
    MLA(name "/" #batch "x1024", factor, 5, format, batch, 1024, 16, 1, false, MLA_PAGED),                    \
    MLA(name "/" #batch "x8192", factor, 5, format, batch, 8192, 16, 1, false, MLA_PAGED)
#define MLA_FORMAT(name, format, factor)                                                           \
    MLA_BATCH(name, format, factor, 4),  MLA_BATCH(name, format, factor, 32),                      \
    MLA_BATCH(name, format, factor, 64), MLA_BATCH(name, format, factor, 256)

#define NVFP4(m, k, l, prefix, suffix, x_dtype, tokens, factor, us)                                \
    GEMV(prefix "/" #m "x" #k "x" #l suffix, factor, us, DCD_E2M1, x_dtype, m, k, l, tokens, 0)
#define NVFP4_SHAPES(...)                                                                          \
    NVFP4(7168, 16384, 1, __VA_ARGS__), NVFP4(4096, 7168, 8, __VA_ARGS__),                         \
    NVFP4(7168, 2048, 4, __VA_ARGS__),  NVFP4(4096, 7168, 1, __VA_ARGS__),                         \
    NVFP4(4096, 2048, 1, __VA_ARGS__)

#define MATRIX(name, dtype, m, k, tokens)                                                          \
    GEMV(name "/" #m "x" #k "x1/n" #tokens, 1.3, 3, dtype, DCD_BF16, m, k, 1, tokens, 0)
#define MATRIX_TOKENS(...)                                                                         \
    MATRIX(__VA_ARGS__, 1),  MATRIX(__VA_ARGS__, 8), MATRIX(__VA_ARGS__, 32),                      \
    MATRIX(__VA_ARGS__, 64), MATRIX(__VA_ARGS__, 512)
#define MATRICES(...)                                                                              \
    MATRIX_TOKENS(__VA_ARGS__, 12288, 2048), MATRIX_TOKENS(__VA_ARGS__, 2048, 4096),               \
    MATRIX(__VA_ARGS__, 248320, 2048, 1),    MATRIX(__VA_ARGS__, 248320, 2048, 32)

#define EXPERTS(name, dtype, e, d, f, picks, tokens)                                               \
    {"experts/" name "/" #e "x" #d "x" #f "/" #tokens "x" #picks, &experts_family, {1.2, 3},       \
     .experts = {dtype, e, d, f, picks, tokens}}
#define EXPERTS_TOKENS(...)                                                                        \
    EXPERTS(__VA_ARGS__, 1),  EXPERTS(__VA_ARGS__, 4),  EXPERTS(__VA_ARGS__, 8),                   \
    EXPERTS(__VA_ARGS__, 16), EXPERTS(__VA_ARGS__, 32), EXPERTS(__VA_ARGS__, 512)

#define GDN_BATCH(name, dtype, tokens, batch)                                                      \
    GDN(name "/t" #tokens "/b" #batch, 1.05, 3, dtype, tokens, batch, false, false)
#define GDN_BATCHES(...)                                                                           \
    GDN_BATCH(__VA_ARGS__, 1),  GDN_BATCH(__VA_ARGS__, 8),                                         \
    GDN_BATCH(__VA_ARGS__, 64), GDN_BATCH(__VA_ARGS__, 256)

#define GDN_FORM(name, factor, us, ...)                                                            \
    {"gdn/" name, &gdn_forms_family, {factor, us}, .gdn = {DCD_F32, __VA_ARGS__}}
#define SAMPLE(name, factor, us, batch, ...)                                                       \
    {"sample/" name, &sample_family, {factor, us}, .sample = {batch, {__VA_ARGS__}}}

static const bench_row rows[] = {
    MLA_FORMAT("fp8", KV_FP8, 1.12),
    MLA_FORMAT("bf16", KV_BF16, 1.05),
    MLA_FORMAT("mxfp4", KV_MXFP4, 1.5),
    MLA("fp8/ragged",        1.15, 6, KV_FP8,    64, 131072, 16,  1, true, MLA_PAGED),
    MLA("fp8_ds/64x8192",    1.2,  5, KV_FP8_DS, 64, 8192,   16,  1, false, MLA_PAGED),
    MLA("q4/fp8/64x8192",    1.8,  0, KV_FP8,    64, 8192,   16,  4, false, MLA_PAGED),
    MLA("h128/bf16/64x8192", 1.4,  0, KV_BF16,   64, 8192,   128, 1, false, MLA_PAGED),
    MLA("h128/fp8/64x8192",  3.3,  0, KV_FP8,    64, 8192,   128, 1, false, MLA_PAGED),
    MLA_HEADS("bf16", KV_BF16, 20, 1, 2048),  MLA_HEADS("bf16", KV_BF16, 20, 1, 32768),
    MLA_HEADS("bf16", KV_BF16, 20, 8, 1024),  MLA_HEADS("bf16", KV_BF16, 20, 32, 1024),
    MLA_HEADS("bf16", KV_BF16, 20, 64, 8192), MLA_HEADS("fp8", KV_FP8, 20, 1, 2048),
    MLA_HEADS("fp8", KV_FP8, 20, 32, 1024),   MLA_HEADS("fp8", KV_FP8, 20, 64, 8192),
    MLA_HEADS("bf16", KV_BF16, 17, 64, 8192), MLA_HEADS("fp8", KV_FP8, 17, 64, 8192),
    MLA_HEADS("bf16", KV_BF16, 64, 1, 2048),  MLA_HEADS("fp8", KV_FP8, 64, 1, 2048),
    MLA_HEADS("bf16", KV_BF16, 128, 1, 2048), MLA_HEADS("bf16", KV_BF16, 128, 4, 8192),
    MLA_MODE("topk/h128/bf16",   MLA_TOPK,      KV_BF16,   128, 1,  2048),
    MLA_MODE("topk/h128/fp8_ds", MLA_TOPK,      KV_FP8_DS, 128, 1,  2048),
    MLA_MODE("topk/h128/fp8_ds", MLA_TOPK,      KV_FP8_DS, 128, 64, 2048),
    MLA_MODE("invariant/bf16",   MLA_INVARIANT, KV_BF16,   16,  1,  32768),
    MLA_MODE("invariant/bf16",   MLA_INVARIANT, KV_BF16,   16,  64, 8192),
    MLA_PROMPT(512, 1024), MLA_PROMPT(512, 32768),

    GQA_MODEL("bf16", KV_BF16, 16, 2, 256), GQA_MODEL("fp8", KV_FP8, 16, 2, 256),
    GQA_MODEL("bf16", KV_BF16, 24, 4, 256), GQA_MODEL("bf16", KV_BF16, 32, 8, 128),
    GQA_MODEL("fp8", KV_FP8, 32, 8, 128),   GQA_MODEL("bf16", KV_BF16, 9, 3, 64),
    GQA_MODEL("fp8", KV_FP8, 9, 3, 64),
    GQA_PROMPT(16, 2, 256, 512, 1024), GQA_PROMPT(16, 2, 256, 512, 32768),
    GQA_PROMPT(32, 8, 128, 4096, 4096), GQA_PROMPT(9, 3, 64, 512, 1024),

    NVFP4_SHAPES("w4a4",  "",     DCD_E2M1, 1,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n1",  DCD_BF16, 1,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n8",  DCD_BF16, 8,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n16", DCD_BF16, 16, 1.15, 2.5),
    GEMV("moe",                 1.06, 2, DCD_E2M1, DCD_BF16, 1024, 2048, 10, 1, 512),
    GEMV("bf16/4096x7168x1/n1", 1.06, 2, DCD_BF16, DCD_BF16, 4096, 7168, 1,  1, 0),
    MATRICES("w4a16", DCD_E2M1), MATRICES("fp8", DCD_E4M3), MATRICES("bf16", DCD_BF16),

    EXPERTS_TOKENS("nvfp4", DCD_E2M1, 256, 2048, 512, 8),
    EXPERTS_TOKENS("fp8",   DCD_E4M3, 128, 2048, 768, 8),
    EXPERTS_TOKENS("bf16",  DCD_BF16, 64,  2048, 1536, 4),

    GDN_BATCHES("f32",  DCD_F32,  1),
    GDN_BATCHES("f32",  DCD_F32,  4),
    GDN_BATCHES("bf16", DCD_BF16, 1),
    GDN_BATCHES("bf16", DCD_BF16, 4),
    GDN_FORM("log/t1/b64",     1.2,  3,   1,    64,  true,  false),
    GDN_FORM("log/t1/b256",    1.2,  3,   1,    256, true,  false),
    GDN_FORM("log/t4/b64",     1.6,  3,   4,    64,  true,  false),
    GDN_FORM("log/t4/b256",    1.6,  3,   4,    256, true,  false),
    GDN_FORM("log/t16/b64",    2.2,  3,   16,   64,  true,  false),
    GDN_FORM("fused/b1",       1.05, 3,   1,    1,   false, true),
    GDN_FORM("fused/b8",       1.05, 3,   1,    8,   false, true),
    GDN_FORM("fused/b16",      1.05, 3,   1,    16,  false, true),
    GDN_FORM("fused/b32",      1.05, 3,   1,    32,  false, true),
    GDN_FORM("fused_log/b8",   1.2,  6,   1,    8,   true,  true),
    GDN_FORM("fused_log/b16",  1.2,  6,   1,    16,  true,  true),
    GDN_FORM("fused_log/b32",  1.2,  6,   1,    32,  true,  true),
    GDN_FORM("prompt/t64",     1,    20,  64,   1,   false, true),
    GDN_FORM("prompt/t1024",   1,    250, 1024, 1,   false, true),

    /* Temperature, top-k, top-p, min-p, the three penalties and the flags. */
    SAMPLE("greedy/b1",    1,   4,  1,  0),
    SAMPLE("greedy/b32",   1.2, 4,  32, 0),
    SAMPLE("plain/b1",     1,   8,  1,  1),
    SAMPLE("filtered/b1",  1,   38, 1,  0.7F, 20, 0.8F, 0, 1.5F),
    SAMPLE("filtered/b32", 2,   38, 32, 0.7F, 20, 0.8F, 0, 1.5F),
    SAMPLE("top_p/b1",     1,   70, 1,  1, 0, 0.9F),
    SAMPLE("top_20/b1",    1,   38, 1,  0, 0, 0, 0, 0, 0, 0, SAMPLE_WANTS_TOP),
};
/* clang-format on */

const bench_row *bench_row_at(int index) {
    return index >= 0 && (size_t)index < COUNT_OF(rows) ? &rows[index] : NULL;
}

bool bench_row_matches(const bench_row *row, const char *pattern) {
    for (size_t i = 0; i < COUNT_OF(rows); i++)
        if (strcmp(rows[i].name, pattern) == 0) return row == &rows[i];
    return fnmatch(pattern, row->name, 0) == 0 || strstr(row->name, pattern) != NULL;
}
