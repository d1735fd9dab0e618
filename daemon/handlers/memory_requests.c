#include "daemon/handlers/memory_requests.h"

#include "daemon/handlers/descriptor_requests.h"

#include <inttypes.h>

static buffer *new_buffer(const request *r) { return r->pins.buffers[0]; }

static dcd_code realize(request *r, dcd_error *error) {
    return buffer_realize(new_buffer(r), error);
}

static dcd_code hand_over(request *r, dcd_error *error) {
    TRY(request_outcome(r, error));
    buffer *b = new_buffer(r);
    buffer_commit(b, &r->client->account);
    wire_put_uint(&r->reply, "buffer", b->id);
    wire_put_uint(&r->reply, "size", b->size);
    return DCD_OK;
}

static dcd_code make_ready(request *r, buffer *reserved, dcd_error *error) {
    TRY(pins_adopt(&r->pins, reserved, error));
    if (buffer_is_ready(reserved)) return hand_over(r, error);
    request_in_background(r, realize, hand_over);
    return DCD_OK;
}

dcd_code handle_alloc(request *r, dcd_error *error) {
    static const char *const kinds[] = {"device",           "host",     "weights",
                                        "mappable_weights", "transfer", NULL};
    static const pool pools[] = {POOL_DEVICE, POOL_HOST, POOL_WEIGHTS, POOL_MAPPABLE_WEIGHTS,
                                 POOL_TRANSFER};
    uint64_t size = 0;
    int kind = 0;
    buffer *b;
    TRY(wire_get_uint(r->fields, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_choice(r->fields, "memory", WIRE_OPTIONAL, kinds, &kind, error));
    const pool from = pools[kind];
    if (from == POOL_TRANSFER) TRY(request_must_be_local(r, "transfer buffers", error));
    TRY(buffer_reserve(&r->client->account, from, size, &b, error));
    return make_ready(r, b, error);
}

dcd_code handle_import(request *r, dcd_error *error) {
    uint64_t ticket = 0, offset = 0, size = 0;
    wire_bytes ipc = {0};
    TRY(request_must_be_local(r, "imports", error));
    if (r->services->settings->no_imports)
        return fail(error, DCD_DENIED, "this daemon runs with --no-imports; use alloc and map");
    TRY(wire_get_bytes(r->fields, "ipc_handle", WIRE_OPTIONAL, &ipc, error));
    TRY(wire_get_uint(r->fields, "descriptor", ipc.data ? WIRE_OPTIONAL : WIRE_REQUIRED, &ticket,
                      error));
    TRY(wire_get_uint(r->fields, "offset", WIRE_OPTIONAL, &offset, error));
    TRY(wire_get_uint(r->fields, "size", WIRE_OPTIONAL, &size, error));
    if (ipc.data && (ticket || ipc.size != IPC_HANDLE_BYTES))
        return fail(error, DCD_BAD_MESSAGE,
                    "import needs either descriptor or an ipc_handle of %d bytes",
                    IPC_HANDLE_BYTES);

    slab_mapping memory;
    buffer *b;
    if (!ipc.data) TRY(deposit_take(r->client, ticket, &memory, error));
    TRY(buffer_reserve_import(&r->client->account, (const uint8_t *)ipc.data,
                              ipc.data ? NULL : &memory, offset, size, &b, error));
    return make_ready(r, b, error);
}

dcd_code handle_free(request *r, dcd_error *error) {
    account *own = &r->client->account;
    uint64_t handle = 0;
    buffer *b;
    TRY(wire_get_uint(r->fields, "buffer", WIRE_REQUIRED, &handle, error));
    TRY(buffer_find(own->heap, own, handle, &b, error));
    if (b->owner != own)
        return fail(error, DCD_BAD_HANDLE,
                    "buffer %" PRIu64 " is published, not this client's; remove its names instead",
                    handle);
    if (b->slab->pool == POOL_IMPORT && b->pins > 0)
        return fail(error, DCD_IN_USE,
                    "imported buffer %" PRIu64 " is used by a prepared step; release that first",
                    handle);
    buffer_disown(b, own);
    return DCD_OK;
}
