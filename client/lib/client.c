/* A client's life: hello, what the daemon said of itself, and bye. */
#include "client/lib/receiver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BYE_MS = 5000, BYE_RECONNECT_MS = 2000, LEAST_MESSAGE_BYTES = 1024 };

enum { FIRST_DIALER_MS = 250, LONGEST_DIALER_MS = 4000, PROBE_MS = 20 };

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

static dcd_code begin_hello(dcd_client *client, const dcd_options *options, dcd_request **request,
                            dcd_error *error) {
    static const char *const priorities[] = {
        [DCD_PRIORITY_NORMAL] = "normal", [DCD_PRIORITY_LOW] = "low", [DCD_PRIORITY_HIGH] = "high"};
    char name[WIRE_MAX_CLIENT_NAME + 1];
    snprintf(name, sizeof name, "%s", options->name);
    TRY(request_begin(client, "hello", request, error));
    wire_writer *message = &(*request)->message;
    wire_put_uint(message, "version", WIRE_VERSION);
    wire_put_text(message, "name", name);
    wire_put_text(message, "priority", priorities[options->priority]);
    if (options->auth) wire_put_text(message, "auth", options->auth);
    return DCD_OK;
}

static dcd_code accept_hello(dcd_client *client, const wire_value *reply, dcd_error *error) {
    wire_bytes token = {"", 0};
    uint64_t version = 0;
    TRY(wire_get_uint(reply, "version", WIRE_REQUIRED, &version, error));
    if (version != WIRE_VERSION)
        return fail(error, DCD_UNSUPPORTED, "the daemon speaks another version of the protocol");
    TRY(wire_get_bytes(reply, "token", WIRE_REQUIRED, &token, error));
    if (token.size > sizeof client->token)
        return fail(error, DCD_BAD_MESSAGE, "the daemon's token has %zu bytes", token.size);
    memcpy(client->token, token.data, token.size);
    client->token_size = token.size;
    pthread_mutex_lock(&client->lock);
    const dcd_code code = client_note_hello(client, reply, error);
    pthread_mutex_unlock(&client->lock);
    return code;
}

static dcd_code say_hello(dcd_client *client, const dcd_options *options, dcd_error *error) {
    dcd_request *request;
    TRY(begin_hello(client, options, &request, error));
    dcd_code code = request_send_unnumbered(request, error);
    if (code == DCD_OK) code = dcd_wait(request, client->timeout_ms, error);
    if (code == DCD_OK) code = accept_hello(client, &request->reply.root, error);
    dcd_request_free(request);
    TRY(code);

    TRY(begin_hello(client, options, &request, error));
    wire_put_bytes(&request->message, "token", client->token, client->token_size);
    return request_keep_as_greeting(request, error);
}

/* nng's dialer gives up for good if the daemon dies in mid-handshake, so while there is no
 * connection it is replaced: soon at first, and then more rarely, to leave time for a slow peer.
 * Between two engines there is none, since nng spins through each dial that fails, and many clients
 * doing so keep the next engine from the CPU. */
static void mend_connection(dcd_client *client) {
    int life_ms = FIRST_DIALER_MS;
    uint64_t due = deadline_after(life_ms);
    while (!client->closed && client->connections <= 0) {
        pthread_mutex_unlock(&client->lock);
        if (link_between_engines(client->url.text)) {
            nng_dialer_close(client->dialer);
            life_ms = FIRST_DIALER_MS;
            due = 0;
        } else if (now_ns() >= due) {
            link_replace_dialer(client->socket, client->url.text, client->tls_ca_file,
                                &client->dialer);
            if (life_ms < LONGEST_DIALER_MS) life_ms *= 2;
            due = deadline_after(life_ms);
        }
        pthread_mutex_lock(&client->lock);
        if (!client->closed)
            condition_wait(&client->connection_lost, &client->lock, deadline_after(PROBE_MS));
    }
}

static void *keep_dialing(void *argument) {
    dcd_client *client = argument;
    pthread_mutex_lock(&client->lock);
    while (!client->closed) {
        if (client->connections > 0)
            condition_wait(&client->connection_lost, &client->lock, UINT64_MAX);
        else
            mend_connection(client);
    }
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

static dcd_code join_daemon(dcd_client *client, const dcd_options *options, dcd_error *error) {
    if (options->tls_ca_file) {
        client->tls_ca_file = strdup(options->tls_ca_file);
        if (!client->tls_ca_file) return fail_no_memory(error);
    }
    TRY(link_dial(client->socket, client->url.text, options, true, &client->dialer, error));
    TRY(start_thread(&client->redialer, keep_dialing, client, error));
    client->has_redialer = true;
    return say_hello(client, options, error);
}

static void shut_down(dcd_client *client) {
    receiver_stop(client);
    requests_stop(client);
    mapping_forget_all(client);
    client_release(client);
}

void client_release(dcd_client *client) {
    if (atomic_fetch_sub(&client->references, 1) > 1) return;
    requests_destroy(client);
    receiver_destroy(client);
    json_decref(client->first_hello);
    json_decref(client->latest_hello);
    pthread_mutex_destroy(&client->lock);
    pthread_mutex_destroy(&client->mapping_lock);
    pthread_mutex_destroy(&client->publishing);
    free(client->tls_ca_file);
    free(client);
}

static dcd_code choose_url(const char *given, url_text *url, dcd_error *error) {
    if (!given) return default_url(url, error);
    if ((size_t)snprintf(url->text, sizeof url->text, "%s", given) >= sizeof url->text)
        return fail(error, DCD_BAD_ARGUMENT, "the URL is longer than %zu bytes",
                    sizeof url->text - 1);
    return DCD_OK;
}

dcd_code dcd_connect(const char *url, const dcd_options *options, dcd_client **client,
                     dcd_error *error) {
    REQUIRE(client);
    *client = NULL;
    dcd_options settings;
    url_text address;
    nng_socket socket;
    TRY(options_complete(options, &settings, error));
    TRY(choose_url(url, &address, error));
    TRY(link_open(&socket, error));

    dcd_client *made = malloc(sizeof *made);
    if (!made) {
        nng_close(socket);
        return fail_no_memory(error);
    }
    *made = (dcd_client){.url = address,
                         .socket = socket,
                         .timeout_ms = settings.timeout_ms,
                         .reconnect_ms = settings.reconnect_ms,
                         .references = 1,
                         .next_seq = 1,
                         .lock = PTHREAD_MUTEX_INITIALIZER,
                         .mapping_lock = PTHREAD_MUTEX_INITIALIZER,
                         .publishing = PTHREAD_MUTEX_INITIALIZER};
    requests_start(made);
    receiver_start(made);
    const dcd_code code = join_daemon(made, &settings, error);
    if (code == DCD_OK)
        *client = made;
    else
        shut_down(made);
    return code;
}

/* Without its bye, the daemon frees a client when its process exits or its lease ends. */
void dcd_close(dcd_client *client) {
    if (client_check(client, NULL) != DCD_OK) return;
    if (client->timeout_ms < 0 || client->timeout_ms > BYE_MS) client->timeout_ms = BYE_MS;
    requests_limit_patience(client, BYE_RECONNECT_MS);
    mapping_forget_all(client); /* which the bye vouches for */
    dcd_request *request;
    if (request_begin(client, "bye", &request, NULL) == DCD_OK) request_complete(request, NULL);
    shut_down(client);
}

dcd_code dcd_sync(dcd_client *client, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(client, "sync", &request, error));
    return request_complete(request, error);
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
