/* The client's HIP driver, in what the conformance cases do not reach: a stream that rings a
 * doorbell, threads, and the refusals. */
#include "client/ctl/private_daemon.h"
#include "tests/emulator/emulator.h"

#include <hip/hip_runtime_api.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

#define assert_ok(call) assert_int_equal(call, 0)

enum { BYTES = 4096 };

static private_daemon server;
static dcd_client *client;
static dcd_error error;

static char *add_mapped(dcd_call *call, const char *argument) {
    dcd_tensor tensor = {.layout = DCD_LAYOUT(DCD_U8, 1, BYTES)};
    void *address = NULL;
    unsigned flags = 0;
    assert_ok(dcd_alloc(client, DCD_MEMORY_DEVICE, BYTES, &tensor.buffer, &error));
    assert_ok(dcd_map(client, tensor.buffer, &address, &flags, &error));
    assert_int_equal(flags, DCD_MAPPED_ON_DEVICE);
    dcd_set_tensor(call, argument, &tensor);
    return address;
}

static void a_stream_rings_a_doorbell_but_not_in_a_capture(void **state) {
    (void)state;
    dcd_call *call = dcd_call_new("copy");
    char *src = add_mapped(call, "src"), *dst = add_mapped(call, "dst"), result[BYTES];
    dcd_step step;
    dcd_doorbell *doorbell;
    hipStream_t stream;
    hipGraph_t graph;
    assert_ok(dcd_prepare(client, &call, 1, &step, &error));
    assert_ok(dcd_doorbell_open(client, &doorbell, &error));
    assert_ok(hipStreamCreateWithFlags(&stream, hipStreamNonBlocking));
    for (int round = 1; round <= 3; round++) {
        assert_ok(hipMemsetAsync(src, round, BYTES, stream));
        assert_ok(dcd_doorbell_enqueue(doorbell, step, stream, &error));
        assert_ok(hipMemcpyAsync(result, dst, BYTES, hipMemcpyDefault, stream));
        assert_ok(hipStreamSynchronize(stream));
        assert_ok(dcd_doorbell_error(doorbell, &error));
        assert_int_equal(result[BYTES - 1], round);
    }

    assert_ok(hipStreamBeginCapture(stream, hipStreamCaptureModeGlobal));
    assert_int_equal(dcd_doorbell_enqueue(doorbell, step, stream, &error), DCD_UNSUPPORTED);
    assert_non_null(strstr(error.message, "hipStreamWaitValue32"));
    assert_ok(hipStreamEndCapture(stream, &graph));
    assert_ok(hipGraphDestroy(graph));
    assert_ok(hipStreamDestroy(stream));
    dcd_doorbell_close(doorbell);
    dcd_call_free(call);
}

static void only_whole_ranges_of_gpu_memory_are_imported(void **state) {
    (void)state;
    char on_host[16] = {0}, *on_gpu;
    dcd_buffer buffer;
    assert_int_equal(dcd_import_pointer(client, on_host, sizeof on_host, &buffer, &error),
                     DCD_BAD_ARGUMENT);
    assert_non_null(strstr(error.message, "not memory of the daemon's GPU"));
    assert_ok(hipGetLastError());
    assert_ok(hipMalloc((void **)&on_gpu, BYTES));
    assert_int_equal(dcd_import_pointer(client, on_gpu + 1, BYTES, &buffer, &error),
                     DCD_BAD_ARGUMENT);
    assert_non_null(strstr(error.message, "leave their allocation"));
    assert_ok(dcd_import_pointer(client, on_gpu + 1, BYTES - 1, &buffer, &error));
    assert_ok(dcd_free(client, buffer, &error));
    assert_ok(hipFree(on_gpu));
}

static void a_refused_mapping_leaves_no_last_error(void **state) {
    (void)state;
    const emulated_machine usual = emulated;
    dcd_buffer buffer;
    void *address;
    unsigned flags;
    assert_ok(dcd_alloc(client, DCD_MEMORY_DEVICE, BYTES, &buffer, &error));
    emulated.old_driver = true;
    assert_int_equal(dcd_map(client, buffer, &address, &flags, &error), DCD_UNSUPPORTED);
    assert_non_null(strstr(error.message, "hipMemImportFromShareableHandle"));
    assert_ok(hipGetLastError());

    emulated = usual;
    emulated.rocm = ROCM_VERSION(6, 4, 43483);
    assert_int_equal(dcd_map(client, buffer, &address, &flags, &error), DCD_UNSUPPORTED);
    assert_non_null(strstr(error.message, "use 6.4.2 or later"));
    emulated = usual;
    assert_ok(dcd_map(client, buffer, &address, &flags, &error));
}

static void *map_again_and_again(void *outcome) {
    dcd_client *own = NULL;
    dcd_buffer buffer;
    void *address;
    dcd_code code = dcd_connect(server.url.text, NULL, &own, NULL);
    if (code == DCD_OK) code = dcd_alloc(own, DCD_MEMORY_DEVICE, BYTES, &buffer, NULL);
    for (int round = 0; round < 50 && code == DCD_OK; round++) {
        code = dcd_map(own, buffer, &address, NULL, NULL);
        if (code == DCD_OK) code = dcd_unmap(own, buffer, NULL);
    }
    dcd_close(own);
    *(dcd_code *)outcome = code;
    return NULL;
}

/* The emulator aborts if ROCm's table of handles would be corrupted. */
static void clients_of_one_process_may_map_at_once(void **state) {
    (void)state;
    pthread_t threads[4];
    dcd_code outcomes[4];
    for (int i = 0; i < 4; i++)
        assert_ok(pthread_create(&threads[i], NULL, map_again_and_again, &outcomes[i]));
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < 4; i++) assert_ok(outcomes[i]);
}

static int start(void **state) {
    (void)state;
    return private_daemon_start(&server, (const char *[]){"--backend", "hip", NULL}, NULL) ||
           dcd_connect(server.url.text, NULL, &client, NULL);
}

static int stop(void **state) {
    (void)state;
    dcd_close(client);
    return !private_daemon_stop(&server);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_refused_mapping_leaves_no_last_error), /* while no slab is mapped */
        cmocka_unit_test(a_stream_rings_a_doorbell_but_not_in_a_capture),
        cmocka_unit_test(only_whole_ranges_of_gpu_memory_are_imported),
        cmocka_unit_test(clients_of_one_process_may_map_at_once),
    };
    return cmocka_run_group_tests(tests, start, stop);
}
