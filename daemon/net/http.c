#include "daemon/net/http.h"

#include "daemon/config.h"

#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

/* A new connection pushes out the oldest, so idle ones can neither pile up nor shut others out. */
enum { MAX_CONNECTIONS = 64, MAX_REQUEST_BYTES = 8192, BACKLOG = 128 };

typedef struct http_connection {
    uv_tcp_t stream;
    uv_write_t write;
    http_server *server;
    char request[MAX_REQUEST_BYTES + 1], head[256];
    size_t received;
    char *body;
    struct http_connection *prev, *next;
} http_connection;

static const char *const status_lines[] = {
    [HTTP_OK] = "200 OK",
    [HTTP_BAD_REQUEST] = "400 Bad Request",
    [HTTP_NOT_FOUND] = "404 Not Found",
    [HTTP_BAD_METHOD] = "405 Method Not Allowed\r\nAllow: GET, HEAD",
    [HTTP_UNAVAILABLE] = "503 Service Unavailable",
};

static void free_connection(uv_handle_t *stream) {
    http_connection *c = stream->data;
    free(c->body);
    free(c);
}

static void drop(http_connection *c) {
    if (uv_is_closing((uv_handle_t *)&c->stream)) return;
    DL_DELETE(c->server->connections, c);
    c->server->count--;
    uv_close((uv_handle_t *)&c->stream, free_connection);
}

static void on_written(uv_write_t *write, int status) {
    (void)status;
    drop(write->handle->data);
}

static http_status route(http_connection *c, FILE *body) {
    char *path = strchr(c->request, ' ');
    if (!path || path[1] != '/') return HTTP_BAD_REQUEST;
    *path++ = '\0';
    path[strcspn(path, "? \r\n")] = '\0';
    if (strcmp(c->request, "GET") != 0 && strcmp(c->request, "HEAD") != 0) return HTTP_BAD_METHOD;
    return c->server->handler(c->server->context, path, body);
}

static bool respond(http_connection *c, bool whole) {
    size_t size = 0;
    FILE *body = open_memstream(&c->body, &size);
    if (!body) return false;
    const bool head_only = strncmp(c->request, "HEAD ", strlen("HEAD ")) == 0;
    const http_status status = whole ? route(c, body) : HTTP_BAD_REQUEST;
    const bool failed = ferror(body);
    if (fclose(body) != 0 || failed) return false;
    const int length = snprintf(c->head, sizeof c->head,
                                "HTTP/1.1 %s\r\nContent-Length: %zu\r\nConnection: close\r\n"
                                "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n",
                                status_lines[status], size);
    const uv_buf_t parts[] = {{c->head, (size_t)length}, {c->body, size}};
    return uv_write(&c->write, (uv_stream_t *)&c->stream, parts, head_only ? 1 : 2, on_written) ==
           0;
}

static void lend_room(uv_handle_t *stream, size_t suggested, uv_buf_t *room) {
    (void)suggested;
    http_connection *c = stream->data;
    *room = (uv_buf_t){c->request + c->received, MAX_REQUEST_BYTES - c->received};
}

static void on_read(uv_stream_t *stream, ssize_t count, const uv_buf_t *room) {
    (void)room;
    http_connection *c = stream->data;
    if (count < 0) {
        drop(c);
        return;
    }
    c->received += (size_t)count;
    const bool whole = strstr(c->request, "\r\n\r\n") || strstr(c->request, "\n\n");
    if (!whole && c->received < MAX_REQUEST_BYTES) return;
    uv_read_stop(stream);
    if (!respond(c, whole)) drop(c);
}

static void on_connection(uv_stream_t *listener, int status) {
    http_server *server = listener->data;
    http_connection *c = status == 0 ? calloc(1, sizeof *c) : NULL;
    if (!c) return;
    if (server->count == MAX_CONNECTIONS) drop(server->connections);
    uv_tcp_init(listener->loop, &c->stream);
    c->stream.data = c;
    c->server = server;
    DL_APPEND(server->connections, c);
    server->count++;
    uv_stream_t *stream = (uv_stream_t *)&c->stream;
    if (uv_accept(listener, stream) != 0 || uv_read_start(stream, lend_room, on_read) != 0) drop(c);
}

static dcd_code bind_to(const struct addrinfo *place, const char *address, int *fd,
                        dcd_error *error) {
    const int yes = 1;
    *fd = socket(place->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*fd >= 0 && setsockopt(*fd, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0 &&
        bind(*fd, place->ai_addr, place->ai_addrlen) == 0 && listen(*fd, BACKLOG) == 0)
        return DCD_OK;
    const dcd_code code = fail_errno(error, "cannot serve metrics on %s", address);
    close_fd(fd);
    return code;
}

dcd_code http_bind(const char *address, int *fd, dcd_error *error) {
    host_and_port parts;
    TRY(split_address(address, &parts, error));
    const struct addrinfo hints = {.ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM};
    struct addrinfo *places;
    const int status = getaddrinfo(parts.host[0] ? parts.host : NULL, parts.port, &hints, &places);
    if (status != 0)
        return fail(error, DCD_IO, "cannot serve metrics on %s: %s", address, gai_strerror(status));
    const dcd_code code = bind_to(places, address, fd, error);
    freeaddrinfo(places);
    return code;
}

dcd_code http_serve(http_server *server, uv_loop_t *loop, int fd, http_handler *handler,
                    void *context, dcd_error *error) {
    *server = (http_server){.handler = handler, .context = context};
    uv_tcp_init(loop, &server->listener);
    server->listener.data = server;
    int status = uv_tcp_open(&server->listener, fd);
    if (status == 0) status = uv_listen((uv_stream_t *)&server->listener, BACKLOG, on_connection);
    if (status == 0) return DCD_OK;
    return fail(error, DCD_IO, "cannot serve metrics: %s", uv_strerror(status));
}

int http_port(const http_server *server) {
    struct sockaddr_in6 address = {0}; /* both families keep the port in the same place */
    int size = sizeof address;
    uv_tcp_getsockname(&server->listener, (struct sockaddr *)&address, &size);
    return ntohs(address.sin6_port);
}

void http_close(http_server *server) {
    if (!server->handler) return;
    while (server->connections) drop(server->connections);
    uv_close((uv_handle_t *)&server->listener, NULL);
}
