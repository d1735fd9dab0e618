/* The choice of a back end. The linker sends the loader's search for device nodes and its
 * questions to the drivers here, and the machine's real GPUs are put out of the drivers' sight. */
#include "kernels/backend.h"
#include "proto/drivers/nvidia_survey.h"
#include "proto/drivers/support.h"

#include <glob.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static const char *present_node = "none";
static int nvidia_chip;
static char amd_nodes[64]; /* a pattern */

dcd_code __wrap_nvidia_survey_take(nvidia_survey *survey, dcd_error *error);
dcd_code __wrap_nvidia_survey_take(nvidia_survey *survey, dcd_error *error) {
    (void)error;
    survey->count = nvidia_chip != 0;
    survey->gpus[0] = (surveyed_gpu){.name = "Card", .capability = nvidia_chip};
    return DCD_OK;
}

int __real_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found);
int __wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found);
int __wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found) {
    if (strstr(pattern, "/sys/")) return __real_glob(amd_nodes, flags, on_error, found);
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

static void only_an_nvidia_model_that_is_not_ours_is_passed_over(void **state) {
    (void)state;
    const int ours[] = {80, 86, 89, 90, 100, 120}, others[] = {10, 12, 61, 75, 87, 121};
    for (size_t i = 0; i < COUNT_OF(ours); i++) {
        nvidia_chip = ours[i];
        assert_int_not_equal(open_auto("nvidia", "9999"), DCD_OK);
        nvidia_chip = others[i];
        assert_int_equal(open_auto("nvidia", "9999"), DCD_OK);
        assert_string_equal(opened->name, "cpu");
    }
    assert_int_equal(check_gpu_models(0, &error), DCD_UNSUPPORTED);
    assert_non_null(strstr(error.message, "the Card is sm_121, and decoded has kernels for sm_80"));
    nvidia_chip = 0;
}

/* The kernel's nodes, one more each time: a CPU, an integrated Radeon, an MI300X, another Radeon.
 */
static void only_an_amd_model_that_is_not_ours_is_passed_over(void **state) {
    (void)state;
    const int versions[] = {0, 90012, 90402, 110003};
    char folder[] = "/tmp/decoded-nodes-XXXXXX", paths[COUNT_OF(versions)][64];
    assert_non_null(mkdtemp(folder));
    snprintf(amd_nodes, sizeof amd_nodes, "%s/*", folder);
    for (int i = 0; i < (int)COUNT_OF(versions); i++) {
        snprintf(paths[i], sizeof paths[i], "%s/%d", folder, i);
        FILE *node = fopen(paths[i], "we");
        if (!node) abort();
        fprintf(node, "simd_count 16\ngfx_target_version %d\nvendor_id 4098\n", versions[i]);
        fclose(node);
        assert_int_equal(open_auto("kfd", "9999") == DCD_OK, i == 1);
        assert_int_equal(check_gpu_models(0, &error), i == 1 ? DCD_UNSUPPORTED : DCD_OK);
        if (i == 1) assert_non_null(strstr(error.message, "is gfx90c"));
    }
    for (size_t i = 0; i < COUNT_OF(versions); i++) unlink(paths[i]);
    rmdir(folder);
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
        cmocka_unit_test(only_an_nvidia_model_that_is_not_ours_is_passed_over),
        cmocka_unit_test(only_an_amd_model_that_is_not_ours_is_passed_over),
        cmocka_unit_test(a_gpu_that_the_user_hid_is_passed_over),
        cmocka_unit_test(wrong_names_and_ordinals_are_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
