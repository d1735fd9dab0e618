#include "daemon/session/window.h"

#include <stdlib.h>

bool window_open(window *w, const config *settings, uint64_t next_seq) {
    *w = (window){.entries = calloc(settings->queue_depth, sizeof *w->entries),
                  .depth = settings->queue_depth,
                  .next_seq = next_seq,
                  .oldest_seq = next_seq,
                  .most_cached_bytes = reply_cache_limit(settings)};
    return w->entries != NULL;
}

static void uncache(window *w, window_entry *entry) {
    w->cached_bytes -= entry->reply_size;
    free(entry->reply);
    entry->reply = NULL;
    entry->reply_size = 0;
}

void window_close(window *w) {
    for (uint64_t i = 0; i < w->depth; i++) uncache(w, &w->entries[i]);
    free(w->entries);
}

struct request *window_request(const window *w, uint64_t seq) {
    const window_entry *entry = window_at(w, seq);
    return entry->seq == seq ? entry->request : NULL;
}

window_entry *window_claim(window *w, uint64_t seq) {
    window_entry *entry = window_at(w, seq);
    uncache(w, entry);
    if (entry->seq != seq) *entry = (window_entry){.seq = seq};
    return entry;
}

static void cache_reply(window *w, window_entry *entry, wire_writer *reply) {
    char *bytes = realloc(reply->buffer.data, reply->buffer.size);
    if (!bytes) return;
    entry->reply = bytes;
    entry->reply_size = reply->buffer.size;
    reply->buffer.data = NULL;
    w->cached_bytes += entry->reply_size;
    /* From the place of the next request on, the window holds the oldest replies first. */
    for (uint64_t i = 0; i < w->depth && w->cached_bytes > w->most_cached_bytes; i++)
        uncache(w, window_at(w, w->next_seq + i));
}

void window_answered(window *w, uint64_t seq, wire_writer *reply) {
    window_entry *entry = window_at(w, seq);
    if (reply) cache_reply(w, entry, reply);
    entry->request = NULL;
    while (w->oldest_seq < w->next_seq && !window_request(w, w->oldest_seq)) w->oldest_seq++;
}
