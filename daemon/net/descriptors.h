/* The unix socket beside each ipc:// listener, which passes descriptors since nng cannot. A
 * connection carries one request and its reply, and neither ever waits for the device. */
#ifndef DECODED_DAEMON_NET_DESCRIPTORS_H
#define DECODED_DAEMON_NET_DESCRIPTORS_H

#include "proto/wire/local.h"
#include "proto/wire/wire.h"

#include <uv.h>

/* One request. Descriptors that are left in `received` or put in `sent` are closed afterwards. */
typedef struct passing {
    const wire_value *fields;
    wire_writer reply;
    int received[MAX_PASSED_FDS], sent[MAX_PASSED_FDS];
} passing;

typedef dcd_code descriptor_handler(void *context, passing *p, dcd_error *error);

/* Set the first three fields, and leave the rest zero. */
typedef struct descriptor_server {
    uv_loop_t *loop;
    descriptor_handler *handler;
    void *context;
    struct descriptor_socket *sockets;
    int connections;
} descriptor_server;

/* Only once the engine holds `url` itself, since it replaces a socket that is in the way. */
dcd_code descriptors_listen(descriptor_server *server, const char *url, mode_t mode,
                            dcd_error *error);
/* Drops connections that have been silent too long, and accepts again after a shortage. */
void descriptors_tick(descriptor_server *server, uint64_t now);
void descriptors_close(descriptor_server *server);

#endif
