/* A client's window: a place for each of its latest requests, by number modulo --queue-depth. A
 * place holds the request until it is answered, and then its reply, for a repeat to get. */
#ifndef DECODED_DAEMON_SESSION_WINDOW_H
#define DECODED_DAEMON_SESSION_WINDOW_H

#include "daemon/config.h"
#include "proto/wire/wire.h"

typedef struct window_entry {
    uint64_t seq;
    uint64_t arrived_ns;     /* its first copy, perhaps at the last engine */
    struct request *request; /* until it is answered */
    char *reply;             /* afterwards, while it is cached */
    size_t reply_size;
    bool skipped; /* it had not arrived when a gap was given up on */
} window_entry;

typedef struct window {
    window_entry *entries;
    uint64_t depth;
    uint64_t next_seq;   /* to start */
    uint64_t oldest_seq; /* unanswered */
    uint64_t cached_bytes, most_cached_bytes;
} window;

static inline uint64_t reply_cache_limit(const config *settings) {
    return 2 * settings->max_message;
}

/* False if memory ran out. */
bool window_open(window *w, const config *settings, uint64_t next_seq);
void window_close(window *w);

static inline window_entry *window_at(const window *w, uint64_t seq) {
    return &w->entries[seq % w->depth];
}
/* NULL unless that request has arrived and is unanswered. */
struct request *window_request(const window *w, uint64_t seq);
/* Makes the place that number's own. */
window_entry *window_claim(window *w, uint64_t seq);
/* Takes the bytes of `reply`, which is NULL if none could be made. */
void window_answered(window *w, uint64_t seq, wire_writer *reply);

#endif
