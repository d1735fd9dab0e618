/* What libdecoded_kernels adds to a back end. tests/python checks the ops' results through it. */
#include <decoded/kernels.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { WIDEST = 1100, MANY_SHAPES = 5000 };

static dcd_kernels *kernels;
static dcd_error error;

static void assert_refused(dcd_code code, const char *text) {
    assert_int_equal(code, DCD_BAD_ARGUMENT);
    assert_non_null(strstr(error.message, text));
}

/* In a workspace that is full of ones and at an odd address. */
static void launch(const dcd_kernel_call *call) {
    uint64_t bytes = 0;
    assert_int_equal(dcd_kernels_workspace(kernels, call, &bytes, &error), DCD_OK);
    char *memory = malloc(bytes + 1);
    assert_non_null(memory);
    memset(memory, 0xFF, bytes + 1);
    assert_int_equal(dcd_kernels_launch(kernels, call, NULL, memory + 1, bytes, &error), DCD_OK);
    if (bytes)
        assert_refused(dcd_kernels_launch(kernels, call, NULL, memory, bytes - 1, &error),
                       "workspace");
    free(memory);
}

/* Two requests of one row each. Returns the first value of the second one's output. */
static uint16_t attend(int width, int32_t second_page) {
    static _Alignas(16) uint16_t q[2][576], kv[576] = {0x4000}, out[2][512];
    static int32_t table[2 * WIDEST], lengths[] = {1, 1};
    table[width] = second_page;
    const dcd_argument tensors[] = {{"q", q, DCD_LAYOUT(DCD_BF16, 2, 1, 576)},
                                    {"kv", kv, DCD_LAYOUT(DCD_BF16, 1, 1, 576)},
                                    {"block_table", table, DCD_LAYOUT(DCD_I32, 2, width)},
                                    {"kv_lens", lengths, DCD_LAYOUT(DCD_I32, 2)},
                                    {"out", out, DCD_LAYOUT(DCD_BF16, 2, 1, 512)},
                                    {0}};
    const dcd_setting options[] = {
        {"causal", "false", 0}, {DCD_CONSTANT_WEIGHTS, NULL, 1}, {"sm_scale", NULL, 0.5}, {0}};
    launch(&(dcd_kernel_call){"mla_decode", tensors, options});
    return out[1][0];
}

static void a_bad_index_is_kept_until_asked_for(void **state) {
    (void)state;
    assert_int_equal(attend(3, 7), 0);
    assert_int_equal(attend(5, 0), 0x4000);
    assert_int_equal(dcd_kernels_error(kernels, &error), DCD_BAD_INDEX);
    assert_string_equal(error.message, "mla_decode: block_table[1, 0] = 7 is out of range: a page "
                                       "within the request's length must be one of the cache's");
    assert_int_equal(dcd_kernels_error(kernels, &error), DCD_OK);
}

static void more_table_widths_than_fault_words_still_report(void **state) {
    (void)state;
    for (int width = 1; width < WIDEST; width++) assert_int_equal(attend(width, 0), 0x4000);
    assert_int_equal(attend(WIDEST, 9), 0);
    assert_int_equal(dcd_kernels_error(kernels, &error), DCD_BAD_INDEX);
    assert_non_null(strstr(error.message, "block_table[1100] = 9"));
}

static void more_shapes_than_cached_plans_still_run(void **state) {
    (void)state;
    static uint16_t w[MANY_SHAPES][16], x[16], out[MANY_SHAPES];
    for (int m = 1; m <= MANY_SHAPES; m++) {
        const dcd_argument tensors[] = {{"w", w, DCD_LAYOUT(DCD_BF16, m, 16)},
                                        {"x", x, DCD_LAYOUT(DCD_BF16, 1, 16)},
                                        {"out", out, DCD_LAYOUT(DCD_BF16, 1, m)},
                                        {0}};
        uint64_t bytes;
        const dcd_kernel_call call = {"gemv", tensors, NULL};
        assert_int_equal(dcd_kernels_workspace(kernels, &call, &bytes, &error), DCD_OK);
    }
    assert_int_equal(attend(2, 0), 0x4000);
}

static void mistakes_are_named(void **state) {
    (void)state;
    static uint16_t x[16];
    static float scale;
    dcd_kernels *other;
    dcd_layout layout;
    assert_refused(dcd_kernels_open("auto", 0, &other, &error), "not auto");
    assert_refused(dcd_kernels_open(NULL, 0, &other, &error), "NULL");
    assert_int_equal(dcd_kernels_open("cpu", 1, &other, NULL), DCD_NO_DEVICE);
    assert_null(other);

    dcd_argument tensors[] = {{"x", x, DCD_LAYOUT(DCD_BF16, 2, 8)},
                              {"scale", &scale, DCD_LAYOUT(DCD_F32, 1)},
                              {"out", NULL, DCD_LAYOUT(DCD_E4M3, 2, 8)},
                              {0}};
    dcd_kernel_call call = {"quantize_fp8", tensors, NULL};
    assert_int_equal(dcd_kernels_output_layout(&call, "out", &layout, &error), DCD_OK);
    assert_memory_equal(&layout, &tensors[2].layout, sizeof layout);
    assert_refused(dcd_kernels_output_layout(&call, "x", &layout, &error), "not an output");
    assert_refused(dcd_kernels_launch(kernels, &call, NULL, NULL, 0, &error), "out: its data");
    assert_refused(dcd_kernels_launch(NULL, &call, NULL, NULL, 0, &error), "kernels is NULL");
    call.options = (dcd_setting[]){{"speed", NULL, 1}, {0}};
    assert_refused(dcd_kernels_launch(kernels, &call, NULL, NULL, 0, &error), "no option 'speed'");
    tensors[0].name = "y";
    assert_refused(dcd_kernels_launch(kernels, &call, NULL, NULL, 0, &error), "no tensor 'y'");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_index_is_kept_until_asked_for),
        cmocka_unit_test(more_table_widths_than_fault_words_still_report),
        cmocka_unit_test(more_shapes_than_cached_plans_still_run),
        cmocka_unit_test(mistakes_are_named),
    };
    if (dcd_kernels_open("cpu", 0, &kernels, &error) != DCD_OK) return 1;
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    dcd_kernels_close(kernels);
    return failed;
}
