#include "daemon/session/handover.h"

#include <stdlib.h>

/* Of all clients together, so that a restart stays quick. Each client's last reply is extra. */
#define MOST_REPLY_BYTES (UINT64_C(256) << 20)

static void put_replies(const window *w, uint64_t windows, wire_writer *record) {
    const uint64_t share = windows ? MOST_REPLY_BYTES / windows : UINT64_MAX;
    uint64_t bytes = 0;
    wire_open_list(record, "replies");
    for (uint64_t age = 1; age <= w->depth && age < w->next_seq; age++) {
        const window_entry *entry = window_at(w, w->next_seq - age);
        if (!entry->reply) continue;
        if (bytes > 0 && bytes + entry->reply_size > share) break;
        bytes += entry->reply_size;
        wire_open_map(record, NULL);
        wire_put_uint(record, "seq", entry->seq);
        wire_put_bytes(record, "bytes", entry->reply, entry->reply_size);
        wire_close(record);
    }
    wire_close(record);
}

/* The monotonic clock is the same for both engines. */
static void put_arrivals(const window *w, wire_writer *record) {
    wire_open_list(record, "arrivals");
    for (uint64_t i = 0; i < w->depth; i++) {
        const window_entry *entry = &w->entries[i];
        if (entry->seq < w->next_seq || !entry->arrived_ns) continue;
        wire_open_map(record, NULL);
        wire_put_uint(record, "seq", entry->seq);
        wire_put_uint(record, "ns", entry->arrived_ns);
        wire_close(record);
    }
    wire_close(record);
}

void handover_put(const window *w, uint64_t windows, uint64_t drain_began_ns, wire_writer *record) {
    wire_open_map(record, "handover");
    wire_put_uint(record, "drain_began_ns", drain_began_ns);
    put_replies(w, windows, record);
    put_arrivals(w, record);
    wire_close(record);
}

static void take_entry(window *w, const wire_value *map) {
    window_entry taken = {0};
    wire_bytes reply = {"", 0};
    wire_get_uint(map, "seq", WIRE_REQUIRED, &taken.seq, NULL);
    wire_get_uint(map, "ns", WIRE_OPTIONAL, &taken.arrived_ns, NULL);
    wire_get_bytes(map, "bytes", WIRE_OPTIONAL, &reply, NULL);
    window_entry *entry = window_at(w, taken.seq);
    if (entry->seq) return; /* this engine's window is shorter */
    *entry = taken;
    entry->reply = reply.size ? malloc(reply.size) : NULL;
    if (!entry->reply) return;
    memcpy(entry->reply, reply.data, reply.size);
    entry->reply_size = reply.size;
    w->cached_bytes += reply.size;
}

static void take_entries(window *w, const wire_value *handover, const char *key) {
    msgpack_object_array entries = {0};
    wire_get_list(handover, key, WIRE_OPTIONAL, &entries, NULL);
    for (uint32_t i = 0; i < entries.size; i++) take_entry(w, &entries.ptr[i]);
}

bool handover_take(window *w, const wire_value *record, uint64_t *drain_began_ns) {
    const wire_value *handover = NULL;
    wire_get_map(record, "handover", WIRE_OPTIONAL, &handover, NULL);
    if (!handover) return false;
    wire_get_uint(handover, "drain_began_ns", WIRE_OPTIONAL, drain_began_ns, NULL);
    take_entries(w, handover, "replies");
    take_entries(w, handover, "arrivals");
    return true;
}
