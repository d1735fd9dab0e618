/* Clients: who they are, and how they end.
 *
 * A client is named by its token, not by a connection. It ends with `bye`, with its process, with
 * its lease or by eviction, and then lingers as `closing` until nothing of its is in use. */
#ifndef DECODED_DAEMON_SESSION_CLIENTS_H
#define DECODED_DAEMON_SESSION_CLIENTS_H

#include "daemon/session/requests.h"

typedef struct client client;

/* A client's life, as told to those who keep things for it. */
typedef struct client_events {
    void *context;
    bool (*opened)(void *context, client *c);  /* false if memory ran out */
    void (*closing)(void *context, client *c); /* requests deferred by hand must finish soon */
    void (*emptied)(void *context, client *c); /* its lane is closed and no request is left */
    void (*gone)(void *context, client *c);    /* just before it is freed */
} client_events;

/* Set the first three fields, and call clients_open. */
typedef struct client_table {
    dispatcher *dispatcher;
    heap *heap;
    client_events events;

    transport *transport; /* once the sockets are open */
    client *by_id;        /* a uthash table; closing ones too */
    client **slots;       /* [max_clients] */
    progress_table progress;
    uint64_t opened_ns;
} client_table;

struct client {
    uint64_t id;
    client_table *table;
    uint8_t token[WIRE_TOKEN_BYTES];
    char name[WIRE_MAX_CLIENT_NAME + 1];
    int priority;
    peer who;
    int slot;

    nng_pipe pipe;       /* the last that it used; none yet if it was restored */
    uint64_t seen_ns;    /* when it last had a connection */
    int process_fd;      /* a pidfd, or -1 */
    uint64_t process_id; /* of its record, if the client itself has passed it */
    uv_poll_t process_watch;
    uint64_t unheard_since_ns; /* if it was restored: when its doorbells were last listened to */

    lane *lane;
    usage usage;
    request_queue queue;
    account account;
    struct holdings *holdings; /* what daemon/handlers keeps for it */

    bool handed_over; /* by an engine that drained, with its replies */
    bool closing, emptied;
    job close_job;
    exchange *farewell; /* its `bye`, answered last of all */
    UT_hash_handle hh;
};

extern const char *const priority_names[];

dcd_code clients_open(client_table *t, dcd_error *error);
void clients_destroy(client_table *t); /* once it is empty */

/* For the peer of that connection, with the `name` and `priority` of its hello. */
dcd_code client_create(client_table *t, nng_pipe pipe, const wire_value *hello, client **created,
                       dcd_error *error);
/* Takes a pidfd from a client whose process the daemon could not find. */
dcd_code client_adopt_process(client *c, int *fd, dcd_error *error);
/* The exchange has brought the client's token, so its connection is the client's. */
void client_heard(client *c, const exchange *x);
/* By the message's `token`. */
dcd_code client_identify(const client_table *t, const wire_value *message, client **found,
                         dcd_error *error);
/* NULL if there is none, or it is closing. */
client *client_with_id(const client_table *t, uint64_t id);
/* Its share of the device, by its priority. */
int client_weight(const client *c);
/* How long it may be without a connection. */
uint64_t client_lease_ms(const client *c);

/* Never frees the client before it returns. `reason` is logged unless it is NULL. */
void client_close(client *c, const char *reason);
/* Leases and gaps. */
void clients_tick(client_table *t, uint64_t now);

/* The last thing that an engine does for its successor. */
void clients_hand_over(const client_table *t, uint64_t drain_began_ns);
/* The client that a record's `client` field names; bad_handle if it is gone. */
dcd_code client_of_record(const client_table *t, const wire_value *record, client **found,
                          dcd_error *error);
record_reader client_restore, client_restore_process; /* of a client_table */
/* After the last record, also in a first engine. */
dcd_code clients_end_restore(client_table *t, dcd_error *error);
/* Once this engine has started. If it fails to, the next one needs them. */
void clients_forget_handovers(client_table *t);

#endif
