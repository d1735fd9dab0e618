/* The results of a client's sequences, as they arrive. The library has no thread for this: of those
 * that wait, one at a time reads the daemon's replies, for all of them. */
#ifndef DECODED_CLIENT_RECEIVER_H
#define DECODED_CLIENT_RECEIVER_H

#include "client/lib/request.h"

#include <decoded/models.h>
#include <uthash.h>

struct dcd_sequence {
    /* For the thread that uses it. */
    dcd_client *client;
    uint64_t id;
    int32_t vocabulary, context;
    int32_t *tokens;
    size_t length;
    size_t unscored; /* tokens of the prompt that dcd_next has yet to give */
    bool running;    /* the daemon may be at work on its turn */
    bool generating; /* dcd_next has more to give */

    /* Under the receiver's lock. */
    uint64_t turn, opened_in;
    int64_t position; /* of the next result */
    dcd_token *queue;
    size_t taken, queued, queue_room;
    float *logits; /* where the next rows go, while the caller waits for them */
    size_t rows_missing;
    dcd_error failure;
    bool has_news, known;
    struct dcd_sequence *prev, *next;
    UT_hash_handle hh;
};

void receiver_start(dcd_client *client);
/* Gives up the request in flight, which holds a reference to the client. */
void receiver_stop(dcd_client *client);

/* Once the daemon has it. */
void receiver_add(dcd_sequence *s);
void receiver_remove(dcd_sequence *s);
/* Drops what is left of the last turn, and numbers the next, whose results start at `position`. */
uint64_t receiver_begin_turn(dcd_sequence *s, int64_t position, float *logits, size_t rows);

dcd_code receiver_next(dcd_sequence *s, int timeout_ms, dcd_token *token, dcd_error *error);
/* Afterwards nothing writes them, whatever the result. */
dcd_code receiver_await_logits(dcd_sequence *s, dcd_error *error);

#endif
