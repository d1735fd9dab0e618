/* The bytes pass through the pinned staging memory, or the client's own `via`. They are copied on
 * the client's lane, so they keep their place in order. */
#include "daemon/handlers/transfer_requests.h"

#include "daemon/handlers/resolve.h"
#include "daemon/handlers/steps.h"

#include <inttypes.h>
#include <stdlib.h>

typedef struct transfers {
    int writes, reads;
    bool is_run;
    copy_span spans[]; /* the writes, then the reads */
} transfers;

static void free_transfers(request *r) { free(r->state); }

/* The address of `size` bytes at the map's `buffer` and `offset`, which are pinned. */
static dcd_code locate_bytes(request *r, const wire_value *map, uint64_t size, bool is_write,
                             char **address, dcd_error *error) {
    uint64_t handle = 0, offset = 0;
    buffer *b;
    TRY(wire_get_uint(map, "buffer", WIRE_REQUIRED, &handle, error));
    TRY(wire_get_uint(map, "offset", WIRE_OPTIONAL, &offset, error));
    TRY(buffer_find(r->services->heap, &r->client->account, handle, &b, error));
    TRY(buffer_check_access(b, &r->client->account, offset, size, error));
    if (is_write && b->sealed)
        return fail(error, DCD_DENIED, "buffer %" PRIu64 " is published, and so cannot be written",
                    handle);
    *address = buffer_address(b) + offset;
    return pins_add(&r->pins, b, error);
}

/* Sets the span's side that is in the buffer. A write's `src` is its data in the message. */
static dcd_code read_span(request *r, const wire_value *map, bool is_write, copy_span *span,
                          dcd_error *error) {
    wire_bytes data = {"", 0};
    char *address;
    if (is_write) TRY(wire_get_bytes(map, "data", WIRE_REQUIRED, &data, error));
    span->bytes = data.size;
    if (!is_write) TRY(wire_get_uint(map, "size", WIRE_REQUIRED, &span->bytes, error));
    TRY(locate_bytes(r, map, span->bytes, is_write, &address, error));
    span->src = is_write ? data.data : address;
    span->dst = is_write ? address : NULL;
    return DCD_OK;
}

static dcd_code on_transfers_done(request *r, dcd_error *error) {
    const transfers *t = r->state;
    const dcd_code code = request_outcome(r, error);
    if (code != DCD_OK) blame_call(r->job.failed_call, &r->reply, error);
    if (code != DCD_OK && code != DCD_BAD_INDEX) return code;
    if (t->is_run) {
        request_put_times(r);
        wire_open_list(&r->reply, "data");
    }
    const staging_place room = staging_at(&r->room, 0);
    for (const copy_span *span = t->spans + t->writes; span < t->spans + t->writes + t->reads;
         span++)
        wire_put_bytes(&r->reply, t->is_run ? NULL : "data",
                       room.host + ((const char *)span->dst - room.pinned), span->bytes);
    if (t->is_run) wire_close(&r->reply);
    return code;
}

static dcd_code start_transfers(request *r, msgpack_object_array writes, msgpack_object_array reads,
                                bool is_run, dcd_error *error) {
    const uint32_t count = writes.size + reads.size;
    if (count > MAX_CALLS)
        return fail(error, DCD_LIMIT, "got %u writes and reads, and a run may have %d", count,
                    MAX_CALLS);
    transfers *t = r->state = malloc(sizeof *t + count * sizeof *t->spans);
    if (!t) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a request");
    r->free_state = free_transfers;
    t->writes = (int)writes.size;
    t->reads = (int)reads.size;
    t->is_run = is_run;

    uint64_t bytes = 0, padded = 0;
    for (uint32_t i = 0; i < count; i++) {
        const bool is_write = i < writes.size;
        const wire_value *map = is_write ? &writes.ptr[i] : &reads.ptr[i - writes.size];
        if (is_run)
            TRY(wire_only(map, is_write ? "buffer offset data" : "buffer offset size", error));
        TRY(read_span(r, map, is_write, &t->spans[i], error));
        bytes += t->spans[i].bytes;
        padded += round_up(t->spans[i].bytes, EXTENT_ALIGNMENT);
    }
    TRY(staging_take(&r->room, bytes, padded, error));

    uint64_t offset = 0;
    for (uint32_t i = 0; i < count; i++) {
        copy_span *span = &t->spans[i];
        const staging_place room = staging_at(&r->room, offset);
        if (i < writes.size) {
            memcpy(room.host, span->src, span->bytes);
            span->src = room.pinned;
        } else {
            span->dst = room.pinned;
        }
        offset += round_up(span->bytes, EXTENT_ALIGNMENT);
    }
    r->job.before = (copy_list){t->spans, t->writes};
    r->job.after = (copy_list){t->spans + t->writes, t->reads};
    request_submit(r, JOB_RUN, on_transfers_done);
    return DCD_OK;
}

static dcd_code start_via(request *r, bool is_write, dcd_error *error) {
    uint64_t size = 0, handle = 0, offset = 0;
    char *address;
    buffer *via;
    TRY(wire_only(r->fields, "type token seq since buffer offset size via via_offset", error));
    TRY(wire_get_uint(r->fields, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_uint(r->fields, "via", WIRE_REQUIRED, &handle, error));
    TRY(wire_get_uint(r->fields, "via_offset", WIRE_OPTIONAL, &offset, error));
    TRY(locate_bytes(r, r->fields, size, is_write, &address, error));
    TRY(buffer_find(r->services->heap, &r->client->account, handle, &via, error));
    if (via->slab->pool != POOL_TRANSFER || via == r->pins.buffers[0])
        return fail(error, DCD_BAD_ARGUMENT, "via: needs another buffer, of transfer memory");
    TRY(buffer_check_access(via, &r->client->account, offset, size, error));
    TRY(pins_add(&r->pins, via, error));

    copy_span *span = r->state = malloc(sizeof *span);
    if (!span) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a request");
    r->free_state = free_transfers;
    char *shared = buffer_address(via) + offset;
    *span = (copy_span){is_write ? address : shared, is_write ? shared : address, size};
    r->job.before = (copy_list){span, 1};
    request_submit(r, JOB_RUN, request_outcome);
    return DCD_OK;
}

dcd_code handle_write(request *r, dcd_error *error) {
    if (wire_find(r->fields, "via")) return start_via(r, true, error);
    TRY(wire_only(r->fields, "type token seq since buffer offset data", error));
    const msgpack_object_array self = {1, &r->message.root}, none = {0};
    return start_transfers(r, self, none, false, error);
}

dcd_code handle_read(request *r, dcd_error *error) {
    if (wire_find(r->fields, "via")) return start_via(r, false, error);
    TRY(wire_only(r->fields, "type token seq since buffer offset size", error));
    const msgpack_object_array self = {1, &r->message.root}, none = {0};
    return start_transfers(r, none, self, false, error);
}

dcd_code handle_run(request *r, dcd_error *error) {
    msgpack_object_array writes = {0}, reads = {0};
    TRY(request_run(r, error));
    TRY(request_read_deadline(r, error));
    TRY(wire_get_list(r->fields, "write", WIRE_OPTIONAL, &writes, error));
    TRY(wire_get_list(r->fields, "read", WIRE_OPTIONAL, &reads, error));
    return start_transfers(r, writes, reads, true, error);
}
