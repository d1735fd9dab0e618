/* A client of the soak: soak_client URL SEED [flood]
 *
 * Runs MLA, a GEMV on published weights and a GDN step, by every path of libdecoded, until its
 * standard input ends. Caches, weights and states are written once; each round draws new
 * activations and compares all results with the reference. A GDN step that was lost or ran twice
 * leaves a wrong state. The only failures allowed are outcome_unknown, and out_of_order behind it.
 */
#include "tests/conformance/gdn_problem.h"
#include "tests/conformance/mla_problem.h"

#include <decoded/decoded.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { GEMV, MLA, GDN, CALLS };
enum { BY_CALLS, BY_STEP, BY_DOORBELL, WAYS };
enum { PATIENCE_MS = 120000, MOST_PAUSE_MS = 40, FLOOD_DEPTH = 200, SCRATCH_BYTES = 1 << 16 };
enum { ROWS = 64, COLUMNS = 256, LARGEST_SCALE = 0x7E, IMPORT_BYTES = 2 << 20 };

static const int activations[CALLS] = {[GEMV] = GEMV_X, [MLA] = MLA_Q, [GDN] = GDN_MIXED_QKV};
static const char *const weight_names[] = {"soak:w", "soak:w_scale"};

static trial t;
static op_call problems[CALLS];
static dcd_client *client;
static dcd_buffer memory;
static char *mapped; /* NULL: `memory` is written and read by message */
static dcd_call *calls[CALLS];
static dcd_step step;
static dcd_doorbell *doorbell;
static dcd_error error;
static int64_t rounds, unknown_outcomes;

static void insist(bool condition, const char *what, const char *detail) {
    if (condition) return;
    fprintf(stderr, "soak_client: round %" PRId64 ": %s: %s\n", rounds, what, detail);
    _Exit(EXIT_FAILURE);
}

/* False after those. */
static bool known(dcd_code code, dcd_code allowed, const char *what) {
    unknown_outcomes += code == DCD_OUTCOME_UNKNOWN;
    const bool cut_off = code == DCD_OUTCOME_UNKNOWN || code == DCD_OUT_OF_ORDER;
    insist(code == DCD_OK || code == allowed || cut_off, what, error.message);
    return !cut_off;
}

/* For what is safe to repeat. */
#define RETRY_ALLOWING(allowed, expression)                                                        \
    while (!known((expression), (allowed), #expression)) continue
#define RETRY(expression) RETRY_ALLOWING(DCD_OK, expression)

static dcd_tensor remote(op_tensor x) {
    return (dcd_tensor){memory, (uint64_t)((char *)x.data - t.memory.before), x.layout};
}

static void upload(const char *start, int64_t bytes) {
    const uint64_t offset = (uint64_t)(start - t.memory.before);
    if (mapped)
        memcpy(mapped + offset, start, (size_t)bytes);
    else
        RETRY(dcd_write(client, memory, offset, start, (size_t)bytes, &error));
}

static void upload_tensor(op_tensor x) { upload(x.data, dcd_layout_span(&x.layout)); }

static void download(void) {
    if (mapped)
        memcpy(t.memory.after, mapped, (size_t)t.memory.size);
    else
        RETRY(dcd_read(client, memory, 0, t.memory.after, (size_t)t.memory.size, &error));
}

/* The weights are the same in every client, and all else follows from its seed. */
static void build_problems(uint64_t seed) {
    arena_init(&t.memory);
    trial_reset(&t, 0);
    problems[GEMV] = new_call(OP_NVFP4_GEMV);
    op_tensor *gemv = problems[GEMV].tensors;
    gemv[GEMV_W] = blank(&t, DCD_E2M1, SHAPE(1, ROWS, COLUMNS / 2));
    gemv[GEMV_W_SCALE] = blank(&t, DCD_E4M3, SHAPE(1, ROWS, COLUMNS / GEMV_GROUP));
    ref_fill_bytes(&t.random, &gemv[GEMV_W], 0, UINT8_MAX);
    ref_fill_bytes(&t.random, &gemv[GEMV_W_SCALE], 0, LARGEST_SCALE);
    t.random.state = seed;
    gemv[GEMV_X] = normal(&t, DCD_BF16, SHAPE(1, 1, COLUMNS), 1);
    add_outputs(&t, &problems[GEMV]);
    problems[MLA] = build_mla(&t, (mla_problem){KV_FP8, TABLE, .heads = 4, .page_size = 8,
                                                .lengths = LIST(1 + (int32_t)(seed % 40), 9)});
    problems[GDN] = build_gdn(&t, (gdn_problem){1, 1, DCD_F32, .value_heads = 1});
}

static dcd_call *translate(const op_call *problem) {
    const op_info *op = &op_table[problem->op];
    dcd_call *call = dcd_call_new(op->name);
    for (int i = 0; i < op->tensor_count; i++) {
        if (!problem->tensors[i].layout.dtype) continue;
        const dcd_tensor x = remote(problem->tensors[i]);
        dcd_set_tensor(call, op->tensors[i].name, &x);
    }
    for (int i = 0; i < op->option_count; i++)
        if (op->options[i].kind != DCD_OPTION_CHOICE && isfinite(problem->options[i]))
            dcd_set_number(call, op->options[i].name, problem->options[i]);
    return call;
}

static void set_up(const char *url, bool maps) {
    const dcd_options options = DCD_OPTIONS(.timeout_ms = PATIENCE_MS, .connect_ms = PATIENCE_MS,
                                            .reconnect_ms = PATIENCE_MS);
    RETRY(dcd_connect(url, &options, &client, &error));
    RETRY(dcd_alloc(client, maps ? DCD_MEMORY_HOST : DCD_MEMORY_DEVICE, (uint64_t)t.memory.size,
                    &memory, &error));
    if (maps) RETRY(dcd_map(client, memory, (void **)&mapped, NULL, &error));
    upload(t.memory.before, t.memory.size);

    const op_tensor *gemv = problems[GEMV].tensors;
    const dcd_tensor weights[] = {remote(gemv[GEMV_W]), remote(gemv[GEMV_W_SCALE])};
    RETRY_ALLOWING(DCD_EXISTS, dcd_publish(client, weight_names, weights, 2, 0, &error));
    for (int i = 0; i < CALLS; i++) calls[i] = translate(&problems[i]);
    dcd_set_published(calls[GEMV], "w", weight_names[0]);
    dcd_set_published(calls[GEMV], "w_scale", weight_names[1]);
    RETRY(dcd_prepare(client, calls, CALLS, &step, &error));
    RETRY(dcd_doorbell_open(client, &doorbell, &error));
}

static dcd_code run(int64_t way) {
    if (way == BY_STEP) return dcd_run(client, step, NULL, 0, &error);
    if (way == BY_DOORBELL) return dcd_doorbell_run(doorbell, step, &error);
    for (int i = 0; i < CALLS; i++) TRY(dcd_execute(client, calls[i], &error));
    return DCD_OK;
}

static void check_results(const op_call *problem) {
    op_call results = *problem;
    ref_verdict verdict;
    for (int i = 0; i < OP_MAX_TENSORS; i++) results.tensors[i] = result_of(&t, results.tensors[i]);
    const bool right = ref_compare(problem, &results, NULL, NULL, &verdict);
    insist(right && verdict.rows > 0, op_table[problem->op].name, verdict.detail);
}

static void free_buffer(dcd_buffer buffer) {
    if (known(dcd_free(client, buffer, &error), DCD_OK, "free")) return;
    RETRY_ALLOWING(DCD_BAD_HANDLE, dcd_free(client, buffer, &error));
}

/* Memory that another buffer may have held. */
static void check_fresh_memory(void) {
    static const char zeros[SCRATCH_BYTES];
    static char bytes[SCRATCH_BYTES];
    const size_t size = (size_t)ref_between(&t.random, 1, SCRATCH_BYTES);
    dcd_buffer fresh;
    RETRY(dcd_alloc(client, DCD_MEMORY_DEVICE, size, &fresh, &error));
    RETRY(dcd_read(client, fresh, 0, bytes, size, &error));
    insist(memcmp(bytes, zeros, size) == 0, "alloc", "a new buffer is not zero");
    RETRY(dcd_write(client, fresh, 0, t.memory.before, size, &error));
    free_buffer(fresh);
}

/* Each of these takes two sockets, and an engine may end between them. */
static void reopen_and_import(void) {
    dcd_doorbell_close(doorbell);
    RETRY(dcd_doorbell_open(client, &doorbell, &error));
    const int fd = memfd_create("soak", MFD_ALLOW_SEALING);
    insist(ftruncate(fd, IMPORT_BYTES) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0 &&
               pwrite(fd, &rounds, sizeof rounds, 0) == sizeof rounds,
           "memfd", strerror(errno));
    dcd_buffer imported;
    int64_t seen = -1;
    RETRY(dcd_import_fd(client, DCD_DESCRIPTOR_MEMFD, fd, IMPORT_BYTES, 0, 0, &imported, &error));
    RETRY(dcd_read(client, imported, 0, &seen, sizeof seen, &error));
    insist(seen == rounds, "import", "it holds other bytes");
    free_buffer(imported);
    close(fd);
}

static void checked_round(void) {
    for (int i = 0; i < CALLS; i++) {
        const op_tensor x = problems[i].tensors[activations[i]];
        ref_fill_normal(&t.random, &x, 1);
        upload_tensor(x);
    }
    while (!known(run(rounds % WAYS), DCD_OK, "run"))
        upload_tensor(problems[GDN].tensors[GDN_STATE]);
    download();
    for (int i = 0; i < CALLS; i++) check_results(&problems[i]);
    const op_tensor state = problems[GDN].tensors[GDN_STATE];
    copy_tensor(state, result_of(&t, state));
    if (rounds % 4 == 0) check_fresh_memory();
    if (++rounds % 8 == 0) reopen_and_import();
}

static bool told_to_stop(int wait_ms) {
    return poll(&(struct pollfd){.fd = 0, .events = POLLIN}, 1, wait_ms) > 0;
}

static void flood(void) {
    dcd_request *window[FLOOD_DEPTH] = {0};
    bool stopping = false;
    for (int at = 0; !stopping || window[at]; at = (at + 1) % FLOOD_DEPTH) {
        if (window[at]) known(dcd_wait(window[at], PATIENCE_MS, &error), DCD_OK, "flood");
        dcd_request_free(window[at]);
        window[at] = NULL;
        stopping = stopping || (at == 0 && told_to_stop(0));
        if (!stopping) RETRY(dcd_submit(client, calls, GDN, 0, &window[at], &error));
    }
}

int main(int argc, char **argv) {
    insist(argc >= 3, "usage", "soak_client URL SEED [flood]");
    const uint64_t seed = strtoull(argv[2], NULL, 10);
    build_problems(seed);
    set_up(argv[1], seed % 2);
    checked_round();
    puts("started");
    fflush(stdout);
    if (argc > 3) flood();
    while (!told_to_stop((int)ref_between(&t.random, 0, MOST_PAUSE_MS))) checked_round();
    for (int way = 0; way < WAYS; way++) checked_round();
    printf("%" PRId64 " %" PRId64 "\n", rounds, unknown_outcomes);
    dcd_doorbell_close(doorbell);
    for (int i = 0; i < CALLS; i++) dcd_call_free(calls[i]);
    dcd_close(client);
    return EXIT_SUCCESS;
}
