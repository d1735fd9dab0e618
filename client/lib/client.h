/* What the library's files share about a client. */
#ifndef DECODED_CLIENT_CLIENT_H
#define DECODED_CLIENT_CLIENT_H

#include "client/lib/failures.h"
#include "client/lib/json.h"
#include "client/lib/link.h"
#include "proto/wire/local.h"

#include <stdatomic.h>

typedef struct client_limits {
    uint64_t message_bytes, inline_bytes, queue_depth, queue_bytes, reply_cache_bytes;
} client_limits;

/* A request must fit both a message and the client's queue. */
static inline uint64_t largest_request(const client_limits *limits) {
    return limits->message_bytes < limits->queue_bytes ? limits->message_bytes
                                                       : limits->queue_bytes;
}

enum { TRANSFER_WINDOWS = 8 };

/* Memory that large transfers pass through, one at a time; transfers.c. It is made when first
 * needed, and goes with the client. */
typedef struct transfer_window {
    atomic_bool taken;
    uint64_t buffer;
    void *address;
} transfer_window;

/* What waits for the results of sequences; receiver.c. */
typedef struct receiver {
    _Atomic uint64_t last_id;
    pthread_mutex_t lock; /* of the rest. It is taken before the client's */
    pthread_cond_t changed;
    struct dcd_sequence *sequences; /* a uthash table, by id */
    struct dcd_sequence *news;      /* those that dcd_wait_sequences has yet to name */
    uint64_t requests;              /* made so far */
    bool reading;                   /* a thread is waiting for the reply, and owns the last two */
    dcd_request *request;
    uint64_t receipt;
} receiver;

struct dcd_client {
    /* Fixed once dcd_connect has returned. */
    url_text url;
    nng_socket socket;
    char *tls_ca_file;
    pthread_t redialer;
    bool has_redialer;
    nng_dialer dialer;     /* the redialer's */
    atomic_int timeout_ms; /* but for its bye */
    char token[WIRE_TOKEN_BYTES];
    size_t token_size;
    json_t *first_hello; /* owns the text that dcd_info_text hands out */

    dcd_client *prev, *next; /* among the process's open ones; connect.c */
    atomic_int references;   /* the caller's, and one for each request and doorbell that it holds */

    pthread_mutex_t lock; /* of this group, and of every request's state */
    pthread_cond_t room;  /* in the daemon's queue */
    pthread_cond_t connection_lost;
    bool closed;
    int connections, reconnect_ms;
    uint64_t give_up_at; /* while there is no connection */
    json_t *latest_hello;
    client_limits limits;
    uint64_t next_seq;
    uint64_t queued_bytes; /* of the unanswered requests */
    uint64_t reply_bytes;  /* expected, summed over every request so far */
    failures failures;
    dcd_request *unanswered, *spare, *all;
    dcd_request *greeting; /* the hello that follows each redial */

    pthread_mutex_t mapping_lock;
    struct mapped_buffer *mapped_buffers;
    struct mapped_slab *mapped_slabs;

    transfer_window windows[TRANSFER_WINDOWS];

    receiver receiver;

    pthread_mutex_t publishing; /* a publish in several messages must not meet another */
};

/* Refuses a NULL client and a forked process. */
dcd_code client_check(const dcd_client *client, dcd_error *error);
client_limits client_limits_now(dcd_client *client);
/* With the lock held. */
dcd_code client_note_hello(dcd_client *client, const wire_value *reply, dcd_error *error);

#endif
