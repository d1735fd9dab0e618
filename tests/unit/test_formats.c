/* proto/formats.h over every code of every format: its value by the definition, and the rounding on
 * both sides of every tie. */
#include "proto/formats.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>

#include <cmocka.h>

typedef struct format {
    int exponent_bits, mantissa_bits;
    unsigned largest; /* the last finite code */
    bool has_infinity;
    float (*widen)(unsigned code);
    unsigned (*narrow)(float value);
} format;

#define FORMAT(name, ...)                                                                          \
    static float widen_##name(unsigned code) { return name##_to_float(code); }                     \
    static unsigned narrow_##name(float value) { return float_to_##name(value); }                  \
    static format name = {__VA_ARGS__, widen_##name, narrow_##name}

FORMAT(bf16, 8, 7, 0x7F7F, true);
FORMAT(f16, 5, 10, 0x7BFF, true);
FORMAT(e4m3, 4, 3, 0x7E, false);
FORMAT(e2m1, 2, 1, 0x7, false);

static double defined_value(const format *f, unsigned code) {
    const int bias = (1 << (f->exponent_bits - 1)) - 1;
    const int exponent = (int)(code >> f->mantissa_bits);
    const double fraction = ldexp(code % (1U << f->mantissa_bits), -f->mantissa_bits);
    return exponent == 0 ? ldexp(fraction, 1 - bias) : ldexp(1 + fraction, exponent - bias);
}

static unsigned sign_bit(const format *f) { return 1U << (f->exponent_bits + f->mantissa_bits); }

static void assert_narrows(const format *f, float magnitude, unsigned code) {
    assert_int_equal(f->narrow(magnitude), code);
    assert_int_equal(f->narrow(-magnitude), code | sign_bit(f));
}

static void every_code(void **state) {
    const format *f = *state;
    const unsigned overflow = f->largest + f->has_infinity;
    for (unsigned code = 0; code <= f->largest; code++) {
        const float value = (float)defined_value(f, code);
        assert_int_equal(float_to_bits(f->widen(code)), float_to_bits(value));
        assert_int_equal(float_to_bits(f->widen(code | sign_bit(f))), float_to_bits(-value));
        assert_narrows(f, value, code);

        const float tie = (float)((value + defined_value(f, code + 1)) / 2);
        const unsigned next = code == f->largest ? overflow : code + 1;
        assert_narrows(f, nextafterf(tie, 0), code);
        assert_narrows(f, tie, code % 2 == 0 ? code : next);
        assert_narrows(f, nextafterf(tie, INFINITY), next);
    }
    assert_narrows(f, INFINITY, overflow);
    assert_true(f->has_infinity == (f->widen(overflow) == INFINITY));
    for (unsigned code = overflow + 1; code < sign_bit(f); code++) {
        assert_true(isnan(f->widen(code)) && isnan(f->widen(code | sign_bit(f))));
        /* A NaN whose payload is all in the bits that narrowing drops. */
        assert_true(isnan(f->widen(f->narrow(bits_to_float(0x7F800001)))));
    }
}

static void every_e8m0_code(void **state) {
    (void)state;
    for (int code = 0; code < 0xFF; code++)
        assert_true(e8m0_to_float(code) == ldexp(1, code - 127));
    assert_true(isnan(e8m0_to_float(0xFF)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        {"bf16", every_code, NULL, NULL, &bf16}, {"f16", every_code, NULL, NULL, &f16},
        {"e4m3", every_code, NULL, NULL, &e4m3}, {"e2m1", every_code, NULL, NULL, &e2m1},
        cmocka_unit_test(every_e8m0_code),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
