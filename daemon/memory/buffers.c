#include "daemon/memory/buffers.h"

#include "daemon/memory/slabs.h"
#include "daemon/session/clients.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_BUFFER_BYTES (UINT64_C(1) << 56)

static dcd_code buffer_create(slab *s, uint64_t id, uint64_t offset, uint64_t size,
                              buffer **created, dcd_error *error) {
    buffer *b = calloc(1, sizeof *b);
    if (!b) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a buffer's record");
    *b = (buffer){.id = id, .slab = s, .offset = offset, .size = size, .pins = 1};
    s->buffers++;
    HASH_ADD(hh, s->engine->buffers, id, sizeof b->id, b);
    *created = b;
    return DCD_OK;
}

static void release_if_unused(buffer *b) {
    if (b->owner || b->names || b->pins) return;
    slab *s = b->slab;
    engine *e = s->engine;
    if (b->recorded) journal_send(&e->journal, FRAME_DELETE, b->id);
    if (b->sealed) e->published_bytes -= b->size;
    if (s->pool != POOL_IMPORT && !s->has_readers) extents_give_back(&s->space, b->offset, b->size);
    HASH_DEL(e->buffers, b);
    free(b);
    if (--s->buffers == 0)
        slab_release(s);
    else
        slab_prefer(s);
}

static dcd_code check_count(const client *c, dcd_error *error) {
    const uint64_t most = c->engine->settings.max_buffers;
    if (c->buffer_count < most || client_is_loader(c)) return DCD_OK;
    return fail(error, DCD_LIMIT, "the client has %" PRIu64 " buffers, which is --max-buffers",
                most);
}

static dcd_code finish_reserving(slab *s, uint64_t offset, uint64_t size, buffer **reserved,
                                 dcd_error *error) {
    const dcd_code code =
        buffer_create(s, journal_new_id(&s->engine->journal), offset, size, reserved, error);
    if (code != DCD_OK && s->buffers == 0) slab_release(s);
    return code;
}

dcd_code buffer_reserve(client *c, pool from, uint64_t size, buffer **reserved, dcd_error *error) {
    TRY(check_count(c, error));
    if (size > MAX_BUFFER_BYTES)
        return fail(error, DCD_LIMIT, "%" PRIu64 " bytes are more than --max-memory", size);
    slab *s;
    uint64_t offset;
    TRY(slab_find_room(c, from, size, &s, &offset, error));
    TRY(finish_reserving(s, offset, size, reserved, error));
    (*reserved)->dirty = offset < s->zero_from;
    if (offset + size > s->zero_from) s->zero_from = offset + size;
    return DCD_OK;
}

dcd_code buffer_reserve_import(client *c, const uint8_t *ipc_handle, const slab_mapping *descriptor,
                               uint64_t offset, uint64_t size, buffer **reserved,
                               dcd_error *error) {
    slab *s;
    TRY(slab_for_import(c, ipc_handle, descriptor, &s, error));
    TRY(finish_reserving(s, offset, size, reserved, error));
    const dcd_code code = check_count(c, error);
    if (code != DCD_OK) buffer_unpin(*reserved);
    return code;
}

static dcd_code fit_import(buffer *b, dcd_error *error) {
    const uint64_t whole = b->slab->mapping.size;
    if (b->offset > whole || b->size > whole - b->offset)
        return fail(error, DCD_BAD_ARGUMENT,
                    "offset %" PRIu64 " and size %" PRIu64
                    " overrun the imported allocation of %" PRIu64 " bytes",
                    b->offset, b->size, whole);
    if (b->size == 0) b->size = whole - b->offset;
    return DCD_OK;
}

dcd_code buffer_realize(buffer *b, const buffer *source, dcd_error *error) {
    slab *s = b->slab;
    if (!s->mapped) TRY(slab_map(s, error));
    if (s->pool == POOL_IMPORT) return fit_import(b, error);
    if (source || b->dirty)
        TRY(fill_and_wait(s->engine->api, buffer_address(b), source ? buffer_address(source) : NULL,
                          b->size, error));
    b->dirty = false;
    return DCD_OK;
}

static void record_buffer(buffer *b) {
    wire_writer record;
    record_begin(&record, "buffer");
    wire_put_uint(&record, "slab", b->slab->id);
    wire_put_uint(&record, "offset", b->offset);
    wire_put_uint(&record, "size", b->size);
    if (b->owner) wire_put_uint(&record, "owner", b->owner->id);
    if (b->sealed) wire_put_uint(&record, "publisher", b->publisher);
    journal_put(&b->slab->engine->journal, b->id, &record, -1, -1);
    b->recorded = true;
}

static void set_owner(buffer *b, client *owner) {
    b->owner = owner;
    if (!owner) return;
    DL_APPEND(owner->buffers, b);
    owner->buffer_count++;
}

void buffer_commit(buffer *b, client *owner) {
    slab_record(b->slab);
    set_owner(b, owner);
    record_buffer(b);
}

dcd_code buffer_find(engine *e, const client *c, uint64_t handle, buffer **found,
                     dcd_error *error) {
    HASH_FIND(hh, e->buffers, &handle, sizeof handle, *found);
    if (*found && (!c || (*found)->owner == c || (*found)->names > 0)) return DCD_OK;
    return fail(error, DCD_BAD_HANDLE, "this client has no buffer %" PRIu64, handle);
}

dcd_code buffer_check_range(const buffer *b, uint64_t offset, uint64_t size, dcd_error *error) {
    if (offset <= b->size && size <= b->size - offset) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "%" PRIu64 " bytes at offset %" PRIu64 " overrun buffer %" PRIu64 " of %" PRIu64
                " bytes",
                size, offset, b->id, b->size);
}

static void set_sealed(buffer *b, uid_t publisher) {
    b->sealed = true;
    b->publisher = publisher;
    b->slab->engine->published_bytes += b->size;
}

void buffer_seal(buffer *b, uid_t publisher) {
    if (b->sealed) return;
    set_sealed(b, publisher);
    slab_record(b->slab);
    record_buffer(b);
}

void buffer_disown(buffer *b) {
    DL_DELETE(b->owner->buffers, b);
    b->owner->buffer_count--;
    const bool closing = b->owner->closing; /* then its record is gone, which says as much */
    b->owner = NULL;
    if ((b->names || b->pins) && !closing) record_buffer(b);
    release_if_unused(b);
}

void buffer_unpin(buffer *b) {
    b->pins--;
    release_if_unused(b);
}

void buffer_unname(buffer *b) {
    b->names--;
    release_if_unused(b);
}

dcd_code pins_add(pin_list *pins, buffer *b, dcd_error *error) {
    if (pins->count == pins->room) {
        const size_t room = pins->room ? 2 * pins->room : OP_MAX_TENSORS;
        buffer **grown = reallocarray(pins->buffers, room, sizeof(buffer *));
        if (!grown) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a request");
        pins->buffers = grown;
        pins->room = room;
    }
    pins->buffers[pins->count++] = b;
    b->pins++;
    return DCD_OK;
}

dcd_code pins_adopt(pin_list *pins, buffer *reserved, dcd_error *error) {
    const dcd_code code = pins_add(pins, reserved, error);
    buffer_unpin(reserved);
    return code;
}

void pins_release(pin_list *pins) {
    for (size_t i = 0; i < pins->count; i++) buffer_unpin(pins->buffers[i]);
    free(pins->buffers);
    *pins = (pin_list){0};
}

void buffers_disown_all(client *c) {
    buffer *b, *next;
    DL_FOREACH_SAFE (c->buffers, b, next) buffer_disown(b);
}

dcd_code buffer_restore(engine *e, uint64_t id, const wire_value *record, dcd_error *error) {
    uint64_t slab_id = 0, offset = 0, size = 0, owner = 0, publisher = UINT64_MAX;
    TRY(wire_get_uint(record, "slab", WIRE_REQUIRED, &slab_id, error));
    TRY(wire_get_uint(record, "offset", WIRE_REQUIRED, &offset, error));
    TRY(wire_get_uint(record, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_uint(record, "owner", WIRE_OPTIONAL, &owner, error));
    TRY(wire_get_uint(record, "publisher", WIRE_OPTIONAL, &publisher, error));
    slab *s = slab_with_id(e, slab_id);
    if (!s || offset + size > s->mapping.size)
        return fail(error, DCD_BAD_HANDLE, "its memory is gone");
    if (s->pool != POOL_IMPORT && !extents_take_at(&s->space, offset, size))
        return fail(error, DCD_IO, "it overlaps another buffer");
    buffer *b;
    TRY(buffer_create(s, id, offset, size, &b, error));
    b->recorded = true;
    set_owner(b, client_with_id(e, owner));
    if (publisher != UINT64_MAX) set_sealed(b, (uid_t)publisher);
    return DCD_OK;
}

void buffers_end_restore(engine *e) {
    buffer *b, *next;
    HASH_ITER (hh, e->buffers, b, next) buffer_unpin(b);
    slabs_end_restore(e);
}
