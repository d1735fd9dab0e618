/* The loops of dots.h. The file that includes this defines, for its instruction set:
 *
 *   lanes                       eight floats
 *   multiply_add(a, b, c)       a * b + c
 *   add_totals(sums, four)      adds the total of each of four `lanes` to four floats
 *   widen_pair(dtype, ...)      sixteen values of a row, as two `lanes` */
#ifndef DECODED_KERNELS_CPU_DOTS_BODY_H
#define DECODED_KERNELS_CPU_DOTS_BODY_H

/* Twelve sums, three tokens and a row fill sixteen registers. */
enum { DOT_TOKENS = 3 };

#define WITH_CONSTANT_DTYPE(dtype, function, ...)                                                  \
    switch (dtype) {                                                                               \
    case DCD_BF16:                                                                                 \
        function(DCD_BF16, __VA_ARGS__);                                                           \
        break;                                                                                     \
    case DCD_F16:                                                                                  \
        function(DCD_F16, __VA_ARGS__);                                                            \
        break;                                                                                     \
    case DCD_E4M3:                                                                                 \
        function(DCD_E4M3, __VA_ARGS__);                                                           \
        break;                                                                                     \
    case DCD_E2M1:                                                                                 \
        function(DCD_E2M1, __VA_ARGS__);                                                           \
        break;                                                                                     \
    default:                                                                                       \
        function(DCD_F32, __VA_ARGS__);                                                            \
    }

INLINE lane_pair fetch_pair(dcd_dtype dtype, const row_format *format, packed_row row, size_t at) {
    const size_t group = at / 16, byte = dtype == DCD_E2M1   ? at / 2
                                         : dtype == DCD_E4M3 ? at
                                         : dtype == DCD_F32  ? 4 * at
                                                             : 2 * at;
    float scale = 1;
    if (dtype == DCD_E2M1)
        scale = e4m3_values[(uint8_t)row.scales[group / 4 * format->quad_step + group % 4]];
    if (dtype == DCD_E4M3 && row.scales) scale = ((const float *)row.scales)[at / 128];
    if (dtype != DCD_F32) __builtin_prefetch(row.values + byte + format->ahead);
    return widen_pair(dtype, row.values + byte, scale);
}

INLINE void widen_as(dcd_dtype dtype, float *values, const row_format *format, packed_row row,
                     int count) {
    for (size_t at = 0; at < (size_t)count; at += 16) {
        const lane_pair pair = fetch_pair(dtype, format, row, at);
        *(lanes *)(values + at) = pair.low;
        *(lanes *)(values + at + 8) = pair.high;
    }
}

static void widen(float *values, const row_format *format, packed_row row, int count){
    WITH_CONSTANT_DTYPE(format->dtype, widen_as, values, format, row, count)}

INLINE void multiply_few(dcd_dtype dtype, int few, float *sums, int sum_stride,
                         const row_format *format, const packed_row *rows, const float *tokens,
                         int count) {
    lanes partial[DOT_TOKENS][DOT_ROWS] = {0};
    for (size_t at = 0; at < (size_t)count; at += dtype == DCD_F32 ? 8 : 16) {
        UNROLLED for (int r = 0; r < DOT_ROWS; r++) {
            /* Rows that are wide already go by halves, which leaves registers for the tokens. */
            const lane_pair pair =
                dtype == DCD_F32 ? (lane_pair){.low = *(const lanes *)(rows[r].values + 4 * at)}
                                 : fetch_pair(dtype, format, rows[r], at);
            UNROLLED for (int t = 0; t < few; t++) {
                const lanes *x = (const lanes *)(tokens + (size_t)t * count + at);
                partial[t][r] = multiply_add(pair.low, x[0], partial[t][r]);
                if (dtype != DCD_F32) partial[t][r] = multiply_add(pair.high, x[1], partial[t][r]);
            }
        }
    }
    UNROLLED for (int t = 0; t < few; t++) add_totals(sums + (ptrdiff_t)t * sum_stride, partial[t]);
}

INLINE void multiply_as(dcd_dtype dtype, float *sums, int sum_stride, const row_format *format,
                        const packed_row *rows, const float *tokens, int token_count, int count) {
    for (ptrdiff_t t = 0; t < token_count; t += DOT_TOKENS) {
        float *out = sums + t * sum_stride;
        const float *x = tokens + t * count;
        if (token_count - t == 1)
            multiply_few(dtype, 1, out, sum_stride, format, rows, x, count);
        else if (token_count - t == 2)
            multiply_few(dtype, 2, out, sum_stride, format, rows, x, count);
        else
            multiply_few(dtype, DOT_TOKENS, out, sum_stride, format, rows, x, count);
    }
}

static void multiply(float *sums, int sum_stride, const row_format *format,
                     const packed_row rows[DOT_ROWS], const float *tokens, int token_count,
                     int count) {
    _Alignas(64) float wide[DOT_ROWS * DOT_CHUNK];
    packed_row widened[DOT_ROWS];
    const bool many = token_count > DOT_TOKENS;
    for (ptrdiff_t r = 0; many && r < DOT_ROWS; r++) {
        widen(wide + r * count, format, rows[r], count);
        widened[r] = (packed_row){(const char *)(wide + r * count), NULL};
    }
    WITH_CONSTANT_DTYPE(many ? DCD_F32 : format->dtype, multiply_as, sums, sum_stride, format,
                        many ? widened : rows, tokens, token_count, count)
}

#endif
