/* The table of rows and their targets, which hold for an H100. */
#include "tests/bench/rows.h"

#include "tests/bench/workload.h"

#include <fnmatch.h>
#include <string.h>

/* clang-format off */
#define MLA(name, factor, us, ...)  {"mla/" name, &mla_family, {factor, us}, .mla = {__VA_ARGS__}}
#define GEMV(name, factor, us, ...) {"gemv/" name, &gemv_family, {factor, us}, .gemv = {__VA_ARGS__}}
#define GDN(name, factor, us, ...)  {"gdn/" name, &gdn_family, {factor, us}, .gdn = {__VA_ARGS__}}

#define MLA_BATCH(name, format, factor, batch)                                                     \
    MLA(name "/" #batch "x1024", factor, 5, format, batch, 1024, 16, 1, false),                    \
    MLA(name "/" #batch "x8192", factor, 5, format, batch, 8192, 16, 1, false)
#define MLA_FORMAT(name, format, factor)                                                           \
    MLA_BATCH(name, format, factor, 4),  MLA_BATCH(name, format, factor, 32),                      \
    MLA_BATCH(name, format, factor, 64), MLA_BATCH(name, format, factor, 256)

#define NVFP4(m, k, l, prefix, suffix, x_dtype, tokens, factor, us)                                \
    GEMV(prefix "/" #m "x" #k "x" #l suffix, factor, us, DCD_E2M1, x_dtype, m, k, l, tokens, 0)
#define NVFP4_SHAPES(...)                                                                          \
    NVFP4(7168, 16384, 1, __VA_ARGS__), NVFP4(4096, 7168, 8, __VA_ARGS__),                         \
    NVFP4(7168, 2048, 4, __VA_ARGS__),  NVFP4(4096, 7168, 1, __VA_ARGS__),                         \
    NVFP4(4096, 2048, 1, __VA_ARGS__)

#define GDN_BATCH(name, dtype, tokens, batch)                                                      \
    GDN(name "/t" #tokens "/b" #batch, 1.05, 3, dtype, tokens, batch)
#define GDN_BATCHES(...)                                                                           \
    GDN_BATCH(__VA_ARGS__, 1),  GDN_BATCH(__VA_ARGS__, 8),                                         \
    GDN_BATCH(__VA_ARGS__, 64), GDN_BATCH(__VA_ARGS__, 256)

static const bench_row rows[] = {
    MLA_FORMAT("fp8", KV_FP8, 1.12),
    MLA_FORMAT("bf16", KV_BF16, 1.05),
    MLA_FORMAT("mxfp4", KV_MXFP4, 1.5),
    MLA("fp8/ragged",        1.15, 6, KV_FP8,    64, 131072, 16,  1, true),
    MLA("fp8_ds/64x8192",    1.2,  5, KV_FP8_DS, 64, 8192,   16,  1, false),
    MLA("q4/fp8/64x8192",    1.8,  0, KV_FP8,    64, 8192,   16,  4, false),
    MLA("h128/bf16/64x8192", 1.4,  0, KV_BF16,   64, 8192,   128, 1, false),
    MLA("h128/fp8/64x8192",  3.3,  0, KV_FP8,    64, 8192,   128, 1, false),

    NVFP4_SHAPES("w4a4",  "",     DCD_E2M1, 1,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n1",  DCD_BF16, 1,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n8",  DCD_BF16, 8,  1.06, 2),
    NVFP4_SHAPES("w4a16", "/n16", DCD_BF16, 16, 1.15, 2.5),
    GEMV("moe",                 1.06, 2, DCD_E2M1, DCD_BF16, 1024, 2048, 10, 1, 512),
    GEMV("bf16/4096x7168x1/n1", 1.06, 2, DCD_BF16, DCD_BF16, 4096, 7168, 1,  1, 0),

    GDN_BATCHES("f32",  DCD_F32,  1),
    GDN_BATCHES("f32",  DCD_F32,  4),
    GDN_BATCHES("bf16", DCD_BF16, 1),
    GDN_BATCHES("bf16", DCD_BF16, 4),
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
