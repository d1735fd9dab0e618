/* One nng context a request: raw REP drops replies silently once 64 are queued on a pipe, and
 * contexts do not. Their callbacks run on nng's threads and only pass the exchange to the loop.
 *
 * A fixed number of contexts receive at a time, so a flood waits in the senders' sockets. A peer
 * that does not read its replies is cut off before they pile up. */
#include "daemon/net/transport.h"

#include "daemon/log.h"
#include "proto/wire/keepalive.h"

#include <netinet/in.h>
#include <nng/protocol/reqrep0/rep.h>
#include <nng/supplemental/tls/tls.h>
#include <pthread.h>
#include <stdlib.h>
#include <uthash.h>
#include <utlist.h>

enum { RECEIVERS = 32, MAX_SPARE = 256, MAX_UNREAD_REPLIES = 4096, UNREAD_MESSAGES = 16 };

/* The replies that one pipe has yet to take. */
typedef struct backlog {
    uint32_t pipe_id;
    uint64_t replies, bytes;
    uint64_t moved_ns; /* when it began, or last took one */
    UT_hash_handle hh;
} backlog;

struct exchange {
    transport *transport;
    nng_ctx context;
    nng_aio *aio;
    nng_pipe pipe;
    backlog *sending; /* NULL while it receives */
    size_t reply_bytes;
    struct exchange *prev, *next; /* among the completed, or the spare */
    struct exchange *all_prev, *all_next;
};

struct transport {
    nng_socket socket;
    uv_async_t wake;
    transport_handler *handler;
    void *context;
    uint64_t max_message;
    exchange *all, *spare;
    int receiving, spare_count;
    backlog *backlogs;
    strangers strangers;

    pthread_mutex_t lock;
    exchange *completed; /* under the lock */
};

static void on_completion(void *argument) {
    exchange *x = argument;
    transport *t = x->transport;
    pthread_mutex_lock(&t->lock);
    DL_APPEND(t->completed, x);
    pthread_mutex_unlock(&t->lock);
    uv_async_send(&t->wake);
}

static exchange *exchange_create(transport *t) {
    exchange *x = calloc(1, sizeof *x);
    if (!x) return NULL;
    x->transport = t;
    if (nng_aio_alloc(&x->aio, on_completion, x) == 0 &&
        nng_ctx_open(&x->context, t->socket) == 0) {
        DL_APPEND2(t->all, x, all_prev, all_next);
        return x;
    }
    if (x->aio) nng_aio_free(x->aio);
    free(x);
    return NULL;
}

static void exchange_destroy(exchange *x) {
    nng_aio_free(x->aio);
    nng_ctx_close(x->context);
    DL_DELETE2(x->transport->all, x, all_prev, all_next);
    free(x);
}

static void keep_receiving(transport *t) {
    while (t->receiving < RECEIVERS) {
        exchange *x = t->spare;
        if (x) {
            DL_DELETE(t->spare, x);
            t->spare_count--;
        } else {
            x = exchange_create(t);
            if (!x) return; /* the next one to be answered takes its place */
        }
        t->receiving++;
        nng_ctx_recv(x->context, x->aio);
    }
}

void exchange_drop(exchange *x) {
    transport *t = x->transport;
    if (t->spare_count == MAX_SPARE) {
        exchange_destroy(x);
        return;
    }
    DL_PREPEND(t->spare, x);
    t->spare_count++;
}

static void end_send(exchange *x) {
    backlog *b = x->sending;
    x->sending = NULL;
    if (nng_aio_result(x->aio) != 0) nng_msg_free(nng_aio_get_msg(x->aio));
    b->bytes -= x->reply_bytes;
    b->moved_ns = now_ns();
    if (--b->replies > 0) return;
    HASH_DEL(x->transport->backlogs, b);
    free(b);
}

static void on_wake(uv_async_t *handle) {
    transport *t = handle->data;
    pthread_mutex_lock(&t->lock);
    exchange *completed = t->completed, *x, *next;
    t->completed = NULL;
    pthread_mutex_unlock(&t->lock);

    DL_FOREACH_SAFE (completed, x, next) {
        const bool received = !x->sending && nng_aio_result(x->aio) == 0;
        if (x->sending)
            end_send(x);
        else
            t->receiving--;
        if (received) {
            nng_msg *message = nng_aio_get_msg(x->aio);
            x->pipe = nng_msg_get_pipe(message);
            t->handler(t->context, x, message);
        } else {
            exchange_drop(x);
        }
    }
    keep_receiving(t);
}

static backlog *backlog_of(transport *t, nng_pipe pipe) {
    backlog *b;
    HASH_FIND(hh, t->backlogs, &pipe.id, sizeof pipe.id, b);
    if (b) return b;
    b = calloc(1, sizeof *b);
    if (!b) return NULL;
    b->pipe_id = pipe.id;
    b->moved_ns = now_ns();
    HASH_ADD(hh, t->backlogs, pipe_id, sizeof b->pipe_id, b);
    return b;
}

void exchange_reply(exchange *x, const void *data, size_t size) {
    transport *t = x->transport;
    nng_msg *message = NULL;
    backlog *b = nng_msg_alloc(&message, size) == 0 ? backlog_of(t, x->pipe) : NULL;
    if (!b || b->replies >= MAX_UNREAD_REPLIES || b->bytes > UNREAD_MESSAGES * t->max_message) {
        /* Never in silence: the peer sees its connection close, and can ask again. */
        if (pipe_is_open(x->pipe)) log_line("closing a connection whose replies are piling up");
        nng_pipe_close(x->pipe);
        if (message) nng_msg_free(message);
        exchange_drop(x);
        return;
    }
    memcpy(nng_msg_body(message), data, size);
    b->replies++;
    b->bytes += size;
    x->sending = b;
    x->reply_bytes = size;
    nng_aio_set_msg(x->aio, message);
    nng_ctx_send(x->context, x->aio);
}

void exchange_answer(exchange *x, wire_writer *fields, dcd_code code, const dcd_error *error) {
    wire_writer empty;
    if (!fields) wire_begin(fields = &empty);
    wire_put_outcome(fields, code, error);
    if (wire_finish(fields, NULL) == DCD_OK) {
        exchange_reply(x, fields->buffer.data, fields->buffer.size);
    } else {
        nng_pipe_close(x->pipe);
        exchange_drop(x);
    }
    wire_discard(fields);
}

nng_pipe exchange_pipe(const exchange *x) { return x->pipe; }

peer exchange_peer(const exchange *x) { return pipe_peer(x->pipe); }

void exchange_recognise(const exchange *x) { strangers_forget(&x->transport->strangers, x->pipe); }

bool pipe_is_open(nng_pipe pipe) { return nng_socket_id(nng_pipe_socket(pipe)) > 0; }

dcd_code transport_open(uv_loop_t *loop, uint64_t max_message, transport_handler *handler,
                        void *context, transport **opened, dcd_error *error) {
    transport *t = calloc(1, sizeof *t);
    const int result = t ? nng_rep0_open(&t->socket) : NNG_ENOMEM;
    if (result != 0) {
        free(t);
        return fail(error, DCD_IO, "cannot open a socket: %s", nng_strerror(result));
    }
    t->handler = handler;
    t->context = context;
    t->max_message = max_message;
    pthread_mutex_init(&t->lock, NULL);
    strangers_watch(&t->strangers, t->socket);
    uv_async_init(loop, &t->wake, on_wake);
    t->wake.data = t;
    keep_receiving(t);
    *opened = t;
    return DCD_OK;
}

static int use_tls(nng_listener listener, const credentials *held) {
    nng_tls_config *tls;
    int result = credentials_tls(held, &tls);
    if (result != 0) return result;
    result = nng_listener_set_ptr(listener, NNG_OPT_TLS_CONFIG, tls);
    nng_tls_config_free(tls);
    return result;
}

dcd_code transport_listen(transport *t, const char *url, const config *settings,
                          const credentials *held, dcd_error *error) {
    nng_listener listener;
    int result = nng_listener_create(&listener, t->socket, url);
    if (result == 0) result = nng_listener_set_size(listener, NNG_OPT_RECVMAXSZ, t->max_message);
    if (result == 0 && ipc_path(url))
        result =
            nng_listener_set_int(listener, NNG_OPT_IPC_PERMISSIONS, (int)settings->socket_mode);
    if (result == 0 && !ipc_path(url))
        result = nng_listener_set_bool(listener, NNG_OPT_TCP_KEEPALIVE, true);
    if (result == 0 && strncmp(url, "tls+", 4) == 0) result = use_tls(listener, held);
    if (result == 0) result = nng_listener_start(listener, 0);
    int port = 0;
    if (result == 0 && nng_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port) == 0)
        keepalive_tighten(htons((uint16_t)port), 0);
    if (result == 0) return DCD_OK;
    return fail(error, DCD_IO, "cannot listen on %s: %s%s", url, nng_strerror(result),
                result == NNG_EADDRINUSE ? " (is another daemon running?)" : "");
}

strangers *transport_strangers(transport *t) { return &t->strangers; }

bool transport_flushed(const transport *t, uint64_t stuck_before_ns) {
    for (const backlog *b = t->backlogs; b; b = b->hh.next)
        if (b->moved_ns >= stuck_before_ns) return false;
    return true;
}

bool transport_backed_up(const transport *t, nng_pipe pipe) {
    const backlog *b;
    HASH_FIND(hh, t->backlogs, &pipe.id, sizeof pipe.id, b);
    return b != NULL;
}

static void free_transport(uv_handle_t *handle) { free(handle->data); }

void transport_close(transport *t) {
    exchange *x, *next;
    DL_FOREACH2 (t->all, x, all_next) nng_aio_stop(x->aio);
    DL_FOREACH (t->completed, x) {
        if (x->sending)
            end_send(x);
        else if (nng_aio_result(x->aio) == 0)
            nng_msg_free(nng_aio_get_msg(x->aio));
    }
    DL_FOREACH_SAFE2 (t->all, x, next, all_next) exchange_destroy(x);
    nng_close(t->socket);
    uv_close((uv_handle_t *)&t->wake, free_transport);
}
