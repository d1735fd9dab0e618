/* Requests in flight: numbering, flow control and resending. wait.c has the waiting.
 *
 * Each request has an nng context. The caller's thread sends, and nng's completion callback wakes
 * the waiter directly, so a call passes through no more threads than a bare round trip does.
 *
 * - A request that has its number is sent until it is answered, whether or not anyone still waits:
 *   again after a lost connection, and again after `busy`. The daemon runs a number once.
 * - A number is taken only when the request fits the daemon's queue, and its reply the daemon's
 *   cache along with all those since the oldest unanswered one. So a repeat finds its reply.
 * - Callbacks never touch the caller's memory. dcd_wait copies the outputs. */
#include "client/lib/request.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

enum {
    PAUSE_MS = 1,
    NUMBERING_BYTES = 80,
    OUTPUT_OVERHEAD_BYTES = 128,
    REPLY_OVERHEAD_BYTES = 1024
};

/* ---- With the client's lock held ---- */

static void recycle(dcd_request *request) {
    if (request->reports)
        failure_keep(&request->client->failures.dropped, request->seq, &request->outcome);
    wire_discard(&request->message);
    wire_release(&request->reply);
    nng_msg_free(request->reply_bytes);
    request->reply_bytes = NULL;
    request->outputs.count = request->outputs.bytes = request->seq = 0;
    request->abandoned = request->delivered = request->reports = request->has_since = false;
    request->state = REQUEST_IDLE;
    DL_PREPEND(request->client->spare, request);
}

static void pause_then_send(dcd_request *request) {
    request->state = REQUEST_PAUSED;
    nng_sleep_aio(PAUSE_MS, request->receiving);
}

/* A send that failed leaves its message with the aio. */
static void settle_last_send(dcd_request *request) {
    nng_aio_wait(request->sending);
    if (nng_aio_result(request->sending) != 0) nng_msg_free(nng_aio_get_msg(request->sending));
    nng_aio_set_msg(request->sending, NULL);
}

static const dcd_request *oldest_work(const dcd_client *client) {
    const dcd_request *oldest = client->unanswered;
    while (oldest && !oldest->is_work) oldest = oldest->next;
    return oldest;
}

/* The oldest work whose outcome this one's sender does not know, or has not told its caller. */
static void update_since(dcd_request *request) {
    uint64_t since = oldest_work(request->client)->seq;
    if (since < request->told_before) since = request->told_before;
    if (request->torn_at && request->torn_at < since) since = request->torn_at;
    const uint64_t packed = htobe64(since);
    const msgpack_sbuffer *bytes = &request->message.buffer;
    memcpy(bytes->data + bytes->size - sizeof packed, &packed, sizeof packed);
}

static void transmit(dcd_request *request) {
    const msgpack_sbuffer *bytes = &request->message.buffer;
    if (request->has_since) update_since(request);
    nng_msg *copy;
    if (nng_msg_alloc(&copy, bytes->size) != 0) {
        pause_then_send(request);
        return;
    }
    memcpy(nng_msg_body(copy), bytes->data, bytes->size);
    settle_last_send(request);
    request->state = REQUEST_SENT;
    nng_aio_set_msg(request->sending, copy);
    nng_ctx_send(request->context, request->sending);
    nng_ctx_recv(request->context, request->receiving);
}

static void read_reply(dcd_request *request, nng_msg *bytes) {
    dcd_error *outcome = &request->outcome;
    wire_release(&request->reply);
    nng_msg_free(request->reply_bytes);
    request->reply_bytes = bytes;
    outcome->code = wire_parse(nng_msg_body(bytes), nng_msg_len(bytes), &request->reply, outcome);
    if (outcome->code == DCD_OK) outcome->code = wire_get_outcome(&request->reply.root, outcome);
}

static void mark_answered(dcd_request *request) {
    dcd_client *client = request->client;
    request->state = REQUEST_ANSWERED;
    if (request == client->greeting) {
        if (request->outcome.code == DCD_OK) client_note_hello(client, &request->reply.root, NULL);
        return;
    }
    if (request->is_work &&
        failures_note_reply(&client->failures, request->seq, request->outcome.code))
        for (dcd_request *later = request->next; later; later = later->next)
            if (!later->torn_at || request->seq < later->torn_at) later->torn_at = request->seq;
    DL_DELETE(client->unanswered, request); /* NOLINT(clang-analyzer-core.NullDereference): in it */
    client->queued_bytes -= request->message.buffer.size;
    pthread_cond_broadcast(&client->room);
    if (request->abandoned) recycle(request);
}

static void enqueue(dcd_request *request) {
    DL_APPEND(request->client->unanswered, request);
    request->client->queued_bytes += request->message.buffer.size;
    transmit(request);
}

static void wake_all(dcd_client *client) {
    pthread_cond_broadcast(&client->room);
    pthread_cond_signal(&client->connection_lost);
    for (dcd_request *request = client->unanswered; request; request = request->next)
        pthread_cond_signal(&request->changed);
}

static dcd_code check_reachable(const dcd_client *client, dcd_error *error) {
    if (client->closed) return fail(error, DCD_DISCONNECTED, "the client was closed");
    if (client->connections <= 0 && now_ns() >= client->give_up_at)
        return fail(error, DCD_DISCONNECTED, "the daemon at %s has been away for over %d ms",
                    client->url.text, client->reconnect_ms);
    return DCD_OK;
}

dcd_code requests_sleep_on(dcd_client *client, pthread_cond_t *condition, uint64_t deadline,
                           dcd_error *error) {
    TRY(check_reachable(client, error));
    if (now_ns() >= deadline) return DCD_TIMEOUT;
    if (client->connections <= 0 && client->give_up_at < deadline) deadline = client->give_up_at;
    condition_wait(condition, &client->lock, deadline);
    return DCD_OK;
}

static uint64_t expected_reply_bytes(const dcd_request *request) {
    return REPLY_OVERHEAD_BYTES + request->outputs.count * OUTPUT_OVERHEAD_BYTES +
           request->outputs.bytes;
}

static bool has_room_for(const dcd_request *request) {
    const dcd_client *client = request->client;
    const dcd_request *oldest = client->unanswered;
    while (oldest && oldest->seq == 0) oldest = oldest->next;
    if (!oldest) return true;
    const uint64_t size = request->message.buffer.size + NUMBERING_BYTES;
    const uint64_t replies =
        client->reply_bytes - oldest->reply_bytes_before + expected_reply_bytes(request);
    return client->next_seq - oldest->seq < client->limits.queue_depth &&
           client->queued_bytes + size <= client->limits.queue_bytes &&
           replies <= client->limits.reply_cache_bytes;
}

static dcd_code wait_for_room(dcd_request *request, dcd_error *error) {
    dcd_client *client = request->client;
    const client_limits *limits = &client->limits;
    const uint64_t size = request->message.buffer.size + NUMBERING_BYTES;
    const uint64_t most = largest_request(limits);
    if (size > most)
        return fail(error, DCD_LIMIT,
                    "the request takes %" PRIu64 " bytes, and the daemon's %s is %" PRIu64, size,
                    most == limits->message_bytes ? "message_bytes" : "queue_bytes", most);
    const uint64_t deadline = deadline_after(client->timeout_ms);
    dcd_code code = check_reachable(client, error);
    while (code == DCD_OK && !has_room_for(request))
        code = requests_sleep_on(client, &client->room, deadline, error);
    if (code != DCD_TIMEOUT) return code;
    return fail(error, DCD_BUSY, "the client's queue stayed full for %d ms; nothing was sent",
                client->timeout_ms);
}

static dcd_code number_and_send(dcd_request *request, dcd_error *error) {
    dcd_client *client = request->client;
    TRY(wait_for_room(request, error));
    wire_put_bytes(&request->message, "token", client->token, client->token_size);
    wire_put_uint(&request->message, "seq", client->next_seq);
    request->torn_at = client->failures.torn_at;
    request->told_before = client->failures.told_before;
    request->has_since = request->is_work && (request->torn_at || oldest_work(client));
    if (request->has_since) wire_put_uint(&request->message, "since", UINT64_MAX); /* 8 bytes */
    TRY(wire_finish(&request->message, error));
    request->seq = client->next_seq++;
    request->reply_bytes_before = client->reply_bytes;
    client->reply_bytes += expected_reply_bytes(request);
    enqueue(request);
    return DCD_OK;
}

/* ---- On nng's threads ---- */

/* Depending on its version, nng resends after a lost connection or ends the receive with an error.
 */
static void on_receive(void *argument) {
    dcd_request *request = argument;
    dcd_client *client = request->client;
    bool answered = false;
    pthread_mutex_lock(&client->lock);
    if (request->state == REQUEST_SENT && nng_aio_result(request->receiving) == 0) {
        read_reply(request, nng_aio_get_msg(request->receiving));
        answered = request->outcome.code != DCD_BUSY || request->seq == 0;
    }
    if (answered)
        mark_answered(request);
    else if (!client->closed && request->state == REQUEST_PAUSED)
        transmit(request);
    else if (!client->closed)
        pause_then_send(request);
    pthread_mutex_unlock(&client->lock);
    if (answered) pthread_cond_signal(&request->changed);
}

static void on_connection(nng_pipe pipe, nng_pipe_ev event, void *argument) {
    (void)pipe;
    dcd_client *client = argument;
    pthread_mutex_lock(&client->lock);
    if (event == NNG_PIPE_EV_ADD_PRE) {
        client->connections++;
        dcd_request *greeting = client->greeting;
        if (greeting && greeting->state == REQUEST_ANSWERED && !client->closed)
            pause_then_send(greeting); /* the socket may not be used from this callback */
    } else if (--client->connections <= 0) {
        client->give_up_at = deadline_after(client->reconnect_ms);
        wake_all(client);
    }
    pthread_mutex_unlock(&client->lock);
}

/* ---- On the caller's threads ---- */

static void destroy_request(dcd_request *request) {
    nng_aio_free(request->receiving);
    nng_aio_free(request->sending);
    nng_msg_free(request->reply_bytes);
    wire_discard(&request->message);
    wire_release(&request->reply);
    pthread_cond_destroy(&request->changed);
    free(request->outputs.items);
    free(request);
}

static dcd_code add_spare(dcd_client *client, dcd_error *error) {
    dcd_request *request = calloc(1, sizeof *request);
    if (!request) return fail_no_memory(error);
    request->client = client;
    condition_init(&request->changed);
    if (nng_aio_alloc(&request->sending, NULL, NULL) != 0 ||
        nng_aio_alloc(&request->receiving, on_receive, request) != 0 ||
        nng_ctx_open(&request->context, client->socket) != 0) {
        destroy_request(request);
        return fail_no_memory(error);
    }
    nng_aio_set_timeout(request->sending, NNG_DURATION_INFINITE);
    nng_aio_set_timeout(request->receiving, NNG_DURATION_INFINITE);
    LL_PREPEND2(client->all, request, older);
    DL_PREPEND(client->spare, request);
    return DCD_OK;
}

static bool is_work(const char *type) {
    static const char *const types[] = {"call", "run", "calls", "write", "read"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(type, types[i]) == 0) return true;
    return false;
}

dcd_code request_begin(dcd_client *client, const char *type, dcd_request **request,
                       dcd_error *error) {
    TRY(client_check(client, error));
    pthread_mutex_lock(&client->lock);
    dcd_code code = check_reachable(client, error);
    if (code == DCD_OK && !client->spare) code = add_spare(client, error);
    dcd_request *taken = client->spare;
    if (code == DCD_OK) DL_DELETE(client->spare, taken);
    pthread_mutex_unlock(&client->lock);
    TRY(code);
    client->references++;
    taken->is_work = is_work(type);
    wire_begin(&taken->message);
    wire_put_text(&taken->message, "type", type);
    *request = taken;
    return DCD_OK;
}

static dcd_code send_numbered(dcd_request *request, bool reports, dcd_error *error) {
    pthread_mutex_lock(&request->client->lock);
    const dcd_code code = number_and_send(request, error);
    request->reports = reports && code == DCD_OK;
    pthread_mutex_unlock(&request->client->lock);
    return code;
}

dcd_code request_send(dcd_request *request, dcd_error *error) {
    return send_numbered(request, false, error);
}

dcd_code request_send_reporting(dcd_request *request, dcd_error *error) {
    return send_numbered(request, true, error);
}

dcd_code request_send_unnumbered(dcd_request *request, dcd_error *error) {
    TRY(wire_finish(&request->message, error));
    pthread_mutex_lock(&request->client->lock);
    enqueue(request);
    pthread_mutex_unlock(&request->client->lock);
    return DCD_OK;
}

dcd_code request_keep_as_greeting(dcd_request *request, dcd_error *error) {
    dcd_client *client = request->client;
    const dcd_code code = wire_finish(&request->message, error);
    pthread_mutex_lock(&client->lock);
    request->state = REQUEST_ANSWERED;
    if (code == DCD_OK) client->greeting = request;
    pthread_mutex_unlock(&client->lock);
    client->references--; /* the client cannot keep itself alive */
    return code;
}

void dcd_request_free(dcd_request *request) {
    if (!request || refuse_if_forked(NULL) != DCD_OK) return;
    dcd_client *client = request->client;
    pthread_mutex_lock(&client->lock);
    if (request->state == REQUEST_IDLE || request->state == REQUEST_ANSWERED)
        recycle(request);
    else
        request->abandoned = true;
    pthread_mutex_unlock(&client->lock);
    client_release(client);
}

void requests_start(dcd_client *client) {
    condition_init(&client->room);
    condition_init(&client->connection_lost);
    client->give_up_at = UINT64_MAX;
    nng_pipe_notify(client->socket, NNG_PIPE_EV_ADD_PRE, on_connection, client);
    nng_pipe_notify(client->socket, NNG_PIPE_EV_REM_POST, on_connection, client);
}

void requests_limit_patience(dcd_client *client, int timeout_ms, int reconnect_ms) {
    pthread_mutex_lock(&client->lock);
    if (client->timeout_ms < 0 || client->timeout_ms > timeout_ms) client->timeout_ms = timeout_ms;
    if (client->reconnect_ms < 0 || client->reconnect_ms > reconnect_ms)
        client->reconnect_ms = reconnect_ms;
    const uint64_t latest = deadline_after(client->reconnect_ms);
    if (client->give_up_at > latest) client->give_up_at = latest;
    pthread_mutex_unlock(&client->lock);
}

void requests_stop(dcd_client *client) {
    pthread_mutex_lock(&client->lock);
    client->closed = true;
    wake_all(client);
    pthread_mutex_unlock(&client->lock);
    if (client->has_redialer) pthread_join(client->redialer, NULL);
    for (dcd_request *request = client->all; request; request = request->older) {
        nng_ctx_close(request->context); /* first: nng cannot cancel just one of the two aios */
        nng_aio_stop(request->receiving);
        settle_last_send(request);
    }
    nng_close(client->socket);
}

static void requests_destroy(dcd_client *client) {
    while (client->all) {
        dcd_request *request = client->all;
        client->all = request->older;
        destroy_request(request);
    }
    pthread_cond_destroy(&client->room);
    pthread_cond_destroy(&client->connection_lost);
}

void client_release(dcd_client *client) {
    if (atomic_fetch_sub(&client->references, 1) > 1) return;
    requests_destroy(client);
    pthread_mutex_destroy(&client->receiver.lock);
    pthread_cond_destroy(&client->receiver.changed);
    json_decref(client->first_hello);
    json_decref(client->latest_hello);
    pthread_mutex_destroy(&client->lock);
    pthread_mutex_destroy(&client->mapping_lock);
    pthread_mutex_destroy(&client->publishing);
    free(client->tls_ca_file);
    free(client);
}
