/* The CPU back end's table. A slab of either kind is a sealed memfd, and every copy is a task on a
 * stream, so the daemon meets the same lifetimes and the same asynchrony as on a GPU. */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/kernel.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/stream.h"
#include "kernels/memfd.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

static dcd_code cpu_open(int ordinal, device_info *device, dcd_error *error) {
    if (ordinal != 0)
        return fail(error, DCD_NO_DEVICE, "there is no device %d: the CPU is device 0", ordinal);
    const uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    const long cache = sysconf(_SC_LEVEL3_CACHE_SIZE);
    *device = (device_info){
        .name = "CPU",
        .processors = processor_count(),
        .memory_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * page,
        .cache_bytes = (uint64_t)MAX(cache, 0),
        .slab_unit = page,
        .device_slabs = true,
    };
    struct utsname system;
    if (uname(&system) == 0) snprintf(device->arch, sizeof device->arch, "%.31s", system.machine);
    return DCD_OK;
}

static dcd_code cpu_slab_adopt(memory_kind kind, int fd, uint64_t size, slab_mapping *slab,
                               dcd_error *error) {
    char *memory;
    TRY(sealed_memfd_map(fd, size, &memory, error));
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    *slab = (slab_mapping){.fd = fd, .kind = kind, .size = size, .device = memory, .host = memory};
    return DCD_OK;
}

static void cpu_slab_destroy(slab_mapping *slab) {
    munmap(slab->host, slab->size);
    close(slab->fd);
    *slab = (slab_mapping){.fd = -1};
}

static dcd_code cpu_slab_create(memory_kind kind, uint64_t size, slab_mapping *slab,
                                dcd_error *error) {
    int fd;
    TRY(check_host_room(size, error));
    TRY(sparse_memfd_create("decoded-slab", size, &fd, error));
    dcd_code code = cpu_slab_adopt(kind, fd, size, slab, error);
    if (code != DCD_OK) {
        close(fd);
        return code;
    }
    if (!populate_pages(slab->host, size)) code = memfd_reserve(fd, size, error);
    if (code != DCD_OK) cpu_slab_destroy(slab);
    return code;
}

static dcd_code cpu_ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base, uint64_t *size,
                             dcd_error *error) {
    (void)handle;
    *base = NULL;
    *size = 0;
    return fail(error, DCD_UNSUPPORTED,
                "the cpu back end has no IPC handles: import a memfd by its descriptor instead");
}

/* Nothing is ever open. */
static void cpu_ipc_close(char *base) { (void)base; }

/* A CPU that fails takes the process with it. */
static dcd_code cpu_stream_health(backend_stream *stream, dcd_error *error) {
    (void)stream;
    (void)error;
    return DCD_OK;
}

/* A span without a source writes zeros. */
static void run_span(const void *payload) {
    const copy_span *span = payload;
    if (span->src)
        memcpy(span->dst, span->src, span->bytes);
    else
        memset(span->dst, 0, span->bytes);
}

static dcd_code cpu_copy(backend_stream *stream, void *dst, const void *src, uint64_t bytes,
                         dcd_error *error) {
    const copy_span span = {dst, src, bytes};
    return bytes ? cpu_enqueue(stream, run_span, &span, sizeof span, error) : DCD_OK;
}

static dcd_code cpu_zero(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error) {
    return cpu_copy(stream, dst, NULL, bytes, error);
}

static dcd_code cpu_copy_spans(backend_stream *stream, const copy_span *spans, int count,
                               dcd_error *error) {
    if (count > MAX_COPY_SPANS)
        return fail(error, DCD_BAD_ARGUMENT, "%d spans are more than %d", count, MAX_COPY_SPANS);
    for (int i = 0; i < count; i++)
        TRY(cpu_copy(stream, spans[i].dst, spans[i].src, spans[i].bytes, error));
    return DCD_OK;
}

typedef struct flag_store {
    _Atomic uint32_t *flag;
    uint32_t value;
} flag_store;

static void run_signal(const void *payload) {
    const flag_store *store = payload;
    atomic_store_explicit(store->flag, store->value, memory_order_release);
}

static dcd_code cpu_signal(backend_stream *stream, uint32_t *flag, uint32_t value,
                           dcd_error *error) {
    const flag_store store = {(_Atomic uint32_t *)flag, value};
    return cpu_enqueue(stream, run_signal, &store, sizeof store, error);
}

static void run_stamp(const void *payload) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    **(uint64_t *const *)payload = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static dcd_code cpu_stamp(backend_stream *stream, uint64_t *time, dcd_error *error) {
    return cpu_enqueue(stream, run_stamp, (const void *)&time, sizeof time, error);
}

const backend cpu_backend = {
    .abi = BACKEND_ABI,
    .name = "cpu",
    .open = cpu_open,
    .slab_create = cpu_slab_create,
    .slab_adopt = cpu_slab_adopt,
    .slab_destroy = cpu_slab_destroy,
    .ipc_open = cpu_ipc_open,
    .ipc_close = cpu_ipc_close,
    .stream_create = cpu_stream_create,
    .stream_destroy = cpu_stream_destroy,
    .stream_wait = cpu_stream_wait,
    .stream_health = cpu_stream_health,
    .scratch_alloc = cpu_scratch_alloc,
    .scratch_free = cpu_scratch_free,
    .copy = cpu_copy,
    .copy_spans = cpu_copy_spans,
    .zero = cpu_zero,
    .zero_counters = cpu_zero,
    .signal = cpu_signal,
    .stamp = cpu_stamp,
    .capture_begin = cpu_capture_begin,
    .capture_end = cpu_capture_end,
    .graph_launch = cpu_graph_launch,
    .graph_destroy = cpu_graph_destroy,
    .kernels =
        {
#define OP(constant, name, family, help) [OP_##constant] = &cpu_op_##family,
#include "proto/ops/list.def"
#undef OP
        },
};
