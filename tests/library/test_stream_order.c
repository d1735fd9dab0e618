/* Steps that a client's own GPU stream runs, directly and from a captured graph. Needs CUDA. */
#include "proto/drivers/libcuda.h"
#include "tests/conformance/gpu_memory.h"
#include "tests/library/fixture.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { SKIPPED = 77, NOT_READY = 600, NON_BLOCKING = 1, GLOBAL_CAPTURE = 0 };

#undef CU
/* Every driver call used here takes integers or pointers, and returns its status. */
#define CU(name, ...) driver_call(name, (const void *[4]){__VA_ARGS__})

static int driver_call(const char *name, const void *const words[4]) {
    int (*function)(const void *, const void *, const void *, const void *) = NULL;
    *(void **)&function = dlsym(libcuda.library, name);
    return function ? function(words[0], words[1], words[2], words[3]) : -1;
}

static void *stream, *value, *before;
static dcd_doorbell *doorbell;
static dcd_step step;

/* The step is the counter's second call alone. Its first, the copy, is left to the stream. */
static void open_stream(void) {
    assert_int_equal(CU("cuStreamCreate", &stream, (void *)NON_BLOCKING), 0);
    OK(dcd_map(client, count.value, &value, NULL, &error));
    OK(dcd_map(client, count.before, &before, NULL, &error));
    OK(dcd_prepare(client, &count.calls[1], 1, &step, &error));
    OK(dcd_doorbell_open(client, &doorbell, &error));
}

static void enqueue_rounds(int rounds) {
    for (int i = 0; i < rounds; i++) {
        assert_int_equal(CU("cuMemcpyAsync", before, value, (void *)sizeof(float), stream), 0);
        OK(dcd_doorbell_enqueue(doorbell, step, stream, &error));
    }
}

static void *capture_rounds(int rounds) {
    void *recording = NULL, *graph = NULL;
    assert_int_equal(CU("cuStreamBeginCapture_v2", stream, (void *)GLOBAL_CAPTURE), 0);
    enqueue_rounds(rounds);
    assert_int_equal(CU("cuStreamEndCapture", stream, &recording), 0);
    assert_int_equal(CU("cuGraphInstantiateWithFlags", &graph, recording), 0);
    CU("cuGraphDestroy", recording);
    return graph;
}

static void await_stream(void) {
    for (int ms = 0; ms < PATIENCE_MS && CU("cuStreamQuery", stream) == NOT_READY; ms++)
        usleep(1000);
    assert_int_equal(CU("cuStreamQuery", stream), 0);
}

static void close_stream(void) {
    dcd_doorbell_close(doorbell);
    CU("cuStreamDestroy_v2", stream);
}

static void steps_take_turns_with_the_streams_own_work(void **state) {
    (void)state;
    open_stream();
    enqueue_rounds(100);
    await_stream();
    OK(dcd_doorbell_error(doorbell, &error));
    assert_int_equal(counter_read(&count), 100);

    OK(dcd_doorbell_enqueue(doorbell, step + 1, stream, &error));
    enqueue_rounds(1);
    await_stream();
    assert_code(dcd_doorbell_error(doorbell, &error), DCD_BAD_HANDLE, "no step");
    OK(dcd_doorbell_error(doorbell, &error));
    assert_int_equal(counter_read(&count), 101);
    close_stream();
}

static void a_graph_replays_its_steps_also_after_a_restart(void **state) {
    (void)state;
    open_stream();
    void *graph = capture_rounds(3);
    assert_int_equal(counter_read(&count), 0);
    for (int replay = 0; replay < 200; replay++) {
        if (replay == 100) OK(dcd_restart(server.stats_url.text, NULL, &error));
        assert_int_equal(CU("cuGraphLaunch", graph, stream), 0);
        if (replay % 50 == 0) await_stream();
        if (replay == 50) usleep(20000); /* the daemon falls asleep, and no host code wakes it */
    }
    await_stream();
    OK(dcd_doorbell_error(doorbell, &error));
    assert_int_equal(counter_read(&count), 600);
    CU("cuGraphExecDestroy", graph);
    close_stream();
}

static void a_daemon_that_dies_releases_the_stream(void **state) {
    (void)state;
    open_stream();
    void *graph = capture_rounds(2);
    freeze(engine_pid());
    assert_int_equal(CU("cuGraphLaunch", graph, stream), 0);
    usleep(20000);
    assert_int_equal(CU("cuStreamQuery", stream), NOT_READY);
    kill(server.pid, SIGKILL);
    await_stream();
    assert_code(dcd_doorbell_error(doorbell, &error), DCD_DISCONNECTED, "");
    assert_int_equal(CU("cuGraphLaunch", graph, stream), 0);
    await_stream();
    assert_false(private_daemon_stop(&server));
    CU("cuGraphExecDestroy", graph);
    close_stream();
}

int main(void) {
    if (gpu_memory_open("cuda", &error) != DCD_OK) {
        printf("skipped: %s\n", error.message);
        return SKIPPED;
    }
    backend_name = "cuda";
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(steps_take_turns_with_the_streams_own_work),
        DAEMON_TEST(a_graph_replays_its_steps_also_after_a_restart),
        DAEMON_TEST(a_daemon_that_dies_releases_the_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
