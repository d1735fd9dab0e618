/* The rest of a back end's table: slabs, scratch memory, copies, signals and graphs. */
#include "tests/conformance/trial.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { BYTES = 4096, PATIENCE_SECONDS = 20 };

typedef struct rig {
    trial *t;
    const backend *b;
    backend_stream *stream;
    slab_mapping device, host;
    char *sent, *received; /* BYTES of ordinary memory; `sent` is random and has no zero */
} rig;

static bool succeeds(const rig *r, dcd_code code, const char *what) {
    if (code != DCD_OK) r->t->error.code = code;
    return expect(r->t, code == DCD_OK, "%s: %s", what, r->t->error.message);
}

/* Calls a function of the table that ends with a dcd_error. Whether the case is still passing. */
#define DO(r, function, ...) succeeds(r, (r)->b->function(__VA_ARGS__, &(r)->t->error), #function)

static void expect_bytes(const rig *r, const char *address, const char *wanted, const char *what) {
    if (DO(r, copy, r->stream, r->received, address, BYTES) && DO(r, stream_wait, r->stream))
        expect(r->t, memcmp(r->received, wanted, BYTES) == 0, "%s holds other bytes", what);
}

static void copy_and_zero(rig *r) {
    char *last = r->device.device + r->device.size - BYTES;
    DO(r, copy, r->stream, r->device.device, r->sent, BYTES);
    DO(r, copy, r->stream, last, r->device.device, BYTES);
    expect_bytes(r, last, r->sent, "a copy within the device");
    DO(r, zero, r->stream, last + 3, 1001);
    memset(r->sent + 3, 0, 1001);
    expect_bytes(r, last, r->sent, "a partly zeroed range");
    DO(r, stream_health, r->stream);
}

static void host_slab(rig *r) {
    memcpy(r->host.host, r->sent, BYTES);
    expect_bytes(r, r->host.device, r->sent, "the slab's device address");
    expect(r->t,
           pread(r->host.fd, r->received, BYTES, 0) == BYTES &&
               memcmp(r->received, r->sent, BYTES) == 0,
           "the slab's descriptor holds other bytes");
    expect(r->t, ftruncate(r->host.fd, 0) != 0, "the slab can be shrunk");
    expect(r->t, fcntl(r->device.fd, F_GETFD) & fcntl(r->host.fd, F_GETFD) & FD_CLOEXEC,
           "a descriptor would survive exec");
}

/* The contents outlive the first mapping, as they must an engine. */
static void adopt(rig *r, memory_kind kind) {
    slab_mapping first;
    slab_mapping second;
    if (!DO(r, slab_create, kind, r->host.size, &first)) return;
    DO(r, copy, r->stream, first.device, r->sent, BYTES);
    DO(r, stream_wait, r->stream);
    const int fd = dup(first.fd);
    r->b->slab_destroy(&first);
    if (!DO(r, slab_adopt, kind, fd, r->host.size, &second)) return;
    expect_bytes(r, second.device, r->sent, "the adopted slab");
    r->b->slab_destroy(&second);
    expect(r->t, fcntl(fd, F_GETFD) < 0, "slab_destroy left the descriptor open");
}

static void adopt_device(rig *r) { adopt(r, MEMORY_DEVICE); }
static void adopt_host(rig *r) { adopt(r, MEMORY_HOST); }

static void expect_refusal(const rig *r, memory_kind kind, int fd, uint64_t size,
                           const char *what) {
    slab_mapping slab;
    const dcd_code code = r->b->slab_adopt(kind, fd, size, &slab, NULL);
    expect(r->t, code != DCD_OK && code != DCD_DEVICE_ERROR, "adopting %s gave %s", what,
           dcd_code_name(code));
    expect(r->t, close(fd) == 0, "refusing %s closed its descriptor", what);
}

static void adopt_refusals(rig *r) {
    for (memory_kind kind = MEMORY_DEVICE; kind <= MEMORY_HOST; kind++) {
        const slab_mapping *slab = kind == MEMORY_HOST ? &r->host : &r->device;
        const int unsealed = memfd_create("unsealed", MFD_CLOEXEC);
        expect(r->t, ftruncate(unsealed, (off_t)slab->size) == 0, "no memfd");
        expect_refusal(r, kind, unsealed, slab->size, "a memfd that can shrink");
        expect_refusal(r, kind, dup(slab->fd), 2 * slab->size, "a slab as twice its size");
    }
    copy_and_zero(r);
}

static void scratch(rig *r) {
    static const char zeros[BYTES];
    for (int round = 0; round < 3; round++) {
        void *memory = NULL;
        if (!DO(r, scratch_alloc, r->stream, BYTES, &memory)) return;
        expect(r->t, (uintptr_t)memory % 256 == 0, "scratch memory is not aligned to 256 bytes");
        expect_bytes(r, memory, zeros, "new scratch memory");
        DO(r, copy, r->stream, memory, r->sent, BYTES);
        r->b->scratch_free(r->stream, memory);
    }
}

/* Of every alignment and of lengths from 0, into the device and out again. */
static void copy_spans(rig *r) {
    char wanted[BYTES] = {0};
    copy_span in[MAX_COPY_SPANS];
    copy_span out[MAX_COPY_SPANS];
    char *back = r->host.device + BYTES / 2;
    memcpy(r->host.host, r->sent, BYTES / 2);
    memset(r->host.host + BYTES / 2, 0, BYTES / 2);
    DO(r, zero, r->stream, r->device.device, BYTES);
    for (size_t i = 0; i < MAX_COPY_SPANS; i++) {
        const size_t to = i * 128 + i % 5 * 4 + i % 2;
        in[i] = (copy_span){r->device.device + to, r->host.device + i * 16 + i / 8, i * 7};
        out[i] = (copy_span){back + to, r->device.device + to, i * 7};
        memcpy(wanted + to, r->sent + i * 16 + i / 8, i * 7);
    }
    DO(r, copy_spans, r->stream, in, MAX_COPY_SPANS);
    DO(r, copy_spans, r->stream, out, MAX_COPY_SPANS);
    expect_bytes(r, r->device.device, wanted, "the device");
    expect(r->t, memcmp(r->host.host + BYTES / 2, wanted, BYTES / 2) == 0,
           "the host holds other bytes");
}

/* The host reads the data as soon as it sees the flag, with no other wait. */
static void signal_after_copy(rig *r) {
    enum { DATA = BYTES / 2 };
    const _Atomic uint32_t *flag = memset(r->host.host + DATA, 0, sizeof *flag);
    DO(r, copy, r->stream, r->device.device, r->sent, BYTES);
    for (uint32_t round = 1; round <= 20; round++) {
        const copy_span span_out = {r->host.device, r->device.device + round, DATA};
        DO(r, copy_spans, r->stream, &span_out, 1);
        if (!DO(r, signal, r->stream, (uint32_t *)(r->host.device + DATA), round)) return;
        const time_t deadline = time(NULL) + PATIENCE_SECONDS;
        while (*flag != round && time(NULL) < deadline) sched_yield();
        expect(r->t, *flag == round, "the flag is %u, wanted %u", *flag, round);
        expect(r->t, memcmp(r->host.host, r->sent + round, DATA) == 0,
               "the flag came before the data");
    }
}

/* Allocates, copies and waits, all of which a capture forbids its own thread. */
static void *work_elsewhere(void *argument) {
    rig other = *(const rig *)argument;
    if (!DO(&other, stream_create, &other.stream)) return NULL;
    scratch(&other);
    other.b->stream_destroy(other.stream);
    return NULL;
}

static void graphs(rig *r) {
    backend_graph *graph = NULL;
    pthread_t thread;
    DO(r, copy, r->stream, r->device.device, r->sent, BYTES);
    DO(r, stream_wait, r->stream);
    memset(r->host.host, 0, BYTES);
    if (!DO(r, capture_begin, r->stream)) return;
    DO(r, copy, r->stream, r->device.device, r->host.device, BYTES);
    if (expect(r->t, pthread_create(&thread, NULL, work_elsewhere, r) == 0, "no thread"))
        pthread_join(thread, NULL);
    if (!succeeds(r, r->b->capture_end(r->stream, &graph, &r->t->error), "capture_end")) return;
    expect_bytes(r, r->device.device, r->sent, "memory that a capture only named");
    for (int round = 1; round <= 2; round++) {
        memset(r->host.host, round, BYTES);
        DO(r, graph_launch, r->stream, graph);
        expect_bytes(r, r->device.device, r->host.host, "a replayed copy's destination");
    }
    r->b->graph_destroy(graph);
}

static void with_rig(trial *t, void (*body)(rig *)) {
    rig r = {t, t->runner->backend};
    if (!r.b) {
        skip(t, "the back end is in another process");
        return;
    }
    const op_tensor sent = blank(t, DCD_U8, SHAPE(BYTES));
    ref_fill_bytes(&t->random, &sent, 1, 255);
    r.sent = sent.data;
    r.received = blank(t, DCD_U8, SHAPE(BYTES)).data;
    const uint64_t size = 2 * t->runner->device->slab_unit;
    if (DO(&r, stream_create, &r.stream) && DO(&r, slab_create, MEMORY_DEVICE, size, &r.device) &&
        DO(&r, slab_create, MEMORY_HOST, size, &r.host))
        body(&r);
    if (r.stream) r.b->stream_destroy(r.stream);
    if (r.device.size) r.b->slab_destroy(&r.device);
    if (r.host.size) r.b->slab_destroy(&r.host);
}

SUITE(backend) {
    static const struct {
        const char *name;
        void (*body)(rig *);
        case_size size; /* a sanitizer reports the driver's refusals as errors */
    } cases[] = {
        {"copy_and_zero", copy_and_zero},
        {"host_slab", host_slab},
        {"adopt_device_slab", adopt_device},
        {"adopt_host_slab", adopt_host},
        {"adopt_refusals", adopt_refusals, LARGE},
        {"scratch_is_zeroed", scratch},
        {"copy_spans", copy_spans},
        {"signal", signal_after_copy},
        {"graphs", graphs},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (begin(t, cases[i].size, "backend/%s", cases[i].name)) with_rig(t, cases[i].body);
}
