/* How the HIP back end calls its runtime: failures, and several threads at once. */
#include "kernels/gpu/gpu.h"
#include "kernels/hip/allocation.h"
#include "kernels/hip/ops.h"
#include "kernels/hip/status.h"
#include "tests/emulator/emulator.h"

#include <pthread.h>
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

static void *churn_memory(void *failures) {
    for (int round = 0; round < 50; round++) {
        const uint64_t size = gpu.info.slab_unit;
        slab_mapping created, adopted;
        void *scratch;
        if (gpu_slab_create(MEMORY_DEVICE, size, &created, NULL) ||
            gpu_slab_adopt(MEMORY_DEVICE, dup(created.fd), size, &adopted, NULL) ||
            vendor_runtime.pool_alloc(NULL, NULL, 1, &scratch) ||
            vendor_runtime.pool_free(NULL, scratch)) {
            ++*(int *)failures;
            break;
        }
        gpu_slab_destroy(&created);
        gpu_slab_destroy(&adopted);
    }
    return NULL;
}

/* The emulator aborts if ROCm's table of handles would be corrupted. */
static void threads_may_get_memory_at_once(void **state) {
    (void)state;
    device_info device;
    pthread_t threads[4];
    int failures[COUNT_OF(threads)] = {0};
    assert_int_equal(gpu_open(0, &device, NULL), DCD_OK);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, churn_memory, &failures[i]), 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++) pthread_join(threads[i], NULL);
    for (size_t i = 0; i < COUNT_OF(threads); i++) assert_int_equal(failures[i], 0);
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
        cmocka_unit_test(threads_may_get_memory_at_once),
        cmocka_unit_test(a_failed_probe_leaves_none_either),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
