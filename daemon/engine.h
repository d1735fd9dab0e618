/* The engine: the process that owns the device and serves the sockets.
 *
 * Everything here belongs to the loop thread, which never calls the driver: launches go to the
 * device thread as jobs, and memory is made and released on libuv's workers. */
#ifndef DECODED_DAEMON_ENGINE_H
#define DECODED_DAEMON_ENGINE_H

#include "daemon/device/scheduler.h"
#include "daemon/memory/extents.h"
#include "daemon/net/http.h"
#include "daemon/net/reaper_watch.h"
#include "daemon/net/transport.h"
#include "daemon/recovery/journal.h"
#include "kernels/nvidia_survey.h"

#include <utlist.h>

typedef struct client client;

/* The first four are the protocol's kinds of `memory`. The keeper's records hold these numbers. */
typedef enum pool {
    POOL_DEVICE,
    POOL_HOST,
    POOL_WEIGHTS,
    POOL_MAPPABLE_WEIGHTS,
    POOL_IMPORT,
    POOL_COUNT
} pool;

/* Where inline bytes wait: pinned memory, and its twin on the device at the same offsets. */
typedef struct staging {
    slab_mapping host, device;
    extents space;
    extents reserve; /* after `space`, for small requests alone */
    client *waiting; /* for room, oldest first */
} staging;

/* The program on disk, while it checks that it could take over; restart.c. */
typedef struct restart_check {
    pid_t pid; /* 0 if none runs */
    int log;
    uint64_t ends_ns;
    exchange *asker;
} restart_check;

typedef enum engine_phase { SERVING, DRAINING, CLOSING } engine_phase;

typedef struct engine {
    config settings;
    const backend *api;
    device_info device;
    mps_state mps;
    uv_loop_t loop;
    journal journal;
    scheduler *scheduler;
    transport *requests, *stats;
    struct descriptor_socket *descriptor_sockets;
    int descriptor_connections;
    http_server metrics;
    credentials credentials;
    restart_check check;
    pid_t loader; /* 0 unless a checkpoint of --load is being read */
    int max_fd;   /* descriptors from here on are kept for connections */

    client *clients; /* a uthash table by id; closing ones too */
    client **slots;  /* [max_clients] */
    struct buffer *buffers;
    struct name *names;
    struct slab *slabs;
    staging staging;

    uint64_t pool_bytes[POOL_COUNT];
    uint64_t published_bytes;
    uint64_t slabs_releasing;
    client *releaser; /* whose request is letting go of memory at this moment, if any */
    uint64_t active_requests;
    counter errors[CODE_COUNT]; /* replies and failed rings, by code */
    device_stats device_stats;

    engine_phase phase;
    bool ready, restarting, failed;
    uint64_t started_ns, hot_until_ns, drain_began_ns, quiet_since_ns, late_ticks;
    bool may_spin;
    reaper_watch reaper;
    uv_async_t jobs_done;
    uv_timer_t tick;
    uv_idle_t spin;
    uv_signal_t signals[4];
} engine;

/* Returns the engine's exit status. */
int engine_run(const config *settings, int keeper_link);

/* Finishes what has started, then exits: for a successor, or for good. */
void engine_drain(engine *e, bool restart);
/* Keeps the loop polling for a moment, since one request is usually followed by another. */
void engine_stay_awake(engine *e);

/* The fields that a hello and the stats share: the device, the epoch and the limits; stats.c. */
void engine_describe(const engine *e, wire_writer *reply);

/* Refuses a new descriptor that would leave too few for clients to connect and be told so. */
dcd_code engine_admit_fd(const engine *e, int fd, dcd_error *error);
bool is_administrator(uid_t uid);

static inline bool engine_on_cpu(const engine *e) { return strcmp(e->api->name, "cpu") == 0; }
static inline uint64_t engine_device_bytes(const engine *e) {
    return e->pool_bytes[POOL_DEVICE] + e->pool_bytes[POOL_WEIGHTS] +
           e->pool_bytes[POOL_MAPPABLE_WEIGHTS];
}
static inline uint64_t engine_crashes(const engine *e) {
    return e->journal.ledger->epoch - 1 - e->journal.ledger->drains;
}
/* "loading", "serving", "draining", or "stalled" while the device is late. */
const char *engine_state(const engine *e, uint64_t now);

/* ---- restore.c ---- */

typedef struct record_list {
    frame *frames;
    size_t count, room;
} record_list;

/* All are read before any is acted on, since the keeper does not listen while it sends. */
dcd_code engine_read_records(engine *e, record_list *records, dcd_error *error);
dcd_code engine_restore(engine *e, record_list *records, dcd_error *error);

#endif
