/* Times a kernel as a graph of calls that goes round all sets of a workload. The replays are
 * enqueued back to back with a mark between them, so the host's launch cost stays out. */
#include "tests/bench/bench.h"

#include "tests/bench/samples.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MIN_CALLS = 4 };
static const double FLOPS_A_MICROSECOND = 650e6; /* what cuBLAS reaches on an H100 */

struct bench {
    testbed bed;
    workload work;
    op_checked checked; /* the call on set 0 */
    op_plan plan;
    op_context context;
    int plain_kernel; /* the one being timed for the floor */
};

static dcd_code load_rig(const char *name, const rig **loaded, dcd_error *error) {
    *loaded = &cpu_rig;
    if (strcmp(name, "cpu") == 0) return DCD_OK;
    char file[64];
    snprintf(file, sizeof file, "libdecoded_rig_%s.so", name);
    void *library = dlopen(file, RTLD_NOW);
    const rig *(*entry)(void) = NULL;
    if (library) *(void **)&entry = dlsym(library, "decoded_rig");
    if (!entry) return fail(error, DCD_UNSUPPORTED, "%s", dlerror());
    *loaded = entry();
    return DCD_OK;
}

static dcd_code open_device(bench *session, const char *backend_name, dcd_error *error) {
    testbed *bed = &session->bed;
    TRY(backend_open(backend_name, 0, &bed->backend, &bed->device, error));
    TRY(load_rig(bed->backend->name, &bed->rig, error));
    TRY(bed->rig->open(&bed->device, error));
    TRY(bed->backend->stream_create(&bed->stream, error));
    void *fault = NULL;
    TRY(bed->backend->scratch_alloc(bed->stream, sizeof(uint64_t), &fault, error));
    session->context = (op_context){.stream = bed->stream, .fault = fault};
    return DCD_OK;
}

dcd_code bench_open(const char *backend_name, bench **session, dcd_error *error) {
    bench *opened = calloc(1, sizeof *opened);
    if (!opened) return fail_errno(error, "cannot start");
    const dcd_code code = open_device(opened, backend_name, error);
    if (code == DCD_OK)
        *session = opened;
    else
        bench_close(opened);
    return code;
}

static void release(const testbed *bed, void *memory) {
    if (memory) bed->backend->scratch_free(bed->stream, memory);
}

void bench_close(bench *session) {
    const testbed *bed = &session->bed;
    release(bed, bed->memory);
    release(bed, session->context.workspace);
    release(bed, session->context.fault);
    if (bed->stream) bed->backend->stream_destroy(bed->stream);
    workload_free(&session->work);
    free(session);
}

const char *bench_backend_name(const bench *session) { return session->bed.backend->name; }
const char *bench_device_name(const bench *session) { return session->bed.device.name; }
backend_stream *bench_stream(const bench *session) { return session->bed.stream; }
int bench_sets(const bench *session) { return session->work.sets; }
const char *bench_op(const bench *session) { return op_table[session->work.op].name; }

double bench_option(const bench *session, int index) {
    op_call call;
    workload_new_call(&session->work, &call);
    return call.options[index];
}

static dcd_code check_call(const bench *session, int set, op_checked *checked, dcd_error *error) {
    op_call call;
    workload_call(&session->work, set, &call);
    return op_check(&call, checked, error);
}

dcd_code bench_plan(bench *session, dcd_error *error) {
    const testbed *bed = &session->bed;
    const op_kernel *kernel = bed->backend->kernels[session->work.op];
    if (!kernel)
        return fail(error, DCD_UNSUPPORTED, "the %s back end has no %s", bed->backend->name,
                    op_table[session->work.op].name);
    release(bed, session->context.workspace);
    session->context.workspace = NULL;
    session->plan = (op_plan){0};
    TRY(kernel->plan(&bed->device, &session->checked.shape, &session->plan, error));
    if (session->plan.workspace_bytes == 0) return DCD_OK;
    return bed->backend->scratch_alloc(bed->stream, session->plan.workspace_bytes,
                                       &session->context.workspace, error);
}

dcd_code bench_load(bench *session, const bench_row *row, dcd_error *error) {
    testbed *bed = &session->bed;
    TRY(bed->backend->stream_wait(bed->stream, error));
    workload_free(&session->work);
    workload_init(&session->work, bed, row);
    TRY(workload_load(&session->work, error));
    session->context.constants = session->work.constants;
    return check_call(session, 0, &session->checked, error);
}

dcd_code bench_tensor(const bench *session, const char *name, int set, op_tensor *tensor,
                      dcd_error *error) {
    int index = 0;
    TRY(op_find_tensor(session->work.op, name, strlen(name), &index, error));
    op_call call;
    workload_call(&session->work, set, &call);
    *tensor = call.tensors[index];
    if (!tensor->data) return fail(error, DCD_NOT_FOUND, "the row has no %s", name);
    return DCD_OK;
}

dcd_code bench_launch(bench *session, int set, dcd_error *error) {
    op_checked checked;
    TRY(check_call(session, set, &checked, error));
    const op_kernel *kernel = session->bed.backend->kernels[checked.op];
    return kernel->launch(&session->plan, &checked.args, &session->context, error);
}

dcd_code bench_check(bench *session, bench_kernel kernel, double allowed, double *worst,
                     dcd_error *error) {
    const testbed *bed = &session->bed;
    uint64_t fault = 0;
    TRY(workload_reset(&session->work, error));
    TRY(bed->backend->zero(bed->stream, session->context.fault, sizeof fault, error));
    TRY(kernel(session, session->work.sets - 1, error));
    TRY(download(bed, &fault, session->context.fault, sizeof fault, error));
    TRY(op_fault_error(&session->checked, fault, error));
    return verify(&session->work, allowed, worst, error);
}

static int call_count(const bench *session) {
    const int sets = session->work.sets;
    if (session->work.steps) return sets * session->work.steps;
    return (MIN_CALLS + sets - 1) / sets * sets;
}

static dcd_code enqueue_calls(bench *session, bench_kernel kernel, dcd_error *error) {
    for (int call = 0; call < call_count(session); call++)
        TRY(kernel(session, call % session->work.sets, error));
    return DCD_OK;
}

static dcd_code capture_calls(bench *session, bench_kernel kernel, backend_graph **graph,
                              dcd_error *error) {
    const testbed *bed = &session->bed;
    TRY(bed->backend->capture_begin(bed->stream, error));
    const dcd_code enqueued = enqueue_calls(session, kernel, error);
    const dcd_code ended =
        bed->backend->capture_end(bed->stream, graph, enqueued == DCD_OK ? error : NULL);
    return enqueued == DCD_OK ? ended : enqueued;
}

/* The replay before mark 0 warms up. With no graph, the calls are enqueued anew each time. */
static dcd_code replay(bench *session, bench_kernel kernel, backend_graph *graph,
                       dcd_error *error) {
    const testbed *bed = &session->bed;
    for (int mark = 0; mark <= bed->rig->replays; mark++) {
        TRY(graph ? bed->backend->graph_launch(bed->stream, graph, error)
                  : enqueue_calls(session, kernel, error));
        TRY(bed->rig->mark(bed->stream, mark, error));
    }
    return bed->backend->stream_wait(bed->stream, error);
}

static int compare_times(const void *left, const void *right) {
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

dcd_code bench_time(bench *session, bench_kernel kernel, double *us, dcd_error *error) {
    const testbed *bed = &session->bed;
    backend_graph *graph = NULL;
    dcd_code code = bed->rig->captures ? capture_calls(session, kernel, &graph, error) : DCD_OK;
    if (code == DCD_OK) code = replay(session, kernel, graph, error);
    if (code != DCD_OK) bed->backend->stream_wait(bed->stream, NULL);
    if (graph) bed->backend->graph_destroy(graph);
    TRY(code);

    double times[RIG_MAX_REPLAYS];
    const int replays = bed->rig->replays;
    for (int i = 0; i < replays; i++) TRY(bed->rig->interval(i, &times[i], error));
    qsort(times, replays, sizeof times[0], compare_times);
    *us = times[replays / 2] / call_count(session);
    return DCD_OK;
}

static dcd_code launch_plain(bench *session, int set, dcd_error *error) {
    return session->bed.rig->move(session->bed.stream, session->plain_kernel,
                                  workload_traffic(&session->work, set), error);
}

dcd_code bench_floor(bench *session, double *floor_us, double *target_us, dcd_error *error) {
    double best = INFINITY;
    for (int i = 0; i < session->bed.rig->plain_kernels; i++) {
        double us = 0;
        session->plain_kernel = i;
        TRY(bench_time(session, launch_plain, &us, error));
        best = fmin(best, us);
    }
    best = fmax(best, session->work.flops / FLOPS_A_MICROSECOND);
    const target *goal = &session->work.row->target;
    *floor_us = best;
    *target_us = goal->factor * best + goal->us;
    return DCD_OK;
}
