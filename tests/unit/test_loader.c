/* The choice of a back end. The linker sends the loader's search for device nodes here, and the
 * machine's real GPUs are put out of the drivers' sight. */
#include "kernels/backend.h"

#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

static const char *present_node = "none";

int __wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found);
int __wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found) {
    (void)flags, (void)on_error, (void)found;
    return strstr(pattern, present_node) ? 0 : GLOB_NOMATCH;
}

static const backend *opened;
static device_info device;
static dcd_error error;

/* `visible` names no real device. */
static dcd_code open_auto(const char *node, const char *visible) {
    present_node = node;
    setenv("CUDA_VISIBLE_DEVICES", visible, 1);
    setenv("HIP_VISIBLE_DEVICES", visible, 1);
    opened = NULL;
    return backend_open("auto", 0, &opened, &device, &error);
}

static void without_a_gpu_auto_is_the_cpu(void **state) {
    (void)state;
    assert_int_equal(open_auto("none", "9999"), DCD_OK);
    assert_string_equal(opened->name, "cpu");
    assert_true(device.processors >= 1);
}

static void a_gpu_that_cannot_be_used_is_an_error(void **state) {
    (void)state;
    assert_int_not_equal(open_auto("nvidia", "9999"), DCD_OK);
    assert_non_null(strstr(error.message, "NVIDIA GPU"));
    assert_non_null(strstr(error.message, "cpu back end"));
    assert_int_not_equal(open_auto("kfd", "9999"), DCD_OK);
    assert_non_null(strstr(error.message, "AMD GPU"));
    assert_null(opened);
}

static void a_gpu_that_the_user_hid_is_passed_over(void **state) {
    (void)state;
    assert_int_equal(open_auto("nvidia", ""), DCD_OK);
    assert_int_equal(open_auto("kfd", "-1"), DCD_OK);
    assert_string_equal(opened->name, "cpu");
}

static void wrong_names_and_ordinals_are_errors(void **state) {
    (void)state;
    assert_int_equal(backend_open("../cuda", 0, &opened, &device, &error), DCD_BAD_ARGUMENT);
    assert_non_null(strstr(error.message, "auto, cuda, hip or cpu"));
    assert_int_equal(backend_open("cpu", 1, &opened, &device, NULL), DCD_NO_DEVICE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(without_a_gpu_auto_is_the_cpu),
        cmocka_unit_test(a_gpu_that_cannot_be_used_is_an_error),
        cmocka_unit_test(a_gpu_that_the_user_hid_is_passed_over),
        cmocka_unit_test(wrong_names_and_ordinals_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
