/* What only a real GPU can show and the conformance cases do not: its driver's refusals, slabs
 * made during a capture, and streams that compete for the card.
 * Usage: test_gpu_device [cuda|hip]. Skips where there is no such GPU. */
#include "kernels/backend.h"
#include "proto/formats.h"

#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#define assert_ok(call) assert_int_equal(call, DCD_OK)
#define SHAPE(...) COUNT_OF(((int64_t[]){__VA_ARGS__})), ((int64_t[]){__VA_ARGS__})

enum { SKIPPED = 77, ARENA_BYTES = 32 << 20, GAP = 4096, GUARD = 0xA5 };

static const backend *gpu;
static device_info device;
static backend_stream *stream;
static slab_mapping arena; /* host memory, which tensors are cut from with gaps between them */
static uint64_t arena_used;

static int reset(void **state) {
    (void)state;
    memset(arena.host, GUARD, arena.size);
    arena_used = GAP;
    return 0;
}

static void *on_device(const void *host) {
    return arena.device + ((const char *)host - arena.host);
}

static void *take_zeros(uint64_t bytes) {
    char *memory = memset(arena.host + arena_used, 0, bytes);
    arena_used += (bytes + 2 * GAP - 1) / GAP * GAP;
    assert_true(arena_used <= arena.size);
    return memory;
}

/* Returns the tensor's host address. */
static void *add_tensor(op_call *call, int tensor, dcd_dtype dtype, int ndim,
                        const int64_t *shape) {
    const dcd_layout layout = dcd_dense(dtype, ndim, shape);
    void *host = take_zeros(dcd_layout_span(&layout));
    call->tensors[tensor] = (op_tensor){on_device(host), layout};
    return host;
}

static void refusals_leave_the_device_usable(void **state) {
    (void)state;
    const uint8_t no_handle[IPC_HANDLE_BYTES] = {0};
    slab_mapping slab;
    char *base;
    void *scratch;
    uint64_t size;
    assert_int_equal(gpu->slab_adopt(MEMORY_DEVICE, arena.fd, device.slab_unit, &slab, NULL),
                     DCD_BAD_ARGUMENT);
    assert_int_equal(gpu->ipc_open(no_handle, &base, &size, NULL), DCD_BAD_ARGUMENT);
    assert_int_equal(gpu->slab_create(MEMORY_DEVICE, 1ULL << 42, &slab, NULL), DCD_OUT_OF_MEMORY);
    assert_int_equal(gpu->scratch_alloc(stream, 1ULL << 42, &scratch, NULL), DCD_OUT_OF_MEMORY);
    assert_ok(gpu->stream_health(stream, NULL));
}

static void spans_of_many_blocks_are_copied_exactly(void **state) {
    (void)state;
    enum { BYTES = 100003 };
    char *source = take_zeros(BYTES + MAX_COPY_SPANS), *targets[MAX_COPY_SPANS];
    for (int i = 0; i < BYTES + MAX_COPY_SPANS; i++) source[i] = (char)(i % 251);
    copy_span spans[MAX_COPY_SPANS];
    for (int i = 0; i < MAX_COPY_SPANS; i++) {
        targets[i] = take_zeros(BYTES >> i);
        spans[i] = (copy_span){on_device(targets[i]), on_device(source + i), BYTES >> i};
    }
    assert_ok(gpu->copy_spans(stream, spans, MAX_COPY_SPANS, NULL));
    assert_ok(gpu->stream_wait(stream, NULL));
    for (int i = 0; i < MAX_COPY_SPANS; i++) {
        assert_memory_equal(targets[i], source + i, BYTES >> i);
        assert_int_equal((uint8_t)targets[i][BYTES >> i], GUARD);
    }
}

/* The copy before it lets it start early, and must not have the last word. */
static void counters_of_many_blocks_are_zeroed_exactly(void **state) {
    (void)state;
    enum { BYTES = 70004 };
    static const char zeros[BYTES];
    char *counters = take_zeros(BYTES), *ones = memset(take_zeros(BYTES + 1), 1, BYTES + 1);
    const copy_span slow = {on_device(counters), on_device(ones + 1), BYTES};
    backend_graph *graph = NULL;
    assert_ok(gpu->capture_begin(stream, NULL));
    assert_ok(gpu->copy_spans(stream, &slow, 1, NULL));
    assert_ok(gpu->zero_counters(stream, on_device(counters), BYTES, NULL));
    assert_ok(gpu->capture_end(stream, &graph, NULL));
    assert_ok(gpu->graph_launch(stream, graph, NULL));
    assert_ok(gpu->stream_wait(stream, NULL));
    gpu->graph_destroy(graph);
    assert_memory_equal(counters, zeros, BYTES);
    assert_int_equal((uint8_t)counters[BYTES], GUARD);
}

static dcd_code use_all_memory_kinds(void) {
    backend_stream *own = NULL;
    slab_mapping slab;
    void *scratch = NULL;
    for (memory_kind kind = MEMORY_DEVICE; kind <= MEMORY_HOST; kind++) {
        TRY(gpu->slab_create(kind, device.slab_unit, &slab, NULL));
        gpu->slab_destroy(&slab);
    }
    TRY(gpu->stream_create(&own, NULL));
    TRY(gpu->scratch_alloc(own, 100, &scratch, NULL));
    gpu->scratch_free(own, scratch);
    gpu->stream_destroy(own);
    return DCD_OK;
}

static void *other_thread(void *code) {
    *(dcd_code *)code = use_all_memory_kinds();
    return NULL;
}

static void a_capture_holds_a_signal_and_ignores_other_threads(void **state) {
    (void)state;
    uint32_t *words = take_zeros(3 * sizeof *words);
    backend_graph *graph = NULL;
    dcd_code other = DCD_IO;
    pthread_t thread;
    assert_ok(gpu->capture_begin(stream, NULL));
    assert_ok(gpu->copy(stream, on_device(words + 1), on_device(words), sizeof *words, NULL));
    pthread_create(&thread, NULL, other_thread, &other);
    pthread_join(thread, NULL);
    assert_ok(gpu->signal(stream, on_device(words + 2), 1, NULL));
    assert_ok(gpu->capture_end(stream, &graph, NULL));
    assert_ok(other);

    for (uint32_t round = 1; round <= 20; round++) {
        words[0] = round;
        words[2] = 0;
        assert_ok(gpu->graph_launch(stream, graph, NULL));
        while (__atomic_load_n(&words[2], __ATOMIC_ACQUIRE) != 1)
            assert_ok(gpu->stream_health(stream, NULL));
        assert_int_equal(words[1], round);
    }
    assert_ok(gpu->stream_wait(stream, NULL));
    gpu->graph_destroy(graph);
}

typedef struct prepared {
    op_checked checked;
    op_plan plan;
    op_context context;
} prepared;

static void prepare(const op_call *call, backend_stream *on, prepared *p) {
    *p = (prepared){.context = {.stream = on}};
    assert_ok(op_check(call, &p->checked, NULL));
    assert_ok(gpu->kernels[call->op]->plan(&device, &p->checked.shape, &p->plan, NULL));
    assert_ok(gpu->scratch_alloc(on, p->plan.workspace_bytes, &p->context.workspace, NULL));
}

static dcd_code launch(const prepared *p) {
    return gpu->kernels[p->checked.op]->launch(&p->plan, &p->checked.args, &p->context, NULL);
}

/* Together the streams ask for many more blocks than the card holds. */
static void quantize_fp8_shares_the_card_with_other_streams(void **state) {
    (void)state;
    enum { STREAMS = 8, ROUNDS = 10, COUNT = 2 << 20 };
    op_call call;
    op_call_init(&call, OP_QUANTIZE_FP8);
    uint16_t *x = add_tensor(&call, QUANTIZE_X, DCD_BF16, SHAPE(COUNT));
    for (int i = 0; i < COUNT; i++) x[i] = float_to_bf16(i == COUNT / 3 ? 896.0F : (float)(i % 9));
    prepared calls[STREAMS];
    uint8_t *outs[STREAMS];
    for (int s = 0; s < STREAMS; s++) {
        backend_stream *own = NULL;
        assert_ok(gpu->stream_create(&own, NULL));
        outs[s] = add_tensor(&call, QUANTIZE_OUT, DCD_E4M3, SHAPE(COUNT));
        add_tensor(&call, QUANTIZE_SCALE, DCD_F32, SHAPE(1));
        prepare(&call, own, &calls[s]);
    }
    for (int i = 0; i < ROUNDS * STREAMS; i++) assert_ok(launch(&calls[i % STREAMS]));
    for (int s = 0; s < STREAMS; s++) {
        gpu->scratch_free(calls[s].context.stream, calls[s].context.workspace);
        gpu->stream_destroy(calls[s].context.stream);
        assert_memory_equal(outs[s], outs[0], COUNT);
    }
    for (int i = 0; i < COUNT; i++)
        assert_int_equal(outs[0][i], float_to_e4m3(bf16_to_float(x[i]) / 2));
}

int main(int argc, char **argv) {
    dcd_error error;
    dcd_code code = backend_open(argc > 1 ? argv[1] : "cuda", 0, &gpu, &device, &error);
    const bool absent = code == DCD_NO_DEVICE || code == DCD_UNSUPPORTED;
    if (code == DCD_OK) code = gpu->stream_create(&stream, &error);
    if (code == DCD_OK) code = gpu->slab_create(MEMORY_HOST, ARENA_BYTES, &arena, &error);
    if (code != DCD_OK) {
        printf("%s: %s\n", absent ? "skipped" : "failed", error.message);
        return absent ? SKIPPED : 1;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(refusals_leave_the_device_usable),
        cmocka_unit_test_setup(spans_of_many_blocks_are_copied_exactly, reset),
        cmocka_unit_test_setup(counters_of_many_blocks_are_zeroed_exactly, reset),
        cmocka_unit_test_setup(a_capture_holds_a_signal_and_ignores_other_threads, reset),
        cmocka_unit_test_setup(quantize_fp8_shares_the_card_with_other_streams, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
