/* Runs calls through libdecoded and a real daemon process. The arena is one buffer, of the kind
 * that the runner's name says, and a recorded job is a prepared step. */
#include "client/ctl/private_daemon.h"
#include "tests/conformance/gpu_memory.h"
#include "tests/conformance/trial.h"

#include <fcntl.h>
#include <math.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* An import starts this far into its allocation, as a tensor of PyTorch's does. */
enum { IMPORT_OFFSET = 4096 + 512, SIZE_UNIT = 16 << 20 };

enum { OWNED, MAPPED, HOST, IMPORTED, INLINE };

const runner_kind RUNNER_KINDS[] = {
    [OWNED] = {"owned", "the daemon's device memory, written and read by message"},
    [MAPPED] = {"mapped", "the daemon's device memory, mapped into this process"},
    [HOST] = {"host", "the daemon's pinned host memory, mapped into this process"},
    [IMPORTED] = {"imported", "this process's memory: a GPU allocation, or on the CPU a memfd"},
    [INLINE] = {"inline", "tensors travel in the messages, as many of a call's as fit"},
    {NULL, NULL},
};

typedef struct daemon_runner {
    runner base;
    int kind;
    private_daemon daemon;
    dcd_client *client;
    bool on_cpu, uses_gpu;
    dcd_buffer buffer;
    int64_t size;
    char *address;      /* of the buffer in this process; NULL if it has none */
    char *inline_image; /* where inline tensors are read from and written to */
    dcd_step step;
    op_call step_calls[MAX_JOB_CALLS];
    int step_count; /* 0: there is no step */
} daemon_runner;

static dcd_code drop_step(daemon_runner *r, dcd_error *error) {
    if (r->step_count == 0) return DCD_OK;
    r->step_count = 0;
    return dcd_release(r->client, r->step, error);
}

static dcd_code drop_buffer(daemon_runner *r, dcd_error *error) {
    const int64_t size = r->size;
    r->size = 0;
    TRY(drop_step(r, error));
    if (size == 0) return DCD_OK;
    TRY(dcd_free(r->client, r->buffer, error));
    if (r->kind != IMPORTED) return DCD_OK;
    if (r->uses_gpu) return gpu_memory_free(r->address - IMPORT_OFFSET, error);
    munmap(r->address - IMPORT_OFFSET, (size_t)(IMPORT_OFFSET + size));
    return DCD_OK;
}

static dcd_code import_memfd(daemon_runner *r, size_t size, dcd_error *error) {
    const size_t whole = size + SIZE_UNIT;
    const int fd = memfd_create("conformance", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (fd < 0) return fail_errno(error, "memfd");
    char *memory = MAP_FAILED;
    if (ftruncate(fd, (off_t)whole) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0)
        memory = mmap(NULL, IMPORT_OFFSET + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    const dcd_code code = memory == MAP_FAILED
                              ? fail_errno(error, "memfd")
                              : dcd_import_fd(r->client, DCD_DESCRIPTOR_MEMFD, fd, whole,
                                              IMPORT_OFFSET, size, &r->buffer, error);
    if (code == DCD_OK) r->address = memory + IMPORT_OFFSET;
    close(fd);
    return code;
}

static dcd_code new_buffer(daemon_runner *r, size_t size, dcd_error *error) {
    dcd_client *client = r->client;
    if (r->kind == IMPORTED && r->on_cpu) return import_memfd(r, size, error);
    if (r->kind == IMPORTED) {
        TRY(gpu_memory_allocate(IMPORT_OFFSET + size, &r->address, error));
        r->address += IMPORT_OFFSET;
        return dcd_import_pointer(client, r->address, size, &r->buffer, error);
    }
    TRY(dcd_alloc(client, r->kind == HOST ? DCD_MEMORY_HOST : DCD_MEMORY_DEVICE, size, &r->buffer,
                  error));
    if (r->kind != MAPPED && r->kind != HOST) return DCD_OK;
    return dcd_map(client, r->buffer, (void **)&r->address, NULL, error);
}

static dcd_code make_room(daemon_runner *r, int64_t needed, dcd_error *error) {
    if (needed <= r->size) return DCD_OK;
    if (needed > SPARSE_SIZE && (r->kind == HOST || (r->on_cpu && r->kind != IMPORTED)))
        return fail(error, DCD_UNSUPPORTED, "this buffer would claim all of a sparse tensor");
    TRY(drop_buffer(r, error));
    TRY(new_buffer(r, (size_t)roundup(needed, SIZE_UNIT), error));
    r->size = roundup(needed, SIZE_UNIT);
    return DCD_OK;
}

static dcd_code move(const daemon_runner *r, span part, char *image, bool upload,
                     dcd_error *error) {
    char *here = image + part.offset;
    const size_t bytes = (size_t)part.bytes;
    if (!r->address && upload)
        return dcd_write(r->client, r->buffer, (uint64_t)part.offset, here, bytes, error);
    if (!r->address)
        return dcd_read(r->client, r->buffer, (uint64_t)part.offset, here, bytes, error);
    char *to = upload ? r->address + part.offset : here;
    const char *from = upload ? here : r->address + part.offset;
    if (r->uses_gpu) return gpu_memory_copy(to, from, bytes, error);
    memcpy(to, from, bytes);
    return DCD_OK;
}

static dcd_code transfer(const daemon_runner *r, const job *work, bool upload, dcd_error *error) {
    const arena *m = work->memory;
    for (const span *w = m->windows; w < m->windows + m->window_count; w++)
        TRY(move(r, *w, upload ? m->before : work->result, upload, error));
    return DCD_OK;
}

static op_tensor in_image(const job *work, int tensor, char *image) {
    op_tensor x = work->calls->tensors[tensor];
    x.data = image + ((char *)x.data - work->memory->before);
    return x;
}

/* A bit for each tensor that goes inline. A job of several calls shares tensors, so it has none. */
static uint32_t choose_inline(const daemon_runner *r, const job *work) {
    if (r->kind != INLINE || work->count > 1) return 0;
    int64_t room = dcd_info_number(r->client, "limits.inline_bytes");
    uint32_t chosen = 0;
    for (int i = OP_MAX_TENSORS - 1; i >= 0; i--) { /* outputs first */
        const op_tensor x = work->calls->tensors[i];
        const int64_t bytes =
            roundup(element_count(x) * (int64_t)dcd_dtype_size(x.layout.dtype), BLOCK_ALIGNMENT);
        if (!x.layout.dtype || bytes > room || dcd_layout_span(&x.layout) > SPARSE_SIZE) continue;
        room -= bytes;
        chosen |= 1U << i;
    }
    return chosen;
}

static dcd_call *translate(const daemon_runner *r, const job *work, const op_call *call,
                           uint32_t inlined) {
    const op_info *info = &op_table[call->op];
    dcd_call *made = dcd_call_new(info->name);
    for (int i = 0; i < info->tensor_count; i++) {
        const op_tensor *x = &call->tensors[i];
        if (!x->layout.dtype) continue;
        const uint64_t offset = (uint64_t)((char *)x->data - work->memory->before);
        if (inlined >> i & 1)
            dcd_set_inline(made, info->tensors[i].name, r->inline_image + offset, &x->layout);
        else
            dcd_set_tensor(made, info->tensors[i].name,
                           &(dcd_tensor){r->buffer, offset, x->layout});
    }
    for (int i = 0; i < info->option_count; i++) {
        const dcd_option_info *option = &info->options[i];
        const double value = call->options[i];
        if (isnan(value) || value == option->initial) continue;
        if (option->kind == DCD_OPTION_CHOICE)
            dcd_set_text(made, option->name, option->choices[(int)value]);
        else
            dcd_set_number(made, option->name, value);
    }
    return made;
}

static dcd_code run_request(const daemon_runner *r, dcd_call *const *calls, int count,
                            dcd_error *error) {
    if (count == 1) return dcd_execute(r->client, calls[0], error);
    dcd_request *request;
    TRY(dcd_submit(r->client, calls, (size_t)count, 0, &request, error));
    const dcd_code code = dcd_wait(request, DCD_FOREVER, error);
    dcd_request_free(request);
    return code;
}

static dcd_code run_step(daemon_runner *r, const job *work, dcd_call *const *calls,
                         dcd_error *error) {
    const size_t bytes = (size_t)work->count * sizeof *work->calls;
    if (r->step_count != work->count || memcmp(r->step_calls, work->calls, bytes) != 0) {
        TRY(drop_step(r, error));
        TRY(dcd_prepare(r->client, calls, (size_t)work->count, &r->step, error));
        memcpy(r->step_calls, work->calls, bytes);
        r->step_count = work->count;
    }
    return dcd_run(r->client, r->step, NULL, 0, error);
}

static dcd_code run(runner *self, const job *work, dcd_error *error) {
    daemon_runner *r = (daemon_runner *)self;
    if (work->race) return fail(error, DCD_UNSUPPORTED, "only the direct runners race indices");
    TRY(make_room(r, work->memory->size, error));
    TRY(transfer(r, work, true, error));
    const uint32_t inlined = choose_inline(r, work);
    if (inlined) arena_copy(work->memory, r->inline_image, work->memory->before);

    dcd_call *calls[MAX_JOB_CALLS] = {0};
    for (int i = 0; i < work->count; i++) calls[i] = translate(r, work, &work->calls[i], inlined);
    const dcd_code code = work->recorded && !inlined ? run_step(r, work, calls, error)
                                                     : run_request(r, calls, work->count, error);
    for (int i = 0; i < work->count; i++) dcd_call_free(calls[i]);
    if (code != DCD_OK && code != DCD_BAD_INDEX) return code;

    TRY(transfer(r, work, false, error));
    for (int i = 0; i < OP_MAX_TENSORS; i++)
        if (inlined >> i & 1 && op_table[work->calls->op].tensors[i].role != DCD_INPUT)
            copy_tensor(in_image(work, i, work->result), in_image(work, i, r->inline_image));
    return code;
}

/* A sanitizer's finding in the daemon shows in its exit status. */
static dcd_code close_runner(runner *self, dcd_error *error) {
    daemon_runner *r = (daemon_runner *)self;
    const dcd_code dropped = drop_buffer(r, error);
    dcd_close(r->client);
    return private_daemon_stop(&r->daemon) ? dropped
                                           : fail(error, DCD_IO, "the daemon did not exit cleanly");
}

static dcd_code connect_client(daemon_runner *r, dcd_error *error) {
    TRY(dcd_connect(r->daemon.url.text, NULL, &r->client, error));
    const char *serving = dcd_info_text(r->client, "backend");
    r->on_cpu = strcmp(serving, "cpu") == 0;
    r->uses_gpu = !r->on_cpu && (r->kind == MAPPED || r->kind == IMPORTED);
    return r->uses_gpu ? gpu_memory_open(serving, error) : DCD_OK;
}

dcd_code open_runner_of_kind(int kind, const char *backend_name, runner **opened,
                             dcd_error *error) {
    static daemon_runner r = {.base = {run, close_runner}};
    *opened = &r.base;
    r.kind = kind;
    r.inline_image = arena_new_image();
    dcd_code code =
        private_daemon_start(&r.daemon, (const char *[]){"--backend", backend_name, NULL}, error);
    if (code != DCD_OK) {
        /* An exit status does not tell a missing device from a fault, but the back end does. */
        const backend *probed;
        device_info device;
        TRY(backend_open(backend_name, 0, &probed, &device, error));
        return code;
    }
    code = connect_client(&r, error);
    if (code != DCD_OK) close_runner(&r.base, NULL);
    return code;
}
