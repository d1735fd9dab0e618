/* What handlers work with: the daemon's parts, and what they keep for each client. */
#ifndef DECODED_DAEMON_HANDLERS_SERVICES_H
#define DECODED_DAEMON_HANDLERS_SERVICES_H

#include "daemon/memory/name_change.h"
#include "daemon/model/models.h"
#include "daemon/session/clients.h"

/* Results that wait for a client's `receive`, or a `receive` that waits for results; news.c. */
typedef struct inbox {
    struct held_sequence *news, *unconfirmed;
    exchange *waiting;
    uint64_t receipt; /* of the last reply; 0 if this engine has made none */
    client *due;      /* its own, while it is in the mailroom */
    struct inbox *prev, *next;
} inbox;

typedef struct mailroom {
    inbox *due; /* those that have both */
} mailroom;

/* A request's `services`. The engine owns the parts. */
typedef struct services {
    const config *settings;
    const backend *api;
    const device_info *device;
    journal *journal;
    scheduler *scheduler;
    device_stats *device_stats;
    heap *heap;
    name_table *names;
    client_table *clients;
    model_table *models;
    mailroom *mailroom;
} services;

enum { MAX_DEPOSITS = 16 };

/* A descriptor that waits for its `import`. */
typedef struct deposit {
    uint64_t ticket; /* 0 if there is none */
    slab_mapping memory;
} deposit;

/* A client's `holdings`. They begin as zeros, and holdings_release lets go of them. */
typedef struct holdings {
    uint64_t started_calls; /* call_requests.c */

    struct prepared *steps; /* steps.c */
    uint64_t prepared_calls;

    struct bell *bells; /* bells.c */
    uint64_t bell_count;

    name_list staged_names; /* publish_requests.c */

    deposit deposits[MAX_DEPOSITS]; /* descriptor_requests.c */
    uint64_t deposits_made;

    struct held_sequence *sequences; /* sequences.c */
    inbox inbox;
} holdings;

/* `unsupported` over TCP. */
static inline dcd_code request_must_be_local(const request *r, const char *what, dcd_error *error) {
    if (r->client->who.local && exchange_peer(r->exchange).local) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "%s are for local clients, and this one is on TCP", what);
}

#endif
