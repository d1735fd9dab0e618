#include "daemon/net/descriptors.h"

#include "daemon/handlers/bells.h"
#include "daemon/memory/buffers.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PATIENCE_MS = 5000, MAX_CONNECTIONS = 128 };

/* A listening socket, or a connection that waits for its request. */
typedef struct descriptor_socket {
    engine *engine;
    int fd;
    uv_poll_t poll;
    uint64_t accepted_ns; /* 0 for a listener */
    struct descriptor_socket *prev, *next;
} descriptor_socket;

/* One request. Descriptors that are left in `received` or put in `sent` are closed afterwards. */
typedef struct passing {
    client *client;
    const wire_value *fields;
    wire_writer reply;
    int received[MAX_PASSED_FDS], sent[MAX_PASSED_FDS];
} passing;

static const char *const kinds[] = {"device", "memfd", NULL}; /* by memory_kind */

static dcd_code check_mappable(const client *c, const buffer *b, dcd_error *error) {
    const pool from = b->slab->pool;
    if (b->owner == c && (from == POOL_DEVICE || from == POOL_HOST)) return DCD_OK;
    if (from == POOL_MAPPABLE_WEIGHTS && b->sealed && b->publisher == c->who.uid) return DCD_OK;
    return fail(error, DCD_DENIED,
                "buffer %" PRIu64 " cannot be mapped: only a client's own device and host buffers "
                "can, and what its user published as mappable",
                b->id);
}

static dcd_code handle_map(passing *p, dcd_error *error) {
    uint64_t handle = 0;
    buffer *b;
    TRY(wire_only(p->fields, "type token buffer", error));
    TRY(wire_get_uint(p->fields, "buffer", WIRE_REQUIRED, &handle, error));
    TRY(buffer_find(p->client->engine, p->client, handle, &b, error));
    TRY(check_mappable(p->client, b, error));
    const slab_mapping *mapping = &b->slab->mapping;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", mapping->fd);
    p->sent[0] = b->sealed && mapping->host ? open(path, O_RDONLY | O_CLOEXEC)
                                            : fcntl(mapping->fd, F_DUPFD_CLOEXEC, 0);
    if (p->sent[0] < 0) return fail_errno(error, "cannot pass the slab's descriptor");
    if (b->sealed) b->slab->has_readers = true;
    wire_put_uint(&p->reply, "slab", b->slab->id);
    wire_put_uint(&p->reply, "slab_size", mapping->size);
    wire_put_uint(&p->reply, "offset", b->offset);
    wire_put_uint(&p->reply, "size", b->size);
    wire_put_text(&p->reply, "kind", kinds[mapping->host ? MEMORY_HOST : MEMORY_DEVICE]);
    wire_put_bool(&p->reply, "writable", !b->sealed);
    return DCD_OK;
}

static dcd_code handle_deposit(passing *p, dcd_error *error) {
    client *c = p->client;
    uint64_t size = 0;
    int kind = 0;
    TRY(wire_only(p->fields, "type token size kind", error));
    TRY(wire_get_uint(p->fields, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_choice(p->fields, "kind", WIRE_REQUIRED, kinds, &kind, error));
    if (p->received[0] < 0)
        return fail(error, DCD_BAD_MESSAGE, "deposit came without a descriptor");
    TRY(engine_admit_fd(c->engine, p->received[0], error));
    deposit *d = &c->deposits[c->deposits_made++ % MAX_DEPOSITS];
    if (d->ticket) close_fd(&d->memory.fd);
    d->ticket = journal_new_id(&c->engine->journal);
    /* On the CPU the two kinds are one, and all of it is host memory that the limits must count. */
    if (engine_on_cpu(c->engine)) kind = MEMORY_HOST;
    d->memory = (slab_mapping){.fd = p->received[0], .kind = (memory_kind)kind, .size = size};
    p->received[0] = -1;
    wire_put_uint(&p->reply, "descriptor", d->ticket);
    return DCD_OK;
}

static dcd_code handle_open_doorbell(passing *p, dcd_error *error) {
    uint64_t handle = 0;
    TRY(wire_only(p->fields, "type token doorbell", error));
    TRY(wire_get_uint(p->fields, "doorbell", WIRE_REQUIRED, &handle, error));
    return bell_hand_out(p->client, handle, p->sent, error);
}

static dcd_code handle(engine *e, passing *p, dcd_error *error) {
    static const char *const types[] = {"map", "deposit", "open_doorbell", NULL};
    static dcd_code (*const handlers[])(passing *, dcd_error *) = {handle_map, handle_deposit,
                                                                   handle_open_doorbell};
    int type = 0;
    TRY(wire_get_choice(p->fields, "type", WIRE_REQUIRED, types, &type, error));
    TRY(client_identify(e, p->fields, &p->client, error));
    if (!p->client->who.local)
        return fail(error, DCD_UNSUPPORTED,
                    "descriptors are for local clients, and this one is on TCP");
    return handlers[type](p, error);
}

static void free_socket(uv_handle_t *poll) { free(poll->data); }

static void drop(descriptor_socket *s) {
    s->engine->descriptor_connections -= s->accepted_ns != 0;
    DL_DELETE(s->engine->descriptor_sockets, s);
    uv_close((uv_handle_t *)&s->poll, free_socket);
    close(s->fd);
}

static void on_request(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    descriptor_socket *s = poll->data;
    char bytes[DESCRIPTOR_MESSAGE_BYTES];
    wire_message message = {0};
    passing p = {.fields = &message.root, .sent = {-1, -1}};
    const ssize_t size = receive_with_fds(s->fd, bytes, sizeof bytes, p.received);
    if (size < 0 && errno == EAGAIN) return;

    dcd_error error;
    dcd_code code = size < 0 ? fail_errno(&error, "cannot receive the request")
                             : wire_parse(bytes, (size_t)size, &message, &error);
    wire_begin(&p.reply);
    if (code == DCD_OK) code = handle(s->engine, &p, &error);
    wire_put_outcome(&p.reply, code, &error);
    if (wire_finish(&p.reply, NULL) == DCD_OK)
        send_with_fds(s->fd, p.reply.buffer.data, p.reply.buffer.size, p.sent,
                      (p.sent[0] >= 0) + (p.sent[1] >= 0));
    for (int i = 0; i < MAX_PASSED_FDS; i++) {
        close_fd(&p.received[i]);
        close_fd(&p.sent[i]);
    }
    wire_discard(&p.reply);
    wire_release(&message);
    drop(s);
}

/* Takes `fd`. */
static descriptor_socket *watch(engine *e, int fd, uv_poll_cb on_readable) {
    descriptor_socket *s = calloc(1, sizeof *s);
    if (!s || uv_poll_init(&e->loop, &s->poll, fd) != 0) {
        free(s);
        close(fd);
        return NULL;
    }
    s->engine = e;
    s->fd = fd;
    s->poll.data = s;
    uv_poll_start(&s->poll, UV_READABLE, on_readable);
    DL_APPEND(e->descriptor_sockets, s);
    return s;
}

static void on_connection(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    const descriptor_socket *listener = poll->data;
    engine *e = listener->engine;
    const int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 && errno != EAGAIN) uv_poll_stop(poll); /* until the next tick */
    descriptor_socket *s = fd < 0 ? NULL : watch(e, fd, on_request);
    if (!s) return;
    s->accepted_ns = now_ns();
    if (++e->descriptor_connections <= MAX_CONNECTIONS) return;
    /* A client sends as it connects, so the oldest connection is not going to. */
    descriptor_socket *oldest = e->descriptor_sockets;
    while (oldest->next && !oldest->accepted_ns) oldest = oldest->next;
    drop(oldest);
}

dcd_code descriptors_listen(engine *e, const char *url, dcd_error *error) {
    struct sockaddr_un address;
    TRY(unix_address(url, DESCRIPTOR_SUFFIX, &address, error));
    unlink(address.sun_path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 &&
        chmod(address.sun_path, (mode_t)e->settings.socket_mode) == 0 && listen(fd, SOMAXCONN) == 0)
        return watch(e, fd, on_connection) ? DCD_OK
                                           : fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    const dcd_code code = fail_errno(error, "cannot listen on %s", address.sun_path);
    close_fd(&fd);
    return code;
}

void descriptors_tick(engine *e, uint64_t now) {
    descriptor_socket *s, *next;
    DL_FOREACH_SAFE (e->descriptor_sockets, s, next) {
        if (!s->accepted_ns && !uv_is_active((uv_handle_t *)&s->poll))
            uv_poll_start(&s->poll, UV_READABLE, on_connection);
        else if (s->accepted_ns && now - s->accepted_ns > PATIENCE_MS * NS_PER_MS)
            drop(s);
    }
}

void descriptors_close(engine *e) {
    descriptor_socket *s, *next;
    DL_FOREACH_SAFE (e->descriptor_sockets, s, next) drop(s);
}
