/* Just enough HTTP for Prometheus and health probes: one GET or HEAD a connection, answered on the
 * loop. nng's server bounds neither its connections nor their headers, and this port asks for no
 * token, so it could be made to use up the daemon's descriptors. */
#ifndef DECODED_DAEMON_NET_HTTP_H
#define DECODED_DAEMON_NET_HTTP_H

#include "proto/error.h"

#include <stdio.h>
#include <uv.h>

typedef enum http_status {
    HTTP_OK,
    HTTP_BAD_REQUEST,
    HTTP_NOT_FOUND,
    HTTP_BAD_METHOD,
    HTTP_UNAVAILABLE
} http_status;

/* Writes the page at `path`, which has no query, as plain text. */
typedef http_status http_handler(void *context, const char *path, FILE *body);

typedef struct http_server {
    uv_tcp_t listener;
    http_handler *handler;
    void *context;
    struct http_connection *connections; /* oldest first */
    int count;
} http_server;

/* A listening socket at HOST:PORT. */
dcd_code http_bind(const char *address, int *fd, dcd_error *error);
/* Takes `fd`. */
dcd_code http_serve(http_server *server, uv_loop_t *loop, int fd, http_handler *handler,
                    void *context, dcd_error *error);
int http_port(const http_server *server);
/* Does nothing to a zeroed server. */
void http_close(http_server *server);

#endif
