#include "daemon/recovery/handover.h"

#include "daemon/session/requests.h"

#include <stdlib.h>

/* Of all clients together, so that a restart stays quick. Each client's last reply is extra. */
#define MOST_REPLY_BYTES (UINT64_C(256) << 20)

static void put_replies(const client *c, wire_writer *record) {
    const uint64_t share = MOST_REPLY_BYTES / HASH_COUNT(c->engine->clients);
    uint64_t bytes = 0;
    wire_open_list(record, "replies");
    for (uint64_t age = 1; age <= c->engine->settings.queue_depth && age < c->next_seq; age++) {
        const window_entry *entry = entry_of(c, c->next_seq - age);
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
static void put_arrivals(const client *c, wire_writer *record) {
    wire_open_list(record, "arrivals");
    for (uint64_t i = 0; i < c->engine->settings.queue_depth; i++) {
        const window_entry *entry = &c->window[i];
        if (entry->seq < c->next_seq || !entry->arrived_ns) continue;
        wire_open_map(record, NULL);
        wire_put_uint(record, "seq", entry->seq);
        wire_put_uint(record, "ns", entry->arrived_ns);
        wire_close(record);
    }
    wire_close(record);
}

void handover_put(const client *c, wire_writer *record) {
    wire_open_map(record, "handover");
    wire_put_uint(record, "drain_began_ns", c->engine->drain_began_ns);
    put_replies(c, record);
    put_arrivals(c, record);
    wire_close(record);
}

static void take_entry(client *c, const wire_value *map) {
    window_entry taken = {0};
    wire_bytes reply = {"", 0};
    wire_get_uint(map, "seq", WIRE_REQUIRED, &taken.seq, NULL);
    wire_get_uint(map, "ns", WIRE_OPTIONAL, &taken.arrived_ns, NULL);
    wire_get_bytes(map, "bytes", WIRE_OPTIONAL, &reply, NULL);
    window_entry *entry = entry_of(c, taken.seq);
    if (entry->seq) return; /* this engine's window is shorter */
    *entry = taken;
    entry->reply = reply.size ? malloc(reply.size) : NULL;
    if (!entry->reply) return;
    memcpy(entry->reply, reply.data, reply.size);
    entry->reply_size = reply.size;
    c->cached_bytes += reply.size;
}

static void take_entries(client *c, const wire_value *handover, const char *key) {
    msgpack_object_array entries = {0};
    wire_get_list(handover, key, WIRE_OPTIONAL, &entries, NULL);
    for (uint32_t i = 0; i < entries.size; i++) take_entry(c, &entries.ptr[i]);
}

bool handover_take(client *c, const wire_value *record) {
    const wire_value *handover = NULL;
    c->unheard_since_ns = c->engine->started_ns;
    wire_get_map(record, "handover", WIRE_OPTIONAL, &handover, NULL);
    if (!handover) return false;
    wire_get_uint(handover, "drain_began_ns", WIRE_OPTIONAL, &c->unheard_since_ns, NULL);
    take_entries(c, handover, "replies");
    take_entries(c, handover, "arrivals");
    return true;
}
