#include "daemon/session/gate.h"

void describe_daemon(const heap *h, wire_writer *reply) {
    const config *settings = h->settings;
    wire_put_uint(reply, "epoch", h->journal->ledger->epoch);
    wire_put_text(reply, "backend", h->api->name);
    wire_open_map(reply, "device");
    wire_put_text(reply, "name", h->device->name);
    wire_put_text(reply, "uuid", h->device->uuid);
    wire_put_text(reply, "arch", h->device->arch);
    wire_put_uint(reply, "memory_bytes", h->device->memory_bytes);
    wire_put_uint(reply, "memory_rate", h->device->memory_rate);
    wire_open_list(reply, "lacks");
    if (!h->device->device_slabs) wire_put_text(reply, NULL, "device_buffers");
    if (!h->device->ipc_imports) wire_put_text(reply, NULL, "ipc_imports");
    wire_close(reply);
    wire_close(reply);

    wire_open_map(reply, "limits");
    wire_put_uint(reply, "message_bytes", settings->max_message);
    wire_put_uint(reply, "inline_bytes", inline_bytes_limit(settings->max_message));
    wire_put_uint(reply, "queue_depth", settings->queue_depth);
    wire_put_uint(reply, "queue_bytes", queue_bytes_limit(settings));
    wire_put_uint(reply, "reply_cache_bytes", reply_cache_limit(settings));
    wire_put_uint(reply, "calls", MAX_CALLS);
    wire_put_uint(reply, "work_bytes", settings->max_work);
    wire_put_uint(reply, "memory_bytes", settings->max_memory);
    wire_put_uint(reply, "client_memory_bytes", settings->max_client_memory);
    wire_put_uint(reply, "host_memory_bytes", settings->max_host_memory);
    wire_put_uint(reply, "clients", settings->max_clients);
    wire_put_uint(reply, "buffers", settings->max_buffers);
    wire_put_uint(reply, "steps", settings->max_steps);
    wire_put_uint(reply, "plans", settings->max_plans);
    wire_close(reply);
}

static void put_features(const heap *h, bool local, wire_writer *reply) {
    const bool imports = local && !h->settings->no_imports;
    wire_open_list(reply, "features");
    if (local) wire_put_text(reply, NULL, "descriptors");
    if (local) wire_put_text(reply, NULL, "doorbells");
    if (imports) wire_put_text(reply, NULL, "descriptor_imports");
    if (imports && h->device->ipc_imports) wire_put_text(reply, NULL, "ipc_imports");
    wire_close(reply);
}

static dcd_code hello(const gate *g, const exchange *x, const wire_value *message,
                      wire_writer *reply, dcd_error *error) {
    uint64_t version = 0;
    TRY(wire_get_uint(message, "version", WIRE_REQUIRED, &version, error));
    if (version == 0)
        return fail(error, DCD_UNSUPPORTED, "this daemon speaks versions 1 to %d", WIRE_VERSION);
    if (version <= WIRE_VERSION) /* a later version may say more */
        TRY(wire_only(message, "type version name priority auth token", error));
    const peer who = exchange_peer(x);
    /* A closed pipe has no credentials, so a local peer would pass for a remote one. */
    if (!pipe_is_open(exchange_pipe(x))) return fail(error, DCD_DISCONNECTED, "the peer hung up");
    client *c;
    if (wire_find(message, "token")) {
        TRY(client_identify(g->clients, message, &c, error));
    } else {
        if (!who.local)
            TRY(credentials_admit(g->credentials, g->clients->heap->settings, message, error));
        TRY(client_create(g->clients, exchange_pipe(x), message, &c, error));
    }
    c->pipe = exchange_pipe(x);
    exchange_recognise(x);
    client_heard(c, x);

    wire_put_uint(reply, "version", WIRE_VERSION);
    wire_put_bytes(reply, "token", c->token, sizeof c->token);
    wire_put_uint(reply, "client", c->id);
    wire_put_uint(reply, "next_seq", c->queue.window.next_seq);
    wire_put_uint(reply, "lease_ms", client_lease_ms(c));
    if (c->who.local) wire_put_bool(reply, "watched", c->process_fd >= 0);
    put_features(g->clients->heap, who.local, reply);
    describe_daemon(g->clients->heap, reply);
    return DCD_OK;
}

/* As queue_admit. */
static dcd_code admit(const gate *g, exchange *x, nng_msg **bytes, const wire_message *message,
                      wire_bytes type, dcd_error *error) {
    client *c;
    uint64_t seq = 0;
    TRY(client_identify(g->clients, &message->root, &c, error));
    client_heard(c, x);
    if (wire_equals(type, "receive")) return g->receive(c, x, &message->root, error);
    TRY(wire_get_uint(&message->root, "seq", WIRE_REQUIRED, &seq, error));
    if (seq == 0) return fail(error, DCD_BAD_MESSAGE, "field 'seq' counts from 1");
    return queue_admit(&c->queue, seq, type, x, bytes, message, error);
}

static dcd_code greet(const gate *g, exchange *x, const wire_value *message, dcd_error *error) {
    if (g->shut) return fail(error, DCD_DISCONNECTED, "the daemon is stopping");
    wire_writer reply;
    wire_begin(&reply);
    const dcd_code code = hello(g, x, message, &reply, error);
    if (code == DCD_OK)
        exchange_answer(x, &reply, DCD_OK, NULL);
    else
        wire_discard(&reply);
    return code;
}

void gate_receive(const gate *g, exchange *x, nng_msg *bytes) {
    dcd_error error;
    wire_message message;
    wire_bytes type = {"", 0};
    dcd_code code = wire_parse(nng_msg_body(bytes), nng_msg_len(bytes), &message, &error);
    if (code == DCD_OK) {
        wire_get_text(&message.root, "type", WIRE_OPTIONAL, &type, NULL);
        code = wire_equals(type, "hello") ? greet(g, x, &message.root, &error)
                                          : admit(g, x, &bytes, &message, type, &error);
    }
    if (code != DCD_OK) {
        count_up(&g->clients->dispatcher->errors[code], 1);
        exchange_answer(x, NULL, code, &error);
    }
    if (bytes) {
        wire_release(&message);
        nng_msg_free(bytes);
    }
}
