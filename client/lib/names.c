/* Publishing, finding, listing and removing names. */
#include "client/lib/call.h"
#include "client/lib/request.h"

#include <stdio.h>

/* The most that one entry adds to a publish, and how many make a piece that is quick to read. */
enum { ENTRY_BYTES = 512 + DCD_MESSAGE_SIZE, PIECE_ENTRIES = 4096 };

/* Its entries are the tensors, and then the refusals. */
typedef struct publication {
    const char *const *names;
    const dcd_tensor *tensors;
    const dcd_refusal *refusals;
    size_t tensor_count, count;
    unsigned flags;
} publication;

static dcd_code check_names(const char *const *names, size_t count, dcd_error *error) {
    if (count > 0) REQUIRE(names);
    for (size_t i = 0; i < count; i++) TRY(check_published_name(names[i], error));
    return DCD_OK;
}

static dcd_code check_publication(const publication *p, dcd_error *error) {
    if (p->flags & ~(unsigned)(DCD_PUBLISH_REPLACE | DCD_PUBLISH_MAPPABLE))
        return fail(error, DCD_UNSUPPORTED, "unknown flags in %#x", p->flags);
    TRY(check_names(p->names, p->tensor_count, error));
    for (size_t i = 0; i < p->tensor_count; i++) {
        wire_tensor wire;
        const dcd_code code = tensor_to_wire(&p->tensors[i], &wire, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%s", p->names[i]);
        return code;
    }
    for (size_t i = 0; i < p->count - p->tensor_count; i++) {
        const dcd_refusal *refusal = &p->refusals[i];
        TRY(check_published_name(refusal->name, error));
        REQUIRE(refusal->cause);
    }
    return DCD_OK;
}

static void put_entry(wire_writer *message, const publication *p, size_t entry) {
    if (entry >= p->tensor_count) {
        const dcd_refusal *refusal = &p->refusals[entry - p->tensor_count];
        char cause[DCD_MESSAGE_SIZE];
        snprintf(cause, sizeof cause, "%s", refusal->cause);
        wire_put_text(message, refusal->name, cause);
        return;
    }
    wire_tensor wire;
    if (tensor_to_wire(&p->tensors[entry], &wire, NULL) == DCD_OK)
        wire_put_tensor(message, p->names[entry], &wire);
}

/* Sends as many entries from `*next` on as make a piece. */
static dcd_code publish_piece(dcd_client *client, const publication *p, size_t *next,
                              dcd_error *error) {
    const client_limits limits = client_limits_now(client);
    const size_t room = largest_request(&limits) - ENTRY_BYTES - ENVELOPE_BYTES;
    const size_t first = *next;
    dcd_request *request;
    TRY(request_begin(client, "publish", &request, error));
    wire_writer *message = &request->message;
    for (int refused = 0; refused < 2; refused++) {
        const size_t end = refused ? p->count : p->tensor_count;
        wire_open_map(message, refused ? "refused" : "tensors");
        for (; *next < end && *next - first < PIECE_ENTRIES && message->buffer.size < room; ++*next)
            put_entry(message, p, *next);
        wire_close(message);
        if (*next < end || end == p->count) break;
    }
    if (p->flags & DCD_PUBLISH_REPLACE) wire_put_bool(message, "replace", true);
    if (p->flags & DCD_PUBLISH_MAPPABLE) wire_put_bool(message, "mappable", true);
    if (*next < p->count) wire_put_bool(message, "more", true);
    if (first > 0) wire_put_uint(message, "staged", first);
    return request_complete(request, error);
}

/* `*accepted` counts the entries of the pieces that the daemon took. */
static dcd_code publish_pieces(dcd_client *client, const publication *p, size_t *accepted,
                               dcd_error *error) {
    *accepted = 0;
    for (size_t next = 0; next < p->count; *accepted = next)
        TRY(publish_piece(client, p, &next, error));
    return DCD_OK;
}

dcd_code dcd_publish_with_refusals(dcd_client *client, const char *const *names,
                                   const dcd_tensor *tensors, size_t count,
                                   const dcd_refusal *refusals, size_t refusal_count,
                                   unsigned flags, dcd_error *error) {
    const publication p = {names, tensors, refusals, count, count + refusal_count, flags};
    TRY(client_check(client, error));
    if (count > 0) REQUIRE(tensors);
    if (refusal_count > 0) REQUIRE(refusals);
    TRY(check_publication(&p, error));
    size_t accepted;
    pthread_mutex_lock(&client->publishing);
    dcd_code code = publish_pieces(client, &p, &accepted, error);
    if (code == DCD_BAD_ARGUMENT && accepted > 0) /* a new engine lacks the earlier pieces */
        code = publish_pieces(client, &p, &accepted, error);
    pthread_mutex_unlock(&client->publishing);
    return code;
}

dcd_code dcd_publish(dcd_client *client, const char *const *names, const dcd_tensor *tensors,
                     size_t count, unsigned flags, dcd_error *error) {
    return dcd_publish_with_refusals(client, names, tensors, count, NULL, 0, flags, error);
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

static dcd_code remove_by(dcd_client *client, const char *field, const char *const *names,
                          size_t count, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(client, "remove", &request, error));
    wire_open_list(&request->message, field);
    for (size_t i = 0; i < count; i++) wire_put_text(&request->message, NULL, names[i]);
    wire_close(&request->message);
    return request_complete(request, error);
}

dcd_code dcd_remove(dcd_client *client, const char *const *names, size_t count, dcd_error *error) {
    TRY(check_names(names, count, error));
    return remove_by(client, "names", names, count, error);
}

dcd_code dcd_remove_prefixes(dcd_client *client, const char *const *prefixes, size_t count,
                             dcd_error *error) {
    if (count > 0) REQUIRE(prefixes);
    for (size_t i = 0; i < count; i++) REQUIRE(prefixes[i]);
    return remove_by(client, "prefixes", prefixes, count, error);
}

typedef struct listing {
    dcd_visitor *visit;
    void *context;
    char last[WIRE_MAX_NAME + 1], refusal[DCD_MESSAGE_SIZE];
    bool more;
} listing;

static dcd_code read_entry(const wire_value *map, listing *list, dcd_entry *entry,
                           dcd_error *error) {
    wire_bytes name = {"", 0}, cause = {0};
    uint64_t uid = UINT64_MAX;
    TRY(wire_get_text(map, "name", WIRE_REQUIRED, &name, error));
    if (name.size > WIRE_MAX_NAME)
        return fail(error, DCD_BAD_MESSAGE, "the daemon listed a name of %zu bytes", name.size);
    memcpy(list->last, name.data, name.size);
    list->last[name.size] = '\0';
    entry->name = list->last;
    wire_get_text(map, "refused", WIRE_OPTIONAL, &cause, NULL);
    if (cause.data)
        snprintf(list->refusal, sizeof list->refusal, "%.*s", (int)cause.size, cause.data);
    entry->refusal = cause.data ? list->refusal : NULL;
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
