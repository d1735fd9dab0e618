/* What a client's caller has not been told yet. All of it is under the client's lock.
 *
 * An engine's crash can leave a request half run. From then until the caller has collected that
 * failure, the client is *torn*: its work names that request in `since`, and the daemon does not
 * run it. Work that is submitted afterwards is the caller's repair, and runs. */
#ifndef DECODED_CLIENT_FAILURES_H
#define DECODED_CLIENT_FAILURES_H

#include <decoded/types.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct failure {
    uint64_t seq; /* 0 if there is none */
    dcd_error error;
} failure;

typedef struct failures {
    _Atomic uint64_t torn_at; /* 0 unless torn; doorbells look without the lock */
    uint64_t told_before;     /* the first request that was submitted after the last repair began */
    failure dropped;          /* the gravest of the requests that were freed unread */
} failures;

/* Keeps the graver: an unknown outcome before any other failure, and else the earlier. */
void failure_keep(failure *kept, uint64_t seq, const dcd_error *error);

/* A reply has come. Says whether it tears the requests behind it. */
bool failures_note_reply(failures *f, uint64_t seq, dcd_code code);
/* The caller has been given that request's result. */
void failures_note_collected(failures *f, uint64_t seq, dcd_code code, uint64_t next_seq);

#endif
