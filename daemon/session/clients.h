/* Clients: who they are, what they hold, and how they end.
 *
 * A client is named by its token, not by a connection. It ends with `bye`, with its process, with
 * its lease or by eviction, and then lingers as `closing` until nothing of its is in use. */
#ifndef DECODED_DAEMON_SESSION_CLIENTS_H
#define DECODED_DAEMON_SESSION_CLIENTS_H

#include "daemon/engine.h"

enum { MAX_DEPOSITS = 16 };

/* A request's place in the window, by its number modulo the queue depth. */
typedef struct window_entry {
    uint64_t seq;
    uint64_t arrived_ns;     /* its first copy, perhaps at the last engine */
    struct request *request; /* until it is answered */
    char *reply;             /* afterwards, while it is cached */
    size_t reply_size;
    bool skipped; /* it had not arrived when a gap was given up on */
} window_entry;

/* A descriptor that waits for its `import`. */
typedef struct deposit {
    uint64_t ticket; /* 0 if there is none */
    slab_mapping memory;
} deposit;

struct client {
    uint64_t id;
    engine *engine;
    uint8_t token[WIRE_TOKEN_BYTES];
    char name[WIRE_MAX_CLIENT_NAME + 1];
    int priority;
    peer who;
    int slot;
    lane *lane;
    usage usage;
    int metrics_group;

    nng_pipe pipe;    /* the last that it used; none yet if it was restored */
    uint64_t seen_ns; /* when it last had a connection */
    int process_fd;   /* a pidfd, or -1 */
    uv_poll_t process_watch;
    uint64_t unheard_since_ns; /* if it was restored: when its doorbells were last listened to */

    window_entry *window;
    uint64_t next_seq;        /* to start */
    uint64_t oldest_seq;      /* unanswered */
    uint64_t waiting, active; /* requests before and after their start */
    uint64_t queued_bytes, cached_bytes, staged_bytes, started_calls;
    uint64_t gap_since_ns;
    bool at_barrier, pumping, waits_for_staging;
    struct request *freeing; /* answered once no slab of the client's is being released */

    struct slab *slabs[POOL_COUNT];
    struct buffer *buffers;
    struct prepared *steps;
    struct bell *bells;
    struct name *staged_names;
    deposit deposits[MAX_DEPOSITS];
    uint64_t deposits_made;
    uint64_t memory_bytes, buffer_count, import_count, bell_count, prepared_calls, slabs_releasing;

    bool closing, emptied;
    job close_job;
    exchange *farewell; /* its `bye`, answered last of all */
    UT_hash_handle hh;
    struct client *prev, *next; /* among those that wait for staging */
};

extern const char *const priority_names[];

static inline window_entry *entry_of(const client *c, uint64_t seq) {
    return &c->window[seq % c->engine->settings.queue_depth];
}

/* The loader of --load works for the daemon, so a client's limits on memory do not hold for it. */
static inline bool client_is_loader(const client *c) {
    return c->engine->loader && c->who.pid == c->engine->loader;
}

/* Makes or resumes a client, and writes the reply's fields. */
dcd_code client_hello(engine *e, const exchange *x, const wire_value *message, wire_writer *reply,
                      dcd_error *error);
/* By the message's `token`. */
dcd_code client_identify(engine *e, const wire_value *message, client **found, dcd_error *error);
/* NULL if there is none, or it is closing. */
client *client_with_id(engine *e, uint64_t id);

/* Never frees the client before it returns. `reason` is logged unless it is NULL. */
void client_close(client *c, const char *reason);
/* To be called when something that the client may be waiting for has ended. May free it. */
void client_settle(client *c);
/* Leases and gaps. */
void clients_tick(engine *e, uint64_t now);

/* The last thing that an engine does for its successor. */
void clients_hand_over(engine *e);
/* The client that a record's `client` field names; bad_handle if it is gone. */
dcd_code client_of_record(engine *e, const wire_value *record, client **found, dcd_error *error);
/* Takes `*process_fd` and leaves -1 there. */
dcd_code client_restore(engine *e, uint64_t id, const wire_value *record, int *process_fd,
                        dcd_error *error);

#endif
