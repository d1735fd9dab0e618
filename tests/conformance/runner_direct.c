/* Runs calls on a back end in this process, with one plan and one workspace for each shape.
 *
 * It holds kernels to backend.h. A workspace starts with NaN past its zeroed bytes, which must be
 * zero again after each job. A recorded job has a program's constants, and any other none.
 * With CUDA, shared memory starts with NaN too. */
#include "kernels/program/program.h"
#include "tests/conformance/runner.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A job never has more shapes than the plans that are kept. */
enum { KEPT_PLANS = 2 * MAX_JOB_CALLS, SLAB_SLACK = 256 << 20, POISON_BYTES = 4 << 20 };

enum { DIRECT, ISOLATED };

const runner_kind RUNNER_KINDS[] = {
    [DIRECT] = {"direct", "all tensors and their guards in one slab"},
    [ISOLATED] = {"isolated", "an allocation for each tensor, for compute-sanitizer and ASan"},
    {NULL, NULL},
};

typedef struct kept_plan {
    op_id op;
    op_shape shape;
    op_plan plan;
    void *workspace;
} kept_plan;

typedef struct placed_block {
    span block;
    void *allocation;
    char *device;
} placed_block;

/* In host memory that kernels can use. */
typedef struct shared_page {
    uint64_t faults[MAX_JOB_CALLS];
    _Atomic int32_t raced[MAX_RACE_ENTRIES];
} shared_page;

typedef struct direct_runner {
    runner base;
    device_info device;
    backend_stream *stream;
    bool isolated;
    int (*poison_shared_memory)(void *stream); /* of poison_cuda.cu, or NULL */
    slab_mapping page, mirror;
    const index_race *_Atomic race; /* NULL stops the thread */
    placed_block placed[MAX_BLOCKS];
    int placed_count;
    kept_plan plans[KEPT_PLANS];
    int plan_count;
    op_call calls[MAX_JOB_CALLS]; /* of this job, with device addresses */
    op_checked checked[MAX_JOB_CALLS];
    backend_graph *graph;
    op_call graph_calls[MAX_JOB_CALLS];
    int graph_count;
} direct_runner;

static void drop_graph(direct_runner *r) {
    if (r->graph) r->base.backend->graph_destroy(r->graph);
    r->graph = NULL;
}

static void drop_plans(direct_runner *r) {
    drop_graph(r);
    while (r->plan_count > 0) {
        void *workspace = r->plans[--r->plan_count].workspace;
        if (workspace) r->base.backend->scratch_free(r->stream, workspace);
    }
}

static void drop_memory(direct_runner *r) {
    drop_graph(r);
    while (r->placed_count > 0)
        r->base.backend->scratch_free(r->stream, r->placed[--r->placed_count].allocation);
    if (r->mirror.size) r->base.backend->slab_destroy(&r->mirror);
    r->mirror.size = 0;
}

static dcd_code place_whole(direct_runner *r, const arena *memory, dcd_error *error) {
    const backend *b = r->base.backend;
    if (strcmp(b->name, "cpu") == 0) { /* its slabs would claim every page of a sparse tensor */
        if (!r->mirror.device) r->mirror.device = arena_new_image();
        return DCD_OK;
    }
    const uint64_t needed = (uint64_t)memory->size;
    if (needed <= r->mirror.size) return DCD_OK;
    drop_memory(r);
    const uint64_t size = roundup(needed + SLAB_SLACK, r->device.slab_unit);
    return b->slab_create(MEMORY_DEVICE, size, &r->mirror, error);
}

static dcd_code place_blocks(direct_runner *r, const arena *memory, dcd_error *error) {
    if (memory->size > SPARSE_SIZE)
        return fail(error, DCD_UNSUPPORTED, "isolated blocks would claim all of a sparse tensor");
    bool same = r->placed_count == memory->block_count;
    for (int i = 0; same && i < r->placed_count; i++)
        same = memcmp(&r->placed[i].block, &memory->blocks[i], sizeof(span)) == 0;
    if (same) return DCD_OK;
    drop_memory(r);
    for (; r->placed_count < memory->block_count; r->placed_count++) {
        placed_block *p = &r->placed[r->placed_count];
        p->block = memory->blocks[r->placed_count];
        const int64_t skew = p->block.offset % BLOCK_ALIGNMENT;
        TRY(r->base.backend->scratch_alloc(r->stream, (uint64_t)MAX(skew + p->block.bytes, 1),
                                           &p->allocation, error));
        p->device = (char *)p->allocation + skew;
    }
    return DCD_OK;
}

static char *device_address(const direct_runner *r, const arena *memory, int64_t offset) {
    if (!r->isolated) return r->mirror.device + offset;
    const placed_block *p = &r->placed[arena_block(memory, offset) - memory->blocks];
    return p->device + (offset - p->block.offset);
}

/* Uploads, or downloads into `result`. */
static dcd_code transfer(direct_runner *r, const arena *memory, char *result, dcd_error *error) {
    const span *spans = r->isolated ? memory->blocks : memory->windows;
    const int count = r->isolated ? memory->block_count : memory->window_count;
    if (result && r->isolated) arena_copy(memory, result, memory->before);
    for (const span *s = spans; s < spans + count; s++) {
        char *device = device_address(r, memory, s->offset);
        if (s->bytes == 0) continue;
        TRY(r->base.backend->copy(r->stream, result ? result + s->offset : device,
                                  result ? device : memory->before + s->offset, (uint64_t)s->bytes,
                                  error));
    }
    return DCD_OK;
}

static kept_plan *find_plan(direct_runner *r, const op_checked *call) {
    for (kept_plan *p = r->plans; p < r->plans + r->plan_count; p++)
        if (p->op == call->op &&
            memcmp((const char *)&p->shape, (const char *)&call->shape, sizeof p->shape) == 0)
            return p;
    return NULL;
}

static dcd_code add_workspace(direct_runner *r, kept_plan *p, dcd_error *error) {
    static char poison[POISON_BYTES];
    const backend *b = r->base.backend;
    const uint64_t zeroed = p->plan.zeroed_bytes, bytes = p->plan.workspace_bytes;
    if (zeroed > bytes || (zeroed < bytes && zeroed % 256 != 0))
        return fail(error, DCD_BAD_ARGUMENT, "the plan's zeroed_bytes break backend.h's rule");
    if (bytes == 0) return DCD_OK;
    if (!poison[0]) memset(poison, 0xff, sizeof poison);
    TRY(b->scratch_alloc(r->stream, bytes, &p->workspace, error));
    return b->copy(r->stream, (char *)p->workspace + zeroed, poison,
                   MIN(bytes - zeroed, sizeof poison), error);
}

static dcd_code check_zeros(direct_runner *r, const op_checked *call, dcd_error *error) {
    static char found[POISON_BYTES];
    const kept_plan *p = call->empty ? NULL : find_plan(r, call);
    const uint64_t bytes = p ? MIN(p->plan.zeroed_bytes, sizeof found) : 0;
    if (bytes == 0) return DCD_OK;
    TRY(r->base.backend->copy(r->stream, found, p->workspace, bytes, error));
    TRY(r->base.backend->stream_wait(r->stream, error));
    if (found[0] == 0 && memcmp(found, found + 1, bytes - 1) == 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s left its workspace's zeroed bytes dirty",
                op_table[call->op].name);
}

static dcd_code make_plan(direct_runner *r, const op_checked *call, dcd_error *error) {
    const backend *b = r->base.backend;
    kept_plan *p = &r->plans[r->plan_count];
    *p = (kept_plan){.op = call->op};
    memcpy(&p->shape, &call->shape, sizeof p->shape);
    TRY(b->kernels[call->op]->plan(&r->device, &call->shape, &p->plan, error));
    TRY(add_workspace(r, p, error));
    r->plan_count++;
    return DCD_OK;
}

static dcd_code prepare(direct_runner *r, const job *work, dcd_error *error) {
    if (r->plan_count + work->count > KEPT_PLANS) drop_plans(r);
    for (int i = 0; i < work->count; i++) {
        op_call *call = memcpy(&r->calls[i], &work->calls[i], sizeof *call);
        for (op_tensor *x = call->tensors; x < call->tensors + OP_MAX_TENSORS; x++)
            if (x->layout.dtype)
                x->data = device_address(r, work->memory, (char *)x->data - work->memory->before);
        if (work->race)
            call->tensors[work->race->tensor].data = r->page.device + offsetof(shared_page, raced);
        TRY(op_check(call, &r->checked[i], error));
        if (!r->checked[i].empty && !find_plan(r, &r->checked[i]))
            TRY(make_plan(r, &r->checked[i], error));
    }
    return DCD_OK;
}

static dcd_code find_constants(const direct_runner *r, int count, uint32_t *constants,
                               dcd_error *error) {
    program_call *calls = calloc((size_t)count + 1, sizeof *calls);
    if (!calls) return fail(error, DCD_OUT_OF_MEMORY, "no memory");
    for (int i = 0; i < count; i++) calls[i].call = r->calls[i];
    program *p;
    int failed_call;
    TRY(program_create(calls, count, (dcd_sizes){0}, &p, &failed_call, error));
    memcpy(constants, p->constants, (size_t)count * sizeof *constants);
    program_free(p);
    return DCD_OK;
}

static dcd_code launch(direct_runner *r, int count, bool recorded, dcd_error *error) {
    uint32_t constants[MAX_JOB_CALLS] = {0};
    if (recorded) TRY(find_constants(r, count, constants, error));
    for (int i = 0; i < count; i++) {
        const op_checked *call = &r->checked[i];
        if (call->empty) continue;
        const kept_plan *p = find_plan(r, call);
        const op_context context = {r->stream, p->workspace, (uint64_t *)r->page.device + i,
                                    constants[i]};
        TRY(r->base.backend->kernels[call->op]->launch(&p->plan, &call->args, &context, error));
    }
    return DCD_OK;
}

static dcd_code replay(direct_runner *r, int count, dcd_error *error) {
    const backend *b = r->base.backend;
    const size_t bytes = (size_t)count * sizeof *r->calls;
    if (!r->graph || r->graph_count != count || memcmp(r->graph_calls, r->calls, bytes) != 0) {
        drop_graph(r);
        TRY(b->capture_begin(r->stream, error));
        const dcd_code launched = launch(r, count, true, error);
        const dcd_code ended = b->capture_end(r->stream, &r->graph, launched ? NULL : error);
        if (launched != DCD_OK) drop_graph(r);
        TRY(launched);
        TRY(ended);
        memcpy(r->graph_calls, r->calls, bytes);
        r->graph_count = count;
    }
    return b->graph_launch(r->stream, r->graph, error);
}

static dcd_code enqueue(direct_runner *r, const job *work, dcd_error *error) {
    TRY((r->isolated ? place_blocks : place_whole)(r, work->memory, error));
    TRY(prepare(r, work, error));
    TRY(transfer(r, work->memory, NULL, error));
    if (r->poison_shared_memory && r->poison_shared_memory(r->stream) != 0)
        return fail(error, DCD_DEVICE_ERROR, "cannot poison the shared memory");
    TRY(work->recorded ? replay(r, work->count, error) : launch(r, work->count, false, error));
    return transfer(r, work->memory, work->result, error);
}

static void write_versions(direct_runner *r, const index_race *race) {
    shared_page *page = (shared_page *)r->page.host;
    for (int version = 0; version < RACE_VERSIONS; version++)
        for (int64_t i = 0; i < race->entries; i++) page->raced[i] = race->versions[version][i];
}

static void *keep_writing(void *argument) {
    direct_runner *r = argument;
    for (const index_race *race = r->race; race; race = r->race) write_versions(r, race);
    return NULL;
}

static dcd_code run(runner *self, const job *work, dcd_error *error) {
    direct_runner *r = (direct_runner *)self;
    uint64_t *faults = memset(r->page.host, 0, MAX_JOB_CALLS * sizeof *faults);
    pthread_t racer;
    const bool racing = work->race != NULL;
    r->race = work->race;
    if (racing && pthread_create(&racer, NULL, keep_writing, r) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "no thread");
    const dcd_code enqueued = enqueue(r, work, error);
    const dcd_code waited = self->backend->stream_wait(r->stream, error);
    r->race = NULL;
    if (racing) pthread_join(racer, NULL);
    TRY(waited);
    TRY(enqueued);
    for (int i = 0; i < work->count; i++) TRY(check_zeros(r, &r->checked[i], error));
    for (int i = 0; i < work->count; i++) TRY(op_fault_error(&r->checked[i], faults[i], error));
    return DCD_OK;
}

static dcd_code close_runner(runner *self, dcd_error *error) {
    direct_runner *r = (direct_runner *)self;
    drop_plans(r);
    drop_memory(r);
    const dcd_code code = self->backend->stream_wait(r->stream, error);
    self->backend->stream_destroy(r->stream);
    self->backend->slab_destroy(&r->page);
    return code;
}

/* A process opens one device, so there is one of these. */
static direct_runner the_runner = {.base = {run, close_runner, NULL, &the_runner.device}};

dcd_code open_runner_of_kind(int kind, const char *backend_name, runner **opened,
                             dcd_error *error) {
    direct_runner *r = &the_runner;
    *opened = &r->base;
    r->isolated = kind == ISOLATED;
    TRY(backend_open(backend_name, 0, &r->base.backend, &r->device, error));
    if (strcmp(r->base.backend->name, "cuda") == 0 && !r->isolated) {
        void *library = dlopen("libdecoded_poison_cuda.so", RTLD_NOW);
        if (library) *(void **)&r->poison_shared_memory = dlsym(library, "poison_shared_memory");
        if (!r->poison_shared_memory) return fail(error, DCD_IO, "%s", dlerror());
    }
    TRY(r->base.backend->stream_create(&r->stream, error));
    return r->base.backend->slab_create(
        MEMORY_HOST, roundup(sizeof(shared_page), r->device.slab_unit), &r->page, error);
}
