/* Strangers: a socket's connections over which nobody has yet shown who they are. Each holds a
 * descriptor and perhaps most of a message, so they are few and do not stay. */
#ifndef DECODED_DAEMON_NET_STRANGERS_H
#define DECODED_DAEMON_NET_STRANGERS_H

#include <nng/nng.h>
#include <pthread.h>
#include <sys/types.h>

#define REMOTE_UID ((uid_t)-1)

typedef struct peer {
    bool local;
    uid_t uid; /* REMOTE_UID unless local */
    pid_t pid; /* 0 if unknown, as in another PID namespace */
} peer;

peer pipe_peer(nng_pipe pipe);

typedef struct strangers {
    unsigned most;
    pthread_mutex_t lock;
    struct stranger *all; /* a uthash table, oldest first; under the lock */
} strangers;

/* Before the socket listens. It empties as the socket closes. */
void strangers_watch(strangers *s, nng_socket socket);
/* The connection is a stranger no more. */
void strangers_forget(strangers *s, nng_pipe pipe);
/* Whether that local process has a stranger that nobody else expects, as it has once nng has
 * redialled for it in silence. If so, the next tick spares it. */
bool strangers_expect(strangers *s, peer who);
/* Closes those that have had their time. */
void strangers_tick(strangers *s, uint64_t now);

#endif
