/* One description serves all the small formats. Decoding goes through tables built from it. */
#include "tests/reference/numbers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct small_float {
    int exponent_bits, fraction_bits, bias;
    unsigned largest; /* the code of the largest finite value */
    bool has_infinity;
} small_float;

static const small_float BF16 = {8, 7, 127, 0x7F7F, true};
static const small_float F16 = {5, 10, 15, 0x7BFF, true};
static const small_float E4M3 = {4, 3, 7, 0x7E, false};
static const small_float E2M1 = {2, 1, 1, 0x7, false};

static unsigned sign_bit(const small_float *format) {
    return 1U << (format->exponent_bits + format->fraction_bits);
}

static double decode(const small_float *format, unsigned code) {
    const unsigned magnitude = code & (sign_bit(format) - 1);
    const double sign = code & sign_bit(format) ? -1 : 1;
    if (magnitude > format->largest)
        return format->has_infinity && magnitude == format->largest + 1 ? sign * INFINITY : NAN;
    const unsigned one = 1U << format->fraction_bits;
    const int exponent = (int)(magnitude / one);
    if (exponent == 0) return sign * ldexp(magnitude, 1 - format->bias - format->fraction_bits);
    return sign * ldexp(one + magnitude % one, exponent - format->bias - format->fraction_bits);
}

static unsigned encode(const small_float *format, double value) {
    if (isnan(value)) return sign_bit(format) - 1;
    const unsigned sign = signbit(value) ? sign_bit(format) : 0;
    const unsigned overflow = format->largest + format->has_infinity;
    if (isinf(value)) return sign | overflow;
    const int least = 1 - format->bias;
    const int exponent = value == 0 || ilogb(value) < least ? least : ilogb(value);
    const double steps = nearbyint(ldexp(fabs(value), format->fraction_bits - exponent));
    const double code = ldexp(exponent - least, format->fraction_bits) + steps;
    return sign | (code > format->largest ? overflow : (unsigned)code);
}

static float bf16_values[1 << 16], f16_values[1 << 16], e4m3_values[1 << 8], e2m1_values[1 << 4];

__attribute__((constructor)) static void build_tables(void) {
    for (unsigned code = 0; code < COUNT_OF(bf16_values); code++) {
        bf16_values[code] = (float)decode(&BF16, code);
        f16_values[code] = (float)decode(&F16, code);
        if (code < COUNT_OF(e4m3_values)) e4m3_values[code] = (float)decode(&E4M3, code);
        if (code < COUNT_OF(e2m1_values)) e2m1_values[code] = (float)decode(&E2M1, code);
    }
}

static inline double get(dcd_dtype dtype, const void *data, int64_t index) {
    const uint8_t *bytes = data;
    switch (dtype) {
    case DCD_BF16:
        return bf16_values[((const uint16_t *)data)[index]];
    case DCD_F16:
        return f16_values[((const uint16_t *)data)[index]];
    case DCD_E4M3:
        return e4m3_values[bytes[index]];
    case DCD_E2M1:
        return e2m1_values[bytes[index / 2] >> (index % 2 * 4) & 15];
    case DCD_E8M0:
        return bytes[index] == 0xFF ? NAN : ldexp(1, bytes[index] - 127);
    case DCD_F32:
        return ((const float *)data)[index];
    case DCD_F64:
        return ((const double *)data)[index];
    case DCD_I32:
        return ((const int32_t *)data)[index];
    default:
        return bytes[index];
    }
}

double ref_get(dcd_dtype dtype, const void *data, int64_t index) { return get(dtype, data, index); }

void ref_get_row(dcd_dtype dtype, const void *data, int64_t count, double *values) {
    /* The compiler does not lift the switch out of the loop, so the common types get their own. */
    if (dtype == DCD_BF16)
        for (int64_t i = 0; i < count; i++) values[i] = get(DCD_BF16, data, i);
    else if (dtype == DCD_F16)
        for (int64_t i = 0; i < count; i++) values[i] = get(DCD_F16, data, i);
    else if (dtype == DCD_E4M3)
        for (int64_t i = 0; i < count; i++) values[i] = get(DCD_E4M3, data, i);
    else
        for (int64_t i = 0; i < count; i++) values[i] = get(dtype, data, i);
}

void ref_set(dcd_dtype dtype, void *data, int64_t index, double value) {
    uint8_t *bytes = data;
    switch (dtype) {
    case DCD_BF16:
    case DCD_F16:
        ((uint16_t *)data)[index] = (uint16_t)encode(dtype == DCD_F16 ? &F16 : &BF16, value);
        break;
    case DCD_E4M3:
        bytes[index] = (uint8_t)encode(&E4M3, value);
        break;
    case DCD_E2M1: {
        const int shift = (int)(index % 2 * 4);
        bytes[index / 2] = (bytes[index / 2] & (0xF0 >> shift)) | encode(&E2M1, value) << shift;
        break;
    }
    case DCD_E8M0:
        bytes[index] = isnan(value) ? 0xFF : (uint8_t)fmin(fmax(logb(value) + 127, 0), 254);
        break;
    case DCD_F32:
        ((float *)data)[index] = (float)value;
        break;
    case DCD_F64:
        ((double *)data)[index] = value;
        break;
    case DCD_I32:
        ((int32_t *)data)[index] = (int32_t)value;
        break;
    default:
        bytes[index] = (uint8_t)value;
    }
}

double ref_round(dcd_dtype dtype, double value) {
    union {
        uint8_t byte;
        uint16_t half;
        int32_t integer;
        float single;
        double whole;
    } cell = {.whole = 0};
    ref_set(dtype, &cell, 0, value);
    return get(dtype, &cell, 0);
}

int64_t ref_row_count(const op_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->layout.ndim - 1; axis++) count *= tensor->layout.shape[axis];
    return count;
}

int64_t ref_row_length(const op_tensor *tensor) {
    return tensor->layout.ndim == 0 ? 1 : tensor->layout.shape[tensor->layout.ndim - 1];
}

char *ref_row_at(const op_tensor *tensor, int64_t row) {
    const dcd_layout *layout = &tensor->layout;
    int64_t offset = 0;
    for (int axis = layout->ndim - 2; axis >= 0; axis--) {
        offset += row % layout->shape[axis] * layout->strides[axis];
        row /= layout->shape[axis];
    }
    return (char *)tensor->data + offset * (int64_t)dcd_dtype_size(layout->dtype);
}

/* SplitMix64. */
uint64_t ref_bits(ref_random *random) {
    uint64_t bits = random->state += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

int64_t ref_between(ref_random *random, int64_t least, int64_t most) {
    return least + (int64_t)(ref_bits(random) % (uint64_t)(most - least + 1));
}

double ref_uniform(ref_random *random, double least, double most) {
    return least + (most - least) * (double)(ref_bits(random) >> 11) * 0x1p-53;
}

double ref_normal(ref_random *random) {
    const double radius = sqrt(-2 * log(1 - ref_uniform(random, 0, 1)));
    return radius * cos(ref_uniform(random, 0, 2 * M_PI));
}

/* Encoding a value is slow, so a tensor draws its elements from a palette of encoded ones. */
enum { PALETTE_BITS = 10, PALETTE_SIZE = 1 << PALETTE_BITS, DRAWS = 64 / PALETTE_BITS };

static inline void draw_row(ref_random *random, char *row, int64_t length, const char *palette,
                            size_t size) {
    for (int64_t first = 0; first < length; first += DRAWS) {
        uint64_t bits = ref_bits(random);
        for (int64_t i = first; i < first + DRAWS && i < length; i++, bits >>= PALETTE_BITS)
            memcpy(row + i * size, palette + bits % PALETTE_SIZE * size, size);
    }
}

static void draw(ref_random *random, const op_tensor *tensor, const void *palette, size_t size) {
    const int64_t rows = ref_row_count(tensor);
    const int64_t bytes = ref_row_length(tensor) * (int64_t)dcd_dtype_size(tensor->layout.dtype);
    ref_random local = *random;
    for (int64_t i = 0; i < rows; i++) {
        char *row = ref_row_at(tensor, i);
        /* A constant size turns each memcpy into one move. */
        if (size == 1) draw_row(&local, row, bytes, palette, 1);
        if (size == 2) draw_row(&local, row, bytes / 2, palette, 2);
        if (size == 4) draw_row(&local, row, bytes / 4, palette, 4);
    }
    *random = local;
}

static void fill(ref_random *random, const op_tensor *tensor, bool normal, double a, double b) {
    const dcd_dtype dtype = tensor->layout.dtype;
    const size_t size = dcd_dtype_size(dtype);
    char *palette = calloc(PALETTE_SIZE, size);
    if (!palette) abort();
    for (int i = 0; i < PALETTE_SIZE * (dtype == DCD_E2M1 ? 2 : 1); i++)
        ref_set(dtype, palette, i, normal ? a * ref_normal(random) : ref_uniform(random, a, b));
    /* Half of a normal palette mirrors the other, or its small mean would show in long sums. */
    for (int i = 0; normal && dtype != DCD_E2M1 && i < PALETTE_SIZE; i += 2)
        ref_set(dtype, palette, i, -get(dtype, palette, i + 1));
    draw(random, tensor, palette, size);
    free(palette);
}

void ref_fill_normal(ref_random *random, const op_tensor *tensor, double deviation) {
    fill(random, tensor, true, deviation, 0);
}

void ref_fill_uniform(ref_random *random, const op_tensor *tensor, double least, double most) {
    fill(random, tensor, false, least, most);
}

void ref_fill_bytes(ref_random *random, const op_tensor *tensor, int least, int most) {
    uint8_t palette[PALETTE_SIZE];
    for (int i = 0; i < PALETTE_SIZE; i++) palette[i] = (uint8_t)(least + i % (most - least + 1));
    draw(random, tensor, palette, 1);
}
