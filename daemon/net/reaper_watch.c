#include "daemon/net/reaper_watch.h"

#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>

/* Closing a socket waits until the reaper has freed its connection. */
static void open_and_close(uv_work_t *probe) {
    ((reaper_watch *)probe->data)->queued = false;
    static const char url[] = "inproc://reaper-watch";
    nng_socket near = NNG_SOCKET_INITIALIZER, far = NNG_SOCKET_INITIALIZER;
    if (nng_pair0_open(&far) == 0 && nng_listen(far, url, NULL, 0) == 0 &&
        nng_pair0_open(&near) == 0)
        nng_dial(near, url, NULL, 0);
    nng_close(near);
    nng_close(far);
}

static void on_closed(uv_work_t *probe, int status) {
    (void)status;
    ((reaper_watch *)probe->data)->probing = false;
}

bool reaper_watch_tick(reaper_watch *watch, uv_loop_t *loop) {
    if (!watch->probing || !watch->queued) watch->ticks++;
    if (!watch->probing && watch->ticks >= REAPER_PROBE_TICKS) {
        watch->ticks = 0;
        watch->queued = true;
        watch->probe.data = watch;
        watch->probing = uv_queue_work(loop, &watch->probe, open_and_close, on_closed) == 0;
    }
    return watch->ticks >= REAPER_STUCK_TICKS;
}
