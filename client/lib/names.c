/* Publishing, finding, listing and removing names. */
#include "client/lib/call.h"
#include "client/lib/request.h"

/* The most that one tensor adds to a publish. */
enum { ENTRY_BYTES = 512, ENTRY_VALUES = 32 };

static dcd_code check_names(const char *const *names, size_t count, dcd_error *error) {
    if (count > 0) REQUIRE(names);
    for (size_t i = 0; i < count; i++) TRY(check_published_name(names[i], error));
    return DCD_OK;
}

static dcd_code check_tensors(const char *const *names, const dcd_tensor *tensors, size_t count,
                              dcd_error *error) {
    if (count > 0) REQUIRE(tensors);
    for (size_t i = 0; i < count; i++) {
        wire_tensor wire;
        const dcd_code code = tensor_to_wire(&tensors[i], &wire, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%s", names[i]);
        return code;
    }
    return DCD_OK;
}

/* Sends as many tensors from `*next` on as one message holds. */
static dcd_code publish_part(dcd_client *client, const char *const *names,
                             const dcd_tensor *tensors, size_t count, unsigned flags, size_t *next,
                             dcd_error *error) {
    const client_limits limits = client_limits_now(client);
    const size_t room = largest_request(&limits);
    const size_t first = *next;
    dcd_request *request;
    TRY(request_begin(client, "publish", &request, error));
    wire_writer *message = &request->message;
    wire_open_map(message, "tensors");
    for (; *next < count && *next - first < WIRE_MAX_VALUES / ENTRY_VALUES; ++*next) {
        if (message->buffer.size + ENTRY_BYTES + ENVELOPE_BYTES > room) break;
        wire_tensor wire;
        if (tensor_to_wire(&tensors[*next], &wire, NULL) == DCD_OK)
            wire_put_tensor(message, names[*next], &wire);
    }
    wire_close(message);
    if (flags & DCD_PUBLISH_REPLACE) wire_put_bool(message, "replace", true);
    if (flags & DCD_PUBLISH_MAPPABLE) wire_put_bool(message, "mappable", true);
    if (*next < count) wire_put_bool(message, "more", true);
    if (first > 0) wire_put_uint(message, "staged", first);
    return request_complete(request, error);
}

/* `*accepted` counts the tensors of the parts that the daemon took. */
static dcd_code publish_parts(dcd_client *client, const char *const *names,
                              const dcd_tensor *tensors, size_t count, unsigned flags,
                              size_t *accepted, dcd_error *error) {
    *accepted = 0;
    for (size_t next = 0; next < count; *accepted = next)
        TRY(publish_part(client, names, tensors, count, flags, &next, error));
    return DCD_OK;
}

dcd_code dcd_publish(dcd_client *client, const char *const *names, const dcd_tensor *tensors,
                     size_t count, unsigned flags, dcd_error *error) {
    TRY(client_check(client, error));
    if (flags & ~(unsigned)(DCD_PUBLISH_REPLACE | DCD_PUBLISH_MAPPABLE))
        return fail(error, DCD_UNSUPPORTED, "unknown flags in %#x", flags);
    TRY(check_names(names, count, error));
    TRY(check_tensors(names, tensors, count, error));
    size_t accepted;
    pthread_mutex_lock(&client->publishing);
    dcd_code code = publish_parts(client, names, tensors, count, flags, &accepted, error);
    if (code == DCD_BAD_ARGUMENT && accepted > 0) /* a new engine does not have the earlier parts */
        code = publish_parts(client, names, tensors, count, flags, &accepted, error);
    pthread_mutex_unlock(&client->publishing);
    return code;
}

static dcd_code read_found(const wire_value *reply, dcd_tensor *tensor, dcd_error *error) {
    const wire_value *map = NULL;
    wire_tensor wire;
    TRY(wire_get_map(reply, "tensor", WIRE_REQUIRED, &map, error));
    TRY(wire_read_tensor(map, &wire, error));
    *tensor = (dcd_tensor){wire.buffer, wire.offset, wire.layout};
    return DCD_OK;
}

dcd_code dcd_lookup(dcd_client *client, const char *name, dcd_tensor *tensor, dcd_error *error) {
    REQUIRE(tensor);
    TRY(check_published_name(name, error));
    dcd_request *request;
    TRY(request_begin(client, "lookup", &request, error));
    wire_put_text(&request->message, "name", name);
    dcd_code code = request_ask(request, error);
    if (code == DCD_OK) code = read_found(&request->reply.root, tensor, error);
    dcd_request_free(request);
    return code;
}

dcd_code dcd_remove(dcd_client *client, const char *const *names, size_t count, dcd_error *error) {
    TRY(check_names(names, count, error));
    dcd_request *request;
    TRY(request_begin(client, "remove", &request, error));
    wire_open_list(&request->message, "names");
    for (size_t i = 0; i < count; i++) wire_put_text(&request->message, NULL, names[i]);
    wire_close(&request->message);
    return request_complete(request, error);
}

typedef struct listing {
    dcd_visitor *visit;
    void *context;
    char last[WIRE_MAX_NAME + 1];
    bool more;
} listing;

static dcd_code read_entry(const wire_value *map, listing *list, dcd_entry *entry,
                           dcd_error *error) {
    wire_bytes name = {"", 0};
    uint64_t uid = UINT64_MAX;
    TRY(wire_get_text(map, "name", WIRE_REQUIRED, &name, error));
    if (name.size > WIRE_MAX_NAME)
        return fail(error, DCD_BAD_MESSAGE, "the daemon listed a name of %zu bytes", name.size);
    memcpy(list->last, name.data, name.size);
    list->last[name.size] = '\0';
    entry->name = list->last;
    wire_get_uint(map, "uid", WIRE_OPTIONAL, &uid, NULL);
    entry->uid = uid < UINT32_MAX ? (int64_t)uid : -1;
    TRY(wire_get_uint(map, "bytes", WIRE_REQUIRED, &entry->bytes, error));
    return wire_read_layout(map, &entry->layout, error);
}

static dcd_code visit_page(const wire_value *reply, listing *list, dcd_error *error) {
    msgpack_object_array names = {0};
    list->more = false;
    TRY(wire_get_list(reply, "names", WIRE_REQUIRED, &names, error));
    for (uint32_t i = 0; i < names.size; i++) {
        dcd_entry entry;
        TRY(read_entry(&names.ptr[i], list, &entry, error));
        if (list->visit(&entry, list->context)) return DCD_OK;
    }
    return names.size ? wire_get_bool(reply, "more", WIRE_OPTIONAL, &list->more, error) : DCD_OK;
}

dcd_code dcd_list(dcd_client *client, const char *prefix, dcd_visitor *visit, void *context,
                  dcd_error *error) {
    REQUIRE(visit);
    listing list = {.visit = visit, .context = context, .more = true};
    while (list.more) {
        dcd_request *request;
        TRY(request_begin(client, "list", &request, error));
        if (prefix) wire_put_text(&request->message, "prefix", prefix);
        if (list.last[0]) wire_put_text(&request->message, "after", list.last);
        dcd_code code = request_ask(request, error);
        if (code == DCD_OK) code = visit_page(&request->reply.root, &list, error);
        dcd_request_free(request);
        TRY(code);
    }
    return DCD_OK;
}
