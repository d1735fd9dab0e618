#include "daemon/memory/buffers.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_BUFFER_BYTES (UINT64_C(1) << 56)

static bool is_counted(const buffer *b) { return b->slab->pool != POOL_TRANSFER; }

static dcd_code buffer_create(slab *s, uint64_t id, uint64_t offset, uint64_t size,
                              buffer **created, dcd_error *error) {
    buffer *b = calloc(1, sizeof *b);
    if (!b) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a buffer's record");
    *b = (buffer){.id = id, .slab = s, .offset = offset, .size = size, .pins = 1};
    s->buffers++;
    s->heap->buffer_count += is_counted(b);
    HASH_ADD(hh, s->heap->buffers, id, sizeof b->id, b);
    *created = b;
    return DCD_OK;
}

static void release_if_unused(buffer *b, account *releaser) {
    if (b->owner || b->published || b->pins) return;
    slab *s = b->slab;
    heap *h = s->heap;
    if (b->recorded) journal_delete_later(h->journal, b->id); /* it names no living owner */
    if (b->sealed) h->published_bytes -= b->size;
    if (!b->sealed && s->buffers > 1) slab_soil(s);
    if (s->pool != POOL_IMPORT && !s->has_readers) extents_give_back(&s->space, b->offset, b->size);
    h->buffer_count -= is_counted(b);
    HASH_DEL(h->buffers, b);
    free(b);
    if (--s->buffers == 0)
        slab_release(s, releaser);
    else
        slab_prefer(s);
}

static dcd_code check_count(const account *a, dcd_error *error) {
    const uint64_t most = a->heap->settings->max_buffers;
    if (a->buffer_count < most || a->unlimited) return DCD_OK;
    return fail(error, DCD_LIMIT, "the client has %" PRIu64 " buffers, which is --max-buffers",
                most);
}

static dcd_code finish_reserving(slab *s, uint64_t offset, uint64_t size, buffer **reserved,
                                 dcd_error *error) {
    const dcd_code code =
        buffer_create(s, journal_new_id(s->heap->journal), offset, size, reserved, error);
    if (code != DCD_OK && s->buffers == 0) slab_release(s, NULL);
    return code;
}

static dcd_code reserve(account *a, pool from, bool exposed, uint64_t size, buffer **reserved,
                        dcd_error *error) {
    if (from != POOL_TRANSFER) TRY(check_count(a, error));
    if (size > MAX_BUFFER_BYTES)
        return fail(error, DCD_LIMIT, "%" PRIu64 " bytes are more than --max-memory", size);
    slab *s;
    uint64_t offset;
    TRY(slab_find_room(a, from, exposed, size, &s, &offset, error));
    TRY(finish_reserving(s, offset, size, reserved, error));
    (*reserved)->dirty = offset < s->zero_from;
    if (offset + size > s->zero_from) s->zero_from = offset + size;
    return DCD_OK;
}

dcd_code buffer_reserve(account *a, pool from, uint64_t size, buffer **reserved, dcd_error *error) {
    return reserve(a, from, false, size, reserved, error);
}

dcd_code buffer_reserve_copy(account *a, pool from, uint64_t size, buffer **reserved,
                             dcd_error *error) {
    return reserve(a, from, from == POOL_MAPPABLE_WEIGHTS, size, reserved, error);
}

dcd_code buffer_reserve_import(account *a, const uint8_t *ipc_handle,
                               const slab_mapping *descriptor, uint64_t offset, uint64_t size,
                               buffer **reserved, dcd_error *error) {
    slab *s;
    TRY(slab_for_import(a, ipc_handle, descriptor, &s, error));
    TRY(finish_reserving(s, offset, size, reserved, error));
    const dcd_code code = check_count(a, error);
    if (code != DCD_OK) buffer_unpin(*reserved, NULL);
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

dcd_code buffer_realize(buffer *b, dcd_error *error) {
    slab *s = b->slab;
    if (!s->mapped) TRY(slab_map(s, error));
    if (s->pool == POOL_IMPORT) return fit_import(b, error);
    if (b->dirty) TRY(zero_and_wait(s->heap->api, buffer_address(b), b->size, error));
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
    journal_put(b->slab->heap->journal, b->id, &record, -1, -1);
    b->recorded = true;
}

static void set_owner(buffer *b, account *owner) {
    b->owner = owner;
    if (!owner) return;
    DL_APPEND(owner->buffers, b);
    owner->buffer_count += is_counted(b);
}

void buffer_commit(buffer *b, account *owner) {
    slab_record(b->slab);
    set_owner(b, owner);
    record_buffer(b);
}

dcd_code buffer_find(const heap *h, const account *a, uint64_t handle, buffer **found,
                     dcd_error *error) {
    HASH_FIND(hh, h->buffers, &handle, sizeof handle, *found);
    if (*found && (!a || (*found)->owner == a || (*found)->published)) return DCD_OK;
    return fail(error, DCD_BAD_HANDLE, "this client has no buffer %" PRIu64, handle);
}

dcd_code buffer_check_access(const buffer *b, const account *a, uint64_t offset, uint64_t size,
                             dcd_error *error) {
    if (offset > b->size || size > b->size - offset)
        return fail(error, DCD_BAD_ARGUMENT,
                    "%" PRIu64 " bytes at offset %" PRIu64 " overrun buffer %" PRIu64 " of %" PRIu64
                    " bytes",
                    size, offset, b->id, b->size);
    if (!a || b->owner == a || size == 0 || tree_reaches(b->published, offset, offset + size))
        return DCD_OK;
    return fail(error, DCD_DENIED,
                "%" PRIu64 " bytes at offset %" PRIu64 " of buffer %" PRIu64
                " are not within one published tensor",
                size, offset, b->id);
}

static void set_sealed(buffer *b, uid_t publisher) {
    b->sealed = true;
    b->publisher = publisher;
    b->slab->heap->published_bytes += b->size;
}

static void trade_places(buffer *b, buffer *twin) {
    slab *const home = b->slab;
    const uint64_t offset = b->offset;
    b->slab = twin->slab;
    b->offset = twin->offset;
    twin->slab = home;
    twin->offset = offset;
}

void buffer_seal(buffer *b, uid_t publisher) {
    if (b->sealed) return;
    journal *j = b->slab->heap->journal;
    set_sealed(b, publisher);
    if (b->twin) trade_places(b, b->twin);
    slab_expose(b->slab);
    slab_record(b->slab);
    if (b->twin) { /* its record must come after its new slab's */
        journal_send(j, FRAME_BEGIN, 0);
        journal_send(j, FRAME_DELETE, b->id);
    }
    record_buffer(b);
    if (b->twin) journal_send(j, FRAME_COMMIT, 0);
}

void buffer_disown(buffer *b, account *releaser) {
    DL_DELETE(b->owner->buffers, b);
    b->owner->buffer_count -= is_counted(b);
    const bool closing = b->owner->closing; /* then its record is gone, which says as much */
    b->owner = NULL;
    if (!closing && (b->published || b->pins)) {
        record_buffer(b);
    } else if (!closing) {
        journal_send(b->slab->heap->journal, FRAME_DELETE, b->id);
        b->recorded = false;
    }
    release_if_unused(b, releaser);
}

void buffer_unpin(buffer *b, account *releaser) {
    b->pins--;
    release_if_unused(b, releaser);
}

void buffer_name(buffer *b, tree_node *range, uint64_t offset, uint64_t size) {
    *range = (tree_node){.key = offset, .value = offset + size};
    tree_insert(&b->published, range);
}

void buffer_unname(buffer *b, tree_node *range, account *releaser) {
    tree_remove(&b->published, range);
    release_if_unused(b, releaser);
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
    buffer_unpin(reserved, NULL);
    return code;
}

void pins_release(pin_list *pins, account *releaser) {
    for (size_t i = 0; i < pins->count; i++) buffer_unpin(pins->buffers[i], releaser);
    free(pins->buffers);
    *pins = (pin_list){0};
}

dcd_code buffer_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    heap *h = context;
    uint64_t slab_id = 0, offset = 0, size = 0, owner = 0, publisher = UINT64_MAX;
    TRY(wire_get_uint(record, "slab", WIRE_REQUIRED, &slab_id, error));
    TRY(wire_get_uint(record, "offset", WIRE_REQUIRED, &offset, error));
    TRY(wire_get_uint(record, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_uint(record, "owner", WIRE_OPTIONAL, &owner, error));
    TRY(wire_get_uint(record, "publisher", WIRE_OPTIONAL, &publisher, error));
    slab *s = slab_with_id(h, slab_id);
    if (!s || offset + size > s->mapping.size)
        return fail(error, DCD_BAD_HANDLE, "its memory is gone");
    if (s->pool != POOL_IMPORT && !extents_take_at(&s->space, offset, size))
        return fail(error, DCD_IO, "it overlaps another buffer");
    buffer *b;
    TRY(buffer_create(s, stored->key, offset, size, &b, error));
    b->recorded = true;
    set_owner(b, account_with_id(h, owner));
    if (publisher != UINT64_MAX) set_sealed(b, (uid_t)publisher);
    return DCD_OK;
}

void buffers_end_restore(heap *h) {
    buffer *b, *next;
    HASH_ITER (hh, h->buffers, b, next) buffer_unpin(b, NULL);
    slabs_end_restore(h);
}
