/* A client's life: hello, redialling, and bye. */
#include "client/lib/descriptors.h"
#include "client/lib/mapping.h"
#include "client/lib/receiver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <utlist.h>

enum { BYE_MS = 5000, BYE_RECONNECT_MS = 2000, LEAVE_MS = 1000 };

enum { FIRST_DIALER_MS = 250, LONGEST_DIALER_MS = 4000, PROBE_MS = 20 };

static pthread_mutex_t open_clients_lock = PTHREAD_MUTEX_INITIALIZER;
static dcd_client *open_clients;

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

/* nng's dialer waits long for a peer that has vanished in mid-handshake, so while there is no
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

/* Before Linux 6.5, a daemon cannot find a process outside its PID namespace. If this fails, it
 * goes by the connection alone. */
static void show_process(dcd_client *client) {
    if (!json_is_false(json_object_get(client->first_hello, "watched"))) return;
    int process = (int)syscall(SYS_pidfd_open, getpid(), 0);
    descriptor_exchange exchange;
    descriptors_begin(client, "watch", &exchange);
    if (process >= 0) descriptors_ask(client, &exchange, process, 0, NULL);
    descriptors_end(&exchange);
    close_fd(&process);
}

static dcd_code join_daemon(dcd_client *client, const dcd_options *options, dcd_error *error) {
    if (options->tls_ca_file) {
        client->tls_ca_file = strdup(options->tls_ca_file);
        if (!client->tls_ca_file) return fail_no_memory(error);
    }
    TRY(link_dial(client->socket, client->url.text, options, true, &client->dialer, error));
    TRY(start_thread(&client->redialer, keep_dialing, client, error));
    client->has_redialer = true;
    TRY(say_hello(client, options, error));
    show_process(client);
    return DCD_OK;
}

static void shut_down(dcd_client *client) {
    receiver_stop(client);
    requests_stop(client);
    mapping_forget_all(client);
    client_release(client);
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
    if (code != DCD_OK) {
        shut_down(made);
        return code;
    }
    pthread_mutex_lock(&open_clients_lock);
    DL_APPEND(open_clients, made);
    pthread_mutex_unlock(&open_clients_lock);
    *client = made;
    return DCD_OK;
}

/* Without its bye, the daemon frees a client when its process exits or its lease ends. */
static void say_bye(dcd_client *client, int timeout_ms, int reconnect_ms) {
    requests_limit_patience(client, timeout_ms, reconnect_ms);
    dcd_request *request;
    if (request_begin(client, "bye", &request, NULL) == DCD_OK) request_complete(request, NULL);
}

void dcd_close(dcd_client *client) {
    if (client_check(client, NULL) != DCD_OK) return;
    mapping_forget_all(client); /* which the bye vouches for */
    say_bye(client, BYE_MS, BYE_RECONNECT_MS);
    pthread_mutex_lock(&open_clients_lock);
    DL_DELETE(open_clients, client);
    pthread_mutex_unlock(&open_clients_lock);
    shut_down(client);
}

void dcd_leave(void) {
    if (refuse_if_forked(NULL) != DCD_OK) return;
    pthread_mutex_lock(&open_clients_lock);
    for (dcd_client *client = open_clients; client; client = client->next)
        say_bye(client, LEAVE_MS, 0);
    pthread_mutex_unlock(&open_clients_lock);
}
