/* Every numbered request of docs/protocol.md, with its fields and its handler. */
#include "daemon/session/requests.h"

static dcd_code handle_sync(request *r, dcd_error *error) {
    (void)r, (void)error;
    return DCD_OK; /* being a barrier is all that it does */
}

/* The answer waits until the client's memory is back and its imports are closed. */
static dcd_code handle_bye(request *r, dcd_error *error) {
    (void)error;
    r->client->farewell = r->exchange;
    r->exchange = NULL;
    client_close(r->client, NULL);
    return DCD_OK;
}

#define FIELDS(own) "type token seq " own

static const request_type types[] = {
    {"call", FIELDS("op tensors options deadline_us"), PIPELINED, handle_call},
    {"calls", FIELDS("calls deadline_us"), PIPELINED, handle_calls},
    {"run", FIELDS("step write read deadline_us"), PIPELINED, handle_run},
    {"write", FIELDS("buffer offset data"), PIPELINED, handle_write},
    {"read", FIELDS("buffer offset size"), PIPELINED, handle_read},
    {"alloc", FIELDS("size memory"), BARRIER, handle_alloc},
    {"import", FIELDS("ipc_handle descriptor offset size"), BARRIER, handle_import},
    {"free", FIELDS("buffer"), FREEING, handle_free},
    {"prepare", FIELDS("calls"), BARRIER, handle_prepare},
    {"release", FIELDS("step"), FREEING, handle_release},
    {"publish", FIELDS("tensors mappable replace more staged"), FREEING, handle_publish},
    {"lookup", FIELDS("name"), BARRIER, handle_lookup},
    {"list", FIELDS("prefix after"), BARRIER, handle_list},
    {"remove", FIELDS("names"), FREEING, handle_remove},
    {"doorbell", FIELDS(""), BARRIER, handle_doorbell},
    {"close_doorbell", FIELDS("doorbell"), BARRIER, handle_close_doorbell},
    {"sync", FIELDS(""), BARRIER, handle_sync},
    {"bye", FIELDS(""), BARRIER, handle_bye},
};

const request_type *request_type_named(wire_bytes name) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (wire_equals(name, types[i].name)) return &types[i];
    return NULL;
}
