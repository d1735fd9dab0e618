#include "daemon/net/descriptors.h"

#include "daemon/config.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
#include <utlist.h>

enum { PATIENCE_MS = 5000, MAX_CONNECTIONS = 128 };

/* A listening socket, or a connection that waits for its request. */
typedef struct descriptor_socket {
    descriptor_server *server;
    int fd;
    uv_poll_t poll;
    uint64_t accepted_ns; /* 0 for a listener */
    struct descriptor_socket *prev, *next;
} descriptor_socket;

static void free_socket(uv_handle_t *poll) { free(poll->data); }

static void drop(descriptor_socket *s) {
    s->server->connections -= s->accepted_ns != 0;
    DL_DELETE(s->server->sockets, s);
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
    if (code == DCD_OK) code = s->server->handler(s->server->context, &p, &error);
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
static descriptor_socket *watch(descriptor_server *server, int fd, uv_poll_cb on_readable) {
    descriptor_socket *s = calloc(1, sizeof *s);
    if (!s || uv_poll_init(server->loop, &s->poll, fd) != 0) {
        free(s);
        close(fd);
        return NULL;
    }
    s->server = server;
    s->fd = fd;
    s->poll.data = s;
    uv_poll_start(&s->poll, UV_READABLE, on_readable);
    DL_APPEND(server->sockets, s);
    return s;
}

static void on_connection(uv_poll_t *poll, int status, int events) {
    (void)status, (void)events;
    const descriptor_socket *listener = poll->data;
    descriptor_server *server = listener->server;
    const int fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0 && errno != EAGAIN) uv_poll_stop(poll); /* until the next tick */
    descriptor_socket *s = fd < 0 ? NULL : watch(server, fd, on_request);
    if (!s) return;
    s->accepted_ns = now_ns();
    if (++server->connections <= MAX_CONNECTIONS) return;
    /* A client sends as it connects, so the oldest connection is not going to. */
    descriptor_socket *oldest = server->sockets;
    while (oldest->next && !oldest->accepted_ns) oldest = oldest->next;
    drop(oldest);
}

dcd_code descriptors_listen(descriptor_server *server, const char *url, mode_t mode,
                            dcd_error *error) {
    struct sockaddr_un address;
    TRY(unix_address(url, DESCRIPTOR_SUFFIX, &address, error));
    unlink(address.sun_path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && bind(fd, (const struct sockaddr *)&address, sizeof address) == 0 &&
        chmod(address.sun_path, mode) == 0 && listen(fd, SOMAXCONN) == 0)
        return watch(server, fd, on_connection) ? DCD_OK
                                                : fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    const dcd_code code = fail_errno(error, "cannot listen on %s", address.sun_path);
    close_fd(&fd);
    return code;
}

void descriptors_tick(descriptor_server *server, uint64_t now) {
    descriptor_socket *s, *next;
    DL_FOREACH_SAFE (server->sockets, s, next) {
        if (!s->accepted_ns && !uv_is_active((uv_handle_t *)&s->poll))
            uv_poll_start(&s->poll, UV_READABLE, on_connection);
        else if (s->accepted_ns && now - s->accepted_ns > PATIENCE_MS * NS_PER_MS)
            drop(s);
    }
}

void descriptors_close(descriptor_server *server) {
    descriptor_socket *s, *next;
    DL_FOREACH_SAFE (server->sockets, s, next) drop(s);
}
