#include "daemon/memory/mappings.h"

#include <stdlib.h>

typedef struct mapping {
    uint64_t id, handle;
    buffer *buffer;
    UT_hash_handle hh;
} mapping;

static mapping *find(const account *a, uint64_t handle) {
    mapping *m;
    HASH_FIND(hh, a->mappings, &handle, sizeof handle, m);
    return m;
}

static dcd_code add(account *a, buffer *b, uint64_t id, dcd_error *error) {
    mapping *m = malloc(sizeof *m);
    if (!m) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a mapping");
    *m = (mapping){.id = id, .handle = b->id, .buffer = b};
    HASH_ADD(hh, a->mappings, handle, sizeof m->handle, m);
    b->pins++;
    return DCD_OK;
}

dcd_code mapping_begin(account *a, buffer *b, dcd_error *error) {
    if (find(a, b->id)) return DCD_OK;
    const uint64_t id = journal_new_id(a->heap->journal);
    TRY(add(a, b, id, error));
    wire_writer record;
    record_begin(&record, "mapping");
    wire_put_uint(&record, "owner", a->id);
    wire_put_uint(&record, "buffer", b->id);
    journal_put(a->heap->journal, id, &record, -1, -1);
    return DCD_OK;
}

void mapping_end(account *a, uint64_t handle) {
    mapping *m = find(a, handle);
    if (!m) return;
    journal_send(a->heap->journal, FRAME_DELETE, m->id);
    HASH_DEL(a->mappings, m);
    buffer_unpin(m->buffer, a);
    free(m);
}

bool mappings_end_one(account *a) {
    if (!a->mappings) return false;
    if (!a->unmapped) slab_gain_readers(a->mappings->buffer->slab);
    mapping_end(a, a->mappings->handle);
    return true;
}

dcd_code mapping_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    const heap *h = context;
    uint64_t owner = 0, handle = 0;
    buffer *b;
    TRY(wire_get_uint(record, "owner", WIRE_REQUIRED, &owner, error));
    TRY(wire_get_uint(record, "buffer", WIRE_REQUIRED, &handle, error));
    TRY(buffer_find(h, NULL, handle, &b, error));
    account *a = account_with_id(h, owner);
    if (a) return add(a, b, stored->key, error);
    slab_gain_readers(b->slab);
    return fail(error, DCD_BAD_HANDLE, "its client is gone");
}
