/* The conformance cases run the best inner loops that the machine has. These hold the plain ones
 * to them. */
#include "kernels/cpu/dots.h"
#include "tests/reference/numbers.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { COUNT = 272, TOKENS = 7 };

static void compare(dcd_dtype dtype, int token_count) {
    static float values[DOT_ROWS][COUNT], scales[COUNT], tokens[TOKENS * COUNT];
    const dot_functions *best = best_dots();
    ref_random random = {dtype};
    packed_row rows[DOT_ROWS];
    for (int i = 0; i < TOKENS * COUNT; i++) tokens[i] = (float)ref_normal(&random);
    for (int i = 0; i < COUNT; i++) {
        ref_set(dtype == DCD_E2M1 ? DCD_E4M3 : DCD_F32, scales, i, ref_uniform(&random, 0.5, 2));
        for (int r = 0; r < DOT_ROWS; r++) ref_set(dtype, values[r], i, 2 * ref_normal(&random));
    }
    for (int r = 0; r < DOT_ROWS; r++)
        rows[r] = (packed_row){(const char *)values[r], (const char *)scales};

    const row_format format = {dtype, 4, 0};
    float plain[COUNT] = {0}, fast[COUNT] = {0};
    plain_dots.multiply(plain, DOT_ROWS, &format, rows, tokens, token_count, COUNT);
    best->multiply(fast, DOT_ROWS, &format, rows, tokens, token_count, COUNT);
    for (int i = 0; i < token_count * DOT_ROWS; i++)
        assert_true(plain[i] != 0 && fabsf(plain[i] - fast[i]) < 1e-3f);
    plain_dots.widen(plain, &format, rows[0], COUNT);
    best->widen(fast, &format, rows[0], COUNT);
    assert_memory_equal(plain, fast, sizeof plain);
}

static void every_format_agrees(void **state) {
    static const dcd_dtype types[] = {DCD_F32, DCD_BF16, DCD_F16, DCD_E4M3, DCD_E2M1};
    (void)state;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        for (int tokens = 1; tokens <= TOKENS; tokens++) compare(types[i], tokens);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_format_agrees)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
