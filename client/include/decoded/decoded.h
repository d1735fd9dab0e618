/* libdecoded: the client library of the decoded daemon. docs/c-api.md is the guide.
 *
 * A function that can fail returns a dcd_code and describes the failure in `error`, which may be
 * NULL. The library never prints, aborts or installs a signal handler. In the forked child of a
 * process that has connected, everything that needs the daemon answers DCD_FORKED.
 *
 * Any number of threads may share a client. A call, a request or a doorbell is for one thread at a
 * time. A client's requests run in the order they were submitted, each at most once, also across a
 * dropped connection or a restart of the daemon's engine. Work that an engine's crash cuts off
 * gives DCD_OUTCOME_UNKNOWN. Work behind it is not run and gives DCD_OUT_OF_ORDER, up to the first
 * that is submitted after the caller has been given one of those two codes.
 *
 * A function that takes a client blocks until the daemon answers, unless it says otherwise. After
 * DCD_TIMEOUT or DCD_DISCONNECTED the request may still run. The caller's memory is only ever read
 * or written while the caller is inside one of these functions. */
#ifndef DECODED_H
#define DECODED_H

#include <decoded/types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The library's version, as "MAJOR.MINOR.PATCH". */
const char *dcd_version(void);

/* A timeout that never ends. */
#define DCD_FOREVER (-1)

/* ---- Clients ---- */

typedef struct dcd_client dcd_client;

typedef enum dcd_priority { DCD_PRIORITY_NORMAL, DCD_PRIORITY_LOW, DCD_PRIORITY_HIGH } dcd_priority;

/* Start from DCD_OPTIONS(), as in `dcd_options options = DCD_OPTIONS(.name = "frontend");`.
 * Zero or NULL means the default. Later versions add fields at the end; `size` tells them apart. */
typedef struct dcd_options {
    size_t size;             /* sizeof(dcd_options) */
    const char *name;        /* in the daemon's stats; default: the program's name */
    const char *auth;        /* the contents of the daemon's token file, for TCP */
    const char *tls_ca_file; /* PEM certificates to trust; default: the system's */
    dcd_priority priority;
    int32_t timeout_ms;   /* of each blocking function; default 60 s */
    int32_t connect_ms;   /* to wait for a daemon to appear; default: only if one is restarting */
    int32_t reconnect_ms; /* how long a daemon may be away before DCD_DISCONNECTED; default 10 s */
} dcd_options;

#define DCD_OPTIONS(...)                                                                           \
    { .size = sizeof(dcd_options), __VA_ARGS__ }

/* `url` is ipc://PATH, tcp://HOST:PORT or tls+tcp://HOST:PORT. NULL tries $DECODED_URL, this user's
 * daemon and then the system's. `options` may be NULL. */
dcd_code dcd_connect(const char *url, const dcd_options *options, dcd_client **client,
                     dcd_error *error);
/* Frees everything of the client's, in the daemon and here, mappings included. No other thread may
 * be using it. Its requests and doorbells stop working, and must still be freed. NULL is fine. */
void dcd_close(dcd_client *client);
/* For a process that is about to exit, as with atexit: has the daemon free every client that is
 * still open, so that a remote one need not wait out its lease. It waits a second for each at most.
 * Mapped memory must not be used afterwards, and other threads' requests fail with DCD_EXPIRED. */
void dcd_leave(void);

/* What the daemon said of itself, by the field names of the protocol's `hello`: "backend",
 * "device.name", "epoch", "limits.inline_bytes" and so on. None of these blocks. Text lasts until
 * dcd_close. An unknown key gives NULL or -1. */
const char *dcd_info_text(dcd_client *client, const char *key);
int64_t dcd_info_number(dcd_client *client, const char *key);
/* "descriptors", "doorbells", "descriptor_imports" or "ipc_imports". */
int dcd_has_feature(dcd_client *client, const char *feature);

/* Waits until all the client's earlier requests have finished. If some failed and no dcd_wait has
 * said so, freed ones too, it gives one of those failures, once: DCD_OUTCOME_UNKNOWN if there is
 * one, and else the first. */
dcd_code dcd_sync(dcd_client *client, dcd_error *error);
/* Only waits, and leaves the failures to dcd_wait or a later dcd_sync. */
dcd_code dcd_drain(dcd_client *client, dcd_error *error);

/* ---- Buffers ---- */

/* Never 0 and never reused, so a stale one is DCD_BAD_HANDLE. */
typedef uint64_t dcd_buffer;

typedef enum dcd_memory {
    DCD_MEMORY_DEVICE,          /* on the GPU; a local client can map it */
    DCD_MEMORY_HOST,            /* pinned host memory, for a client with no GPU context */
    DCD_MEMORY_WEIGHTS,         /* on the GPU, never mapped: published without a copy */
    DCD_MEMORY_MAPPABLE_WEIGHTS /* the same, for DCD_PUBLISH_MAPPABLE */
} dcd_memory;

/* Zeroed, and aligned to 256 bytes. */
dcd_code dcd_alloc(dcd_client *client, dcd_memory memory, uint64_t size, dcd_buffer *buffer,
                   dcd_error *error);
/* Also ends the buffer's mapping. Work already submitted keeps the memory until it is done. */
dcd_code dcd_free(dcd_client *client, dcd_buffer buffer, dcd_error *error);

/* Any size, over any transport: a large transfer goes in pieces. */
dcd_code dcd_write(dcd_client *client, dcd_buffer buffer, uint64_t offset, const void *data,
                   size_t size, dcd_error *error);
dcd_code dcd_read(dcd_client *client, dcd_buffer buffer, uint64_t offset, void *data, size_t size,
                  dcd_error *error);

/* Puts bytes `at` to `at + size` of a write into `piece`. Any other result than DCD_OK ends the
 * write, which answers with it. `error` is never NULL. */
typedef dcd_code dcd_filler(void *context, uint64_t at, void *piece, size_t size, dcd_error *error);

/* A write of bytes that are read from a file or made on the way. `fill` is called in order, on this
 * thread, while earlier pieces travel; every piece but the last is a multiple of 4096 bytes. For a
 * local client it writes straight into the memory that the GPU copies from. Several threads that
 * write at once are faster than one. */
dcd_code dcd_write_with(dcd_client *client, dcd_buffer buffer, uint64_t offset, uint64_t size,
                        dcd_filler *fill, void *context, dcd_error *error);

enum { DCD_MAPPED_ON_DEVICE = 1, DCD_MAPPED_READ_ONLY = 2 };

/* Gives a local client the buffer's address, and in `flags` (may be NULL) what kind it is. Device
 * memory of a GPU daemon is a device pointer: mapping it loads the GPU's driver and needs a context
 * (the current one, or else the primary). All other memory is a host pointer. Mapping a buffer
 * again gives the same address. A forked child does not inherit mappings. */
dcd_code dcd_map(dcd_client *client, dcd_buffer buffer, void **address, unsigned *flags,
                 dcd_error *error);
/* Undoes one dcd_map. The caller's own GPU work on the memory must have finished. */
dcd_code dcd_unmap(dcd_client *client, dcd_buffer buffer, dcd_error *error);

/* Imports make a buffer of `size` bytes of the caller's own memory, which must stay allocated until
 * dcd_free has answered DCD_OK. */

/* Any address within an allocation of cudaMalloc's, such as a PyTorch tensor's. */
dcd_code dcd_import_pointer(dcd_client *client, const void *device_pointer, uint64_t size,
                            dcd_buffer *buffer, dcd_error *error);

enum { DCD_IPC_HANDLE_BYTES = 64 };

/* From `offset` within the allocation that the handle names. A `size` of 0 means to its end. */
dcd_code dcd_import_ipc(dcd_client *client, const void *ipc_handle, uint64_t offset, uint64_t size,
                        dcd_buffer *buffer, dcd_error *error);

typedef enum dcd_descriptor_kind {
    DCD_DESCRIPTOR_MEMFD, /* sealed with F_SEAL_SHRINK */
    DCD_DESCRIPTOR_DEVICE /* from cuMemExportToShareableHandle */
} dcd_descriptor_kind;

/* From `offset` within the `fd_size` bytes behind `fd`, which stays the caller's to close. A `size`
 * of 0 means to the end. */
dcd_code dcd_import_fd(dcd_client *client, dcd_descriptor_kind kind, int fd, uint64_t fd_size,
                       uint64_t offset, uint64_t size, dcd_buffer *buffer, dcd_error *error);

/* ---- Calls ---- */

/* A tensor in a buffer. `offset` counts bytes. */
typedef struct dcd_tensor {
    dcd_buffer buffer;
    uint64_t offset;
    dcd_layout layout;
} dcd_tensor;

/* An op with its tensors and options, by the names in docs/ops.md. It belongs to no client, and can
 * be run, changed and run again. Nothing here blocks.
 *
 * A call remembers the first mistake made in building it, and whatever runs it reports that, so the
 * setters' results need no checks. dcd_call_new gives NULL only for lack of memory, which counts as
 * such a mistake. */
typedef struct dcd_call dcd_call;

dcd_call *dcd_call_new(const char *op);
void dcd_call_free(dcd_call *call);
/* That first mistake, or DCD_OK. */
dcd_code dcd_call_error(const dcd_call *call, dcd_error *error);

/* A NULL `tensor` takes the argument out of the call again. */
dcd_code dcd_set_tensor(dcd_call *call, const char *argument, const dcd_tensor *tensor);
/* A published tensor or layer. */
dcd_code dcd_set_published(dcd_call *call, const char *argument, const char *name);
/* A small tensor in the caller's memory, with any strides, that travels with the request. An input
 * is read when the call is submitted. An output, or a tensor that the op updates, is written by the
 * wait that sees the call finish. */
dcd_code dcd_set_inline(dcd_call *call, const char *argument, const void *data,
                        const dcd_layout *layout);
/* A number, or 0 or 1 for a flag. */
dcd_code dcd_set_number(dcd_call *call, const char *option, double value);
/* A choice's name, or a number or flag as text. */
dcd_code dcd_set_text(dcd_call *call, const char *option, const char *text);

/* The dense layout that the output `argument` has for the call's inputs and options. It asks the
 * daemon only about published inputs; without any, `client` may be NULL. An extent that follows
 * an open one is open. */
dcd_code dcd_output_layout(dcd_client *client, const dcd_call *call, const char *argument,
                           dcd_layout *layout, dcd_error *error);

/* Runs the call and waits. After DCD_BAD_INDEX the outputs are written too. */
dcd_code dcd_execute(dcd_client *client, const dcd_call *call, dcd_error *error);

/* ---- Requests in flight ---- */

typedef struct dcd_request dcd_request;

/* Sends `count` calls as one request, to run in order; if one is refused, none runs. The calls may
 * be changed or freed at once. It blocks only while the client's queue is full, and answers
 * DCD_BUSY if that outlasts the client's timeout. Work that has not started `deadline_us` after it
 * arrived (0: no limit) fails with DCD_DEADLINE. */
dcd_code dcd_submit(dcd_client *client, dcd_call *const *calls, size_t count, uint32_t deadline_us,
                    dcd_request **request, dcd_error *error);
/* The request's result. After DCD_TIMEOUT (a timeout of 0 polls) or DCD_DISCONNECTED it can be
 * waited for again. */
dcd_code dcd_wait(dcd_request *request, int timeout_ms, dcd_error *error);
/* Every request must be freed. An unfinished one still runs, its inline outputs are dropped, and
 * dcd_sync gives its failure. */
void dcd_request_free(dcd_request *request);

typedef enum dcd_detail {
    DCD_QUEUE_NS,   /* from arrival to launch */
    DCD_GPU_NS,     /* from launch to completion */
    DCD_FAILED_CALL /* the position of the first call that failed */
} dcd_detail;

/* Of a request that dcd_wait saw finish; -1 where there is none. */
int64_t dcd_request_detail(const dcd_request *request, dcd_detail detail);

/* ---- Steps ---- */

/* A list of calls, checked once and launched as one graph. It keeps its buffers alive. */
typedef uint32_t dcd_step;

/* The calls may have no inline tensors, and may be freed at once. */
dcd_code dcd_prepare(dcd_client *client, dcd_call *const *calls, size_t count, dcd_step *step,
                     dcd_error *error);
dcd_code dcd_release(dcd_client *client, dcd_step step, dcd_error *error);

/* Bytes that travel with a run. Set exactly one of `write` and `read`. */
typedef struct dcd_transfer {
    dcd_buffer buffer;
    uint64_t offset;
    size_t size;
    const void *write; /* goes into the buffer before the step */
    void *read;        /* is filled from the buffer after the step */
} dcd_transfer;

/* The writes, the step and the reads, in one round trip. `transfers` may be NULL for none. */
dcd_code dcd_run(dcd_client *client, dcd_step step, const dcd_transfer *transfers, size_t count,
                 dcd_error *error);
/* The same in the manner of dcd_submit. */
dcd_code dcd_submit_run(dcd_client *client, dcd_step step, const dcd_transfer *transfers,
                        size_t count, uint32_t deadline_us, dcd_request **request,
                        dcd_error *error);

/* ---- Doorbells ---- */

/* A page shared with a local daemon, which runs one step at a time with no socket in between. Its
 * runs are not ordered with requests that are still in flight. */
typedef struct dcd_doorbell dcd_doorbell;

dcd_code dcd_doorbell_open(dcd_client *client, dcd_doorbell **doorbell, dcd_error *error);
/* Streams and graphs that use the doorbell must be done with it. NULL is fine. */
void dcd_doorbell_close(dcd_doorbell *doorbell);

/* Rings and waits. */
dcd_code dcd_doorbell_run(dcd_doorbell *doorbell, dcd_step step, dcd_error *error);
/* Never blocks. DCD_BUSY while the last run has not finished. */
dcd_code dcd_doorbell_ring(dcd_doorbell *doorbell, dcd_step step, uint32_t deadline_us,
                           dcd_error *error);
/* The result of the run that was rung. After DCD_TIMEOUT it can be waited for again. */
dcd_code dcd_doorbell_wait(dcd_doorbell *doorbell, int timeout_ms, dcd_error *error);
/* The times of the last run, or the call behind the last failure that was reported. */
int64_t dcd_doorbell_detail(const dcd_doorbell *doorbell, dcd_detail detail);

/* Puts "run this step" on the caller's GPU stream (a cudaStream_t or hipStream_t) and returns at
 * once. The step sees the stream's earlier work, and later work waits for the step. With CUDA, this
 * can be captured in a graph and replayed. Use one doorbell for each stream. If the daemon goes
 * away, the stream is released and dcd_doorbell_error says so. */
dcd_code dcd_doorbell_enqueue(dcd_doorbell *doorbell, dcd_step step, void *stream,
                              dcd_error *error);
/* The first failure of an enqueued step since this was last asked. Ask after synchronising the
 * stream. Never blocks. */
dcd_code dcd_doorbell_error(dcd_doorbell *doorbell, dcd_error *error);

/* ---- Open steps ----
 *
 * One step for every batch size. Give the calls' tensors open extents, as in DCD_LAYOUT(DCD_BF16,
 * DCD_TOKENS, 4096), in buffers that have room for the most. A run at n tokens is exactly that of a
 * step prepared with n there: it neither reads nor writes the rows past them. */

dcd_code dcd_prepare_open(dcd_client *client, dcd_call *const *calls, size_t count, dcd_sizes most,
                          dcd_step *step, dcd_error *error);

/* As the functions without `_at`. Each count that the step leaves open must be from 1 to its most,
 * and any other 0. The first run at new sizes compiles the step for them. */
dcd_code dcd_run_at(dcd_client *client, dcd_step step, dcd_sizes sizes,
                    const dcd_transfer *transfers, size_t count, dcd_error *error);
dcd_code dcd_submit_run_at(dcd_client *client, dcd_step step, dcd_sizes sizes,
                           const dcd_transfer *transfers, size_t count, uint32_t deadline_us,
                           dcd_request **request, dcd_error *error);
dcd_code dcd_doorbell_run_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                             dcd_error *error);
dcd_code dcd_doorbell_ring_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                              uint32_t deadline_us, dcd_error *error);
dcd_code dcd_doorbell_enqueue_at(dcd_doorbell *doorbell, dcd_step step, dcd_sizes sizes,
                                 void *stream, dcd_error *error);

/* ---- Published tensors ---- */

enum {
    DCD_PUBLISH_REPLACE = 1, /* take over names that exist */
    DCD_PUBLISH_MAPPABLE = 2 /* this user's processes may map them read-only */
};

/* Gives each tensor its name: all of them, or none. Published memory is sealed, outlives the client
 * and can be read by every client. The caller still frees its own buffers. */
dcd_code dcd_publish(dcd_client *client, const char *const *names, const dcd_tensor *tensors,
                     size_t count, unsigned flags, dcd_error *error);

/* A layer that could not be made, and why. A call or a lookup by its name, or by the name of a part
 * of it, answers DCD_UNSUPPORTED with the cause. It is listed, replaced and removed like any layer,
 * and a tensor may have the same name. */
typedef struct dcd_refusal {
    const char *name, *cause;
} dcd_refusal;

/* The same, with refused layers as a part of the one change. */
dcd_code dcd_publish_with_refusals(dcd_client *client, const char *const *names,
                                   const dcd_tensor *tensors, size_t count,
                                   const dcd_refusal *refusals, size_t refusal_count,
                                   unsigned flags, dcd_error *error);

/* A tensor. For a layer's name it answers DCD_NOT_FOUND, with the names of the layer's parts. */
dcd_code dcd_lookup(dcd_client *client, const char *name, dcd_tensor *tensor, dcd_error *error);
/* All of the tensors and layers, or none. A layer goes whole: by its name, or by all its parts. */
dcd_code dcd_remove(dcd_client *client, const char *const *names, size_t count, dcd_error *error);
/* The same for every name that starts with one of the prefixes, each of which must match. */
dcd_code dcd_remove_prefixes(dcd_client *client, const char *const *prefixes, size_t count,
                             dcd_error *error);

/* Later versions add fields at the end. */
typedef struct dcd_entry {
    const char *name;
    dcd_layout layout; /* dense, whatever the tensor's strides */
    uint64_t bytes;
    int64_t uid;         /* of the publisher; -1 for a remote one */
    const char *refusal; /* the cause, if it names a refused layer; with no tensor, u8 [0] */
} dcd_entry;

/* `entry` lasts until this returns. A nonzero result ends the listing. It may use the client. */
typedef int dcd_visitor(const dcd_entry *entry, void *context);

/* Visits the names that start with `prefix` (NULL: all), in order. */
dcd_code dcd_list(dcd_client *client, const char *prefix, dcd_visitor *visit, void *context,
                  dcd_error *error);

/* ---- The stats socket ---- */

/* These need no client. A NULL `stats_url` means $DECODED_STATS, or else the stats socket of the
 * daemon that dcd_connect finds by default. `options` may be NULL. */

/* One JSON object, to be given to dcd_stats_free. */
dcd_code dcd_stats(const char *stats_url, const dcd_options *options, char **json,
                   dcd_error *error);
void dcd_stats_free(char *json);
/* For the administrator: frees everything of the client that has this number in the stats. */
dcd_code dcd_evict(const char *stats_url, const dcd_options *options, uint64_t client_number,
                   dcd_error *error);
/* For the administrator: returns once the engine has agreed to drain and start anew. */
dcd_code dcd_restart(const char *stats_url, const dcd_options *options, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
