/* Every numbered request of docs/protocol.md, with its fields and its handler. */
#include "daemon/server/requests.h"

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
    {"call", FIELDS("op tensors options deadline_us"), true, handle_call},
    {"calls", FIELDS("calls deadline_us"), true, handle_calls},
    {"run", FIELDS("step write read deadline_us"), true, handle_run},
    {"write", FIELDS("buffer offset data"), true, handle_write},
    {"read", FIELDS("buffer offset size"), true, handle_read},
    {"alloc", FIELDS("size memory"), false, handle_alloc},
    {"import", FIELDS("ipc_handle descriptor offset size"), false, handle_import},
    {"free", FIELDS("buffer"), false, handle_free},
    {"prepare", FIELDS("calls"), false, handle_prepare},
    {"release", FIELDS("step"), false, handle_release},
    {"publish", FIELDS("tensors mappable replace more staged"), false, handle_publish},
    {"lookup", FIELDS("name"), false, handle_lookup},
    {"list", FIELDS("prefix after"), false, handle_list},
    {"remove", FIELDS("names"), false, handle_remove},
    {"doorbell", FIELDS(""), false, handle_doorbell},
    {"close_doorbell", FIELDS("doorbell"), false, handle_close_doorbell},
    {"sync", FIELDS(""), false, handle_sync},
    {"bye", FIELDS(""), false, handle_bye},
};

const request_type *request_type_named(wire_bytes name) {
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (wire_equals(name, types[i].name)) return &types[i];
    return NULL;
}
