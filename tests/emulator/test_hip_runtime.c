/* How the HIP back end treats a call that fails. */
#include "kernels/hip/allocation.h"
#include "kernels/hip/ops.h"
#include "kernels/hip/status.h"
#include "tests/emulator/emulator.h"

#include <setjmp.h>
#include <stdarg.h>
#include <unistd.h>

#include <cmocka.h>

/* Only device_error restarts the engine, so a caller's mistake must never be one. */
static void statuses_fall_into_their_classes(void **state) {
    (void)state;
    static const struct {
        dcd_code code;
        hipError_t statuses[5];
    } classes[] = {
        {DCD_OUT_OF_MEMORY, {hipErrorOutOfMemory, hipErrorOperatingSystem}},
        {DCD_BAD_ARGUMENT,
         {hipErrorInvalidValue, hipErrorInvalidHandle, hipErrorInvalidConfiguration,
          hipErrorStreamCaptureInvalidated}},
        {DCD_UNSUPPORTED,
         {hipErrorNotSupported, hipErrorNoBinaryForGpu, hipErrorInvalidDeviceFunction}},
        {DCD_DEVICE_ERROR,
         {hipErrorIllegalAddress, hipErrorLaunchFailure, hipErrorECCNotCorrectable,
          hipErrorUnknown}},
    };
    for (size_t i = 0; i < COUNT_OF(classes); i++)
        for (const hipError_t *status = classes[i].statuses; *status != hipSuccess; status++)
            assert_int_equal(hip_status_code(*status), classes[i].code);
}

static void the_emulator_keeps_a_failure_until_it_is_read(void **state) {
    (void)state;
    assert_int_equal(hipSetDevice(1), hipErrorInvalidDevice);
    assert_int_equal(hipSetDevice(0), hipSuccess);
    assert_int_equal(hipGetLastError(), hipErrorInvalidDevice);
    assert_int_equal(hipGetLastError(), hipSuccess);
}

#define assert_fails_without_trace(call)                                                           \
    (assert_int_not_equal(call, 0), assert_int_equal(hipGetLastError(), hipSuccess))

static void a_failed_call_leaves_no_last_error(void **state) {
    (void)state;
    const uint8_t no_handle[IPC_HANDLE_BYTES] = {0};
    gpu_allocation allocation;
    char *base;
    void *memory;
    assert_fails_without_trace(vendor_runtime.bind_thread(1));
    assert_fails_without_trace(vendor_runtime.ipc_open(no_handle, &base));
    assert_fails_without_trace(vendor_runtime.pool_alloc(NULL, NULL, UINT64_MAX, &memory));
    assert_fails_without_trace(vendor_runtime.capture_begin(NULL));
    assert_fails_without_trace(hip_allocation_create(0, 1, &allocation));
    assert_fails_without_trace(hip_allocation_import(STDERR_FILENO, &allocation));
    assert_fails_without_trace(hip_load_kernel(no_handle, NULL));
    assert_fails_without_trace(hip_launch_kernel(no_handle, (hip_grid){0}, NULL, NULL, NULL));
}

static void a_failed_probe_leaves_none_either(void **state) {
    (void)state;
    device_info device;
    emulated.old_driver = true;
    assert_int_equal(vendor_runtime.start(0, &device, NULL), DCD_OK);
    assert_false(device.device_slabs);
    assert_int_equal(hipGetLastError(), hipSuccess);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(statuses_fall_into_their_classes),
        cmocka_unit_test(the_emulator_keeps_a_failure_until_it_is_read),
        cmocka_unit_test(a_failed_call_leaves_no_last_error),
        cmocka_unit_test(a_failed_probe_leaves_none_either),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
