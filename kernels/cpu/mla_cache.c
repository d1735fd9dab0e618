/* The cache formats. An fp8_ds row is 512 e4m3, then their 4 f32 scales, then 64 bf16. */
#include "kernels/cpu/mla_cache.h"

#include "proto/formats.h"

enum {
    MX_BLOCK = MLA_KEY / MLA_MXFP4_SCALES,
    DS_BLOCK = 128,
    DS_SCALES_AT = MLA_VALUE,
    DS_ROPE_AT = DS_SCALES_AT + MLA_VALUE / DS_BLOCK * sizeof(float),
};

static void load_mxfp4(float *values, const char *row, const char *scales) {
    for (int i = 0; i < MLA_KEY; i += MX_BLOCK)
        load_e2m1(values + i, row + i / 2, e8m0_to_float((uint8_t)scales[i / MX_BLOCK]), MX_BLOCK);
}

/* e2m1's largest exponent is 2. The constant carries a mantissa of 1.75 or more into the exponent,
 * since such a value lies nearer to 8 than to 6. Only the scale can keep a NaN. */
static uint8_t mxfp4_scale(const float *block) {
    for (int i = 0; i < MX_BLOCK; i++)
        if (isnan(block[i])) return 0xFF;
    const int exponent =
        (int)((float_to_bits(largest_magnitude(block, MX_BLOCK)) + 0x200000) >> 23);
    return (uint8_t)MAX(exponent - 2, 0);
}

static void store_mxfp4(char *row, char *scales, const float *values) {
    for (int i = 0; i < MLA_KEY; i += MX_BLOCK) {
        const uint8_t scale = mxfp4_scale(values + i);
        scales[i / MX_BLOCK] = (char)scale;
        store_e2m1(row + i / 2, values + i, e8m0_to_float(scale), MX_BLOCK);
    }
}

static void load_fp8_ds(float *values, const char *row) {
    const float *scales = (const float *)(row + DS_SCALES_AT);
    for (int i = 0; i < MLA_VALUE; i += DS_BLOCK)
        load_e4m3(values + i, row + i, scales[i / DS_BLOCK], DS_BLOCK);
    load_row(values + MLA_VALUE, row + DS_ROPE_AT, DCD_BF16, MLA_ROPE);
}

static float round_up_to_power_of_two(float value) {
    const uint32_t mantissa = 0x7FFFFF;
    return bits_to_float((float_to_bits(value) + mantissa) & ~mantissa);
}

static void store_fp8_ds(char *row, const float *values) {
    float *scales = (float *)(row + DS_SCALES_AT);
    for (int i = 0; i < MLA_VALUE; i += DS_BLOCK) {
        const float least = largest_magnitude(values + i, DS_BLOCK) / E4M3_MAX;
        const float scale = round_up_to_power_of_two(fmaxf(least, 1e-4f));
        scales[i / DS_BLOCK] = scale;
        store_e4m3(row + i, values + i, scale, DS_BLOCK);
    }
    store_row(row + DS_ROPE_AT, values + MLA_VALUE, DCD_BF16, MLA_ROPE);
}

/* Saturates, where a plain conversion would overflow to infinity. */
static void store_f16(char *row, const float *values) {
    float clamped[MLA_KEY];
    for (int i = 0; i < MLA_KEY; i++)
        clamped[i] = fabsf(values[i]) > F16_MAX ? copysignf(F16_MAX, values[i]) : values[i];
    store_row(row, clamped, DCD_F16, MLA_KEY);
}

void load_cache_row(float *values, const paged_cache *cache, kv_format format, int64_t row) {
    const char *start = cache_row_at(cache, &cache->kv, row);
    switch (format) {
    case KV_BF16:
    case KV_F16:
        load_row(values, start, format == KV_F16 ? DCD_F16 : DCD_BF16, MLA_KEY);
        break;
    case KV_FP8:
        load_e4m3(values, start, load_value(cache->scale.data, DCD_F32), MLA_KEY);
        break;
    case KV_MXFP4:
        load_mxfp4(values, start, cache_row_at(cache, &cache->scale, row));
        break;
    case KV_FP8_DS:
        load_fp8_ds(values, start);
        break;
    }
}

void store_cache_row(const paged_cache *cache, kv_format format, int64_t row, const float *values) {
    char *start = cache_row_at(cache, &cache->kv, row);
    switch (format) {
    case KV_BF16:
        store_row(start, values, DCD_BF16, MLA_KEY);
        break;
    case KV_F16:
        store_f16(start, values);
        break;
    case KV_FP8:
        store_e4m3(start, values, load_value(cache->scale.data, DCD_F32), MLA_KEY);
        break;
    case KV_MXFP4:
        store_mxfp4(start, cache_row_at(cache, &cache->scale, row), values);
        break;
    case KV_FP8_DS:
        store_fp8_ds(start, values);
        break;
    }
}
