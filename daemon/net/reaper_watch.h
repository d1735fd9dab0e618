/* nng frees closed connections on one thread, which can get stuck (see proto/nng_streams.c). Every
 * later connection would then keep its descriptor and seem open for good. */
#ifndef DECODED_DAEMON_NET_REAPER_WATCH_H
#define DECODED_DAEMON_NET_REAPER_WATCH_H

#include <stdatomic.h>
#include <stdbool.h>
#include <uv.h>

enum { REAPER_PROBE_TICKS = 10, REAPER_STUCK_TICKS = 60 };

typedef struct reaper_watch {
    uv_work_t probe;
    bool probing;
    atomic_bool queued; /* behind other work, which says nothing about nng */
    int ticks;          /* since the last probe began */
} reaper_watch;

/* Call it on every tick, with a watch that began as zeros. True while that thread is stuck. */
bool reaper_watch_tick(reaper_watch *watch, uv_loop_t *loop);

#endif
