#include "daemon/net/strangers.h"

#include "daemon/config.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <uthash.h>

enum {
    PATIENCE_MS = 10000,
    CROWD = 64, /* beyond which the oldest get less */
    CROWDED_PATIENCE_MS = 1000,
    MOST_STRANGERS = 1024, /* beyond which a new one pushes out the oldest */
    SHARE_OF_DESCRIPTORS = 16,
};

typedef struct stranger {
    nng_pipe pipe;
    peer who;
    uint64_t since_ns;
    bool expected;
    UT_hash_handle hh;
} stranger;

peer pipe_peer(nng_pipe pipe) {
    uint64_t uid, pid = 0;
    if (nng_pipe_get_uint64(pipe, NNG_OPT_IPC_PEER_UID, &uid) != 0)
        return (peer){.uid = REMOTE_UID};
    nng_pipe_get_uint64(pipe, NNG_OPT_IPC_PEER_PID, &pid);
    return (peer){true, (uid_t)uid, (pid_t)pid};
}

/* With the lock held. Closing a pipe calls back later, on another thread. */
static void send_away(strangers *s, stranger *one) {
    HASH_DEL(s->all, one); /* NOLINT(clang-analyzer-unix.Malloc): it loses track in uthash */
    nng_pipe_close(one->pipe);
    free(one);
}

void strangers_forget(strangers *s, nng_pipe pipe) {
    stranger *one;
    pthread_mutex_lock(&s->lock);
    HASH_FIND(hh, s->all, &pipe, sizeof pipe, one);
    if (one) HASH_DEL(s->all, one);
    pthread_mutex_unlock(&s->lock);
    free(one);
}

static void on_departure(nng_pipe pipe, nng_pipe_ev event, void *s) {
    (void)event;
    strangers_forget(s, pipe);
}

static void on_arrival(nng_pipe pipe, nng_pipe_ev event, void *context) {
    (void)event;
    strangers *s = context;
    stranger *one = malloc(sizeof *one);
    if (!one) {
        nng_pipe_close(pipe);
        return;
    }
    *one = (stranger){.pipe = pipe, .who = pipe_peer(pipe), .since_ns = now_ns()};
    pthread_mutex_lock(&s->lock);
    if (s->all && HASH_COUNT(s->all) >= s->most) send_away(s, s->all);
    HASH_ADD(hh, s->all, pipe, sizeof pipe, one);
    pthread_mutex_unlock(&s->lock);
}

void strangers_watch(strangers *s, nng_socket socket) {
    struct rlimit limit = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &limit);
    const rlim_t share = limit.rlim_cur / SHARE_OF_DESCRIPTORS;
    *s = (strangers){.most = share < MOST_STRANGERS ? (unsigned)share : MOST_STRANGERS,
                     .lock = PTHREAD_MUTEX_INITIALIZER};
    nng_pipe_notify(socket, NNG_PIPE_EV_ADD_PRE, on_arrival, s);
    nng_pipe_notify(socket, NNG_PIPE_EV_REM_POST, on_departure, s);
}

bool strangers_expect(strangers *s, peer who) {
    pthread_mutex_lock(&s->lock);
    stranger *one = who.local ? s->all : NULL;
    while (one && (one->expected || one->who.uid != who.uid || one->who.pid != who.pid))
        one = one->hh.next;
    if (one) one->expected = true;
    pthread_mutex_unlock(&s->lock);
    return one != NULL;
}

void strangers_tick(strangers *s, uint64_t now) {
    stranger *one, *next;
    pthread_mutex_lock(&s->lock);
    HASH_ITER (hh, s->all, one, next) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track in uthash */
        const uint64_t patience_ms = HASH_COUNT(s->all) > CROWD ? CROWDED_PATIENCE_MS : PATIENCE_MS;
        if (one->expected) one->since_ns = now;
        one->expected = false;
        if (now > one->since_ns + patience_ms * NS_PER_MS) send_away(s, one);
    }
    pthread_mutex_unlock(&s->lock);
}
