/* The CPU's streams and pool under concurrency. Results are kept in plain memory, so that
 * ThreadSanitizer judges the ordering that they promise. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/stream.h"

#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define assert_ok(call) assert_int_equal(call, DCD_OK)

enum { STREAMS = 200, ITEMS = 1000, ROUNDS = 5 };

static const backend *const cpu = &cpu_backend;

static backend_stream *new_stream(void) {
    backend_stream *stream = NULL;
    assert_ok(cpu->stream_create(&stream, NULL));
    return stream;
}

static void pass_gate(const void *payload) { sem_wait(*(sem_t *const *)payload); }

static void a_stalled_stream_blocks_neither_its_caller_nor_others(void **state) {
    (void)state;
    backend_stream *stalled = new_stream(), *other = new_stream();
    sem_t gate, *gate_address = &gate;
    sem_init(&gate, 0, 0);
    int source = 7, late = 0, early = 0;
    uint32_t flag = 0;
    void *scratch = NULL;

    assert_ok(cpu_enqueue(stalled, pass_gate, &gate_address, sizeof(sem_t *), NULL));
    assert_ok(cpu->scratch_alloc(stalled, sizeof source, &scratch, NULL));
    assert_ok(cpu->copy(stalled, scratch, &source, sizeof source, NULL));
    assert_ok(cpu->copy(stalled, &late, scratch, sizeof source, NULL));
    cpu->scratch_free(stalled, scratch);
    assert_ok(cpu->signal(stalled, &flag, 1, NULL));
    assert_ok(cpu->stream_health(stalled, NULL));

    assert_ok(cpu->copy(other, &early, &source, sizeof source, NULL));
    assert_ok(cpu->stream_wait(other, NULL));
    assert_int_equal(early, 7);
    assert_int_equal(late, 0);

    sem_post(&gate);
    while (__atomic_load_n(&flag, __ATOMIC_ACQUIRE) != 1) sched_yield();
    assert_int_equal(late, 7);
    cpu->stream_destroy(stalled);
    cpu->stream_destroy(other);
    sem_destroy(&gate);
}

static void count_item(const void *context, int64_t item) { (*(int *const *)context)[item]++; }
static void count_all(const void *payload) { parallel_for(ITEMS, 7, count_item, payload); }

static void many_streams_share_the_pool_and_finish_before_they_go(void **state) {
    (void)state;
    static int counts[STREAMS][ITEMS];
    backend_stream *streams[STREAMS];
    for (int i = 0; i < STREAMS; i++) streams[i] = new_stream();
    for (int turn = 0; turn < ROUNDS * STREAMS; turn++) {
        int *own = counts[turn % STREAMS];
        assert_ok(cpu_enqueue(streams[turn % STREAMS], count_all, &own, sizeof own, NULL));
    }
    for (int i = 0; i < STREAMS; i++) {
        cpu->stream_destroy(streams[i]);
        for (int item = 0; item < ITEMS; item++) assert_int_equal(counts[i][item], ROUNDS);
    }
}

static void a_graph_runs_only_when_launched(void **state) {
    (void)state;
    backend_stream *recorder = new_stream(), *player = new_stream();
    backend_graph *graph = NULL;
    static int counts[ITEMS];
    int *address = counts, copied = -1;
    void *scratch = NULL;

    assert_ok(cpu->capture_begin(recorder, NULL));
    assert_ok(cpu_enqueue(recorder, count_all, &address, sizeof address, NULL));
    assert_ok(cpu->copy(recorder, &copied, counts, sizeof copied, NULL));
    assert_int_equal(cpu->scratch_alloc(recorder, 1, &scratch, NULL), DCD_BAD_ARGUMENT);
    assert_ok(cpu->capture_end(recorder, &graph, NULL));
    cpu->stream_destroy(recorder);
    assert_int_equal(copied, -1);

    for (int round = 0; round < ROUNDS; round++) assert_ok(cpu->graph_launch(player, graph, NULL));
    assert_ok(cpu->stream_wait(player, NULL));
    assert_int_equal(copied, ROUNDS);
    cpu->graph_destroy(graph);
    cpu->stream_destroy(player);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_stalled_stream_blocks_neither_its_caller_nor_others),
        cmocka_unit_test(many_streams_share_the_pool_and_finish_before_they_go),
        cmocka_unit_test(a_graph_runs_only_when_launched),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
