/* What the daemon and a client on the same machine agree on: where the sockets are by default, and
 * how descriptors pass between them. */
#ifndef DECODED_PROTO_WIRE_LOCAL_H
#define DECODED_PROTO_WIRE_LOCAL_H

#include "proto/error.h"

#include <limits.h>
#include <sys/types.h>
#include <sys/un.h>

#define IPC_SCHEME "ipc://"
#define DESCRIPTOR_SUFFIX ".fd"
#define STATS_SUFFIX ".stats"
#define SYSTEM_URL IPC_SCHEME "/run/decoded/0/decoded.sock"

enum { MAX_PASSED_FDS = 2, DESCRIPTOR_MESSAGE_BYTES = 2048 };

typedef struct url_text {
    char text[512];
} url_text;

/* The path of an ipc:// URL; NULL for any other. */
const char *ipc_path(const char *url);

/* Where this user's daemon listens by default. Its folder lies in a place that others can write to,
 * so it is `denied` unless this user owns it and nobody else can enter. */
dcd_code user_url(bool create_folder, url_text *url, dcd_error *error);
/* $DECODED_URL, else the first of user_url and SYSTEM_URL whose socket exists, else user_url. */
dcd_code default_url(url_text *url, dcd_error *error);

/* The address of the socket whose path is that of the ipc:// `url` with `suffix` added. */
dcd_code unix_address(const char *url, const char *suffix, struct sockaddr_un *address,
                      dcd_error *error);

/* sendmsg and recvmsg with SCM_RIGHTS: they return what those do, retry on EINTR and raise no
 * SIGPIPE. Received descriptors are close-on-exec and unused entries are -1. If descriptors were
 * dropped for lack of room, the rest are closed and errno is EMFILE. */
ssize_t send_with_fds(int socket, const void *data, size_t size, const int *fds, int count);
ssize_t receive_with_fds(int socket, void *data, size_t size, int fds[MAX_PASSED_FDS]);

/* The path of the program `name` in this program's own folder. */
dcd_code sibling_program(const char *name, char path[PATH_MAX], dcd_error *error);

/* Closes `*fd` unless it is negative, and sets it to -1. */
void close_fd(int *fd);

/* Whether this thread may poll. With fewer than four cores it would take one that others need. */
bool has_cores_to_spin(void);

/* CLOCK_MONOTONIC */
uint64_t now_ns(void);

#endif
