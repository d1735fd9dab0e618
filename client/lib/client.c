/* What the daemon said of itself. */
#include "client/lib/client.h"

#include <string.h>

enum { LEAST_MESSAGE_BYTES = 1024 };

const char *dcd_version(void) { return DECODED_VERSION; }

dcd_code client_check(const dcd_client *client, dcd_error *error) {
    REQUIRE(client);
    return refuse_if_forked(error);
}

client_limits client_limits_now(dcd_client *client) {
    pthread_mutex_lock(&client->lock);
    const client_limits limits = client->limits;
    pthread_mutex_unlock(&client->lock);
    return limits;
}

static dcd_code read_limits(const wire_value *reply, client_limits *limits, dcd_error *error) {
    const wire_value *map = NULL;
    TRY(wire_get_map(reply, "limits", WIRE_REQUIRED, &map, error));
    TRY(wire_get_uint(map, "message_bytes", WIRE_REQUIRED, &limits->message_bytes, error));
    TRY(wire_get_uint(map, "inline_bytes", WIRE_REQUIRED, &limits->inline_bytes, error));
    TRY(wire_get_uint(map, "queue_depth", WIRE_REQUIRED, &limits->queue_depth, error));
    TRY(wire_get_uint(map, "queue_bytes", WIRE_REQUIRED, &limits->queue_bytes, error));
    TRY(wire_get_uint(map, "reply_cache_bytes", WIRE_REQUIRED, &limits->reply_cache_bytes, error));
    if (limits->message_bytes < LEAST_MESSAGE_BYTES || limits->queue_bytes < LEAST_MESSAGE_BYTES ||
        limits->inline_bytes == 0)
        return fail(error, DCD_LIMIT, "the daemon's limits leave no room for a request");
    return DCD_OK;
}

dcd_code client_note_hello(dcd_client *client, const wire_value *reply, dcd_error *error) {
    client_limits limits = {0};
    TRY(read_limits(reply, &limits, error));
    json_t *facts = wire_to_json(reply);
    if (!facts) return fail_no_memory(error);
    if (!client->first_hello) client->first_hello = json_incref(facts);
    json_decref(client->latest_hello);
    client->latest_hello = facts;
    client->limits = limits;
    return DCD_OK;
}

static const json_t *follow_path(const json_t *value, const char *path) {
    if (!path) return NULL;
    for (;;) {
        const char *end = strchrnul(path, '.');
        value = json_object_getn(value, path, (size_t)(end - path));
        if (!*end) return value;
        path = end + 1;
    }
}

const char *dcd_info_text(dcd_client *client, const char *key) {
    return client ? json_string_value(follow_path(client->first_hello, key)) : NULL;
}

int64_t dcd_info_number(dcd_client *client, const char *key) {
    if (client_check(client, NULL) != DCD_OK) return -1;
    pthread_mutex_lock(&client->lock);
    const json_t *value = follow_path(client->latest_hello, key);
    const int64_t number = json_is_integer(value) ? json_integer_value(value) : -1;
    pthread_mutex_unlock(&client->lock);
    return number;
}

int dcd_has_feature(dcd_client *client, const char *feature) {
    if (!feature || client_check(client, NULL) != DCD_OK) return 0;
    bool found = false;
    pthread_mutex_lock(&client->lock);
    const json_t *features = json_object_get(client->latest_hello, "features");
    for (size_t i = 0; i < json_array_size(features) && !found; i++) {
        const char *name = json_string_value(json_array_get(features, i));
        found = name && strcmp(name, feature) == 0;
    }
    pthread_mutex_unlock(&client->lock);
    return found;
}
