#include "daemon/workers.h"

#include <stdatomic.h>
#include <stddef.h>

enum { MAX_WORKERS = 1024 }; /* libuv's own limit */

static _Atomic uint64_t ticks = 1, busy_since[MAX_WORKERS]; /* 0 while it is idle */
static atomic_int worker_count;
static _Thread_local _Atomic uint64_t *own;

void worker_begin(void) {
    if (!own) own = &busy_since[worker_count++];
    *own = ticks;
}

void worker_end(void) { *own = 0; }

uint64_t workers_tick(void) {
    const uint64_t now = ++ticks;
    uint64_t longest = 0;
    for (int i = 0; i < worker_count; i++) {
        const uint64_t since = busy_since[i];
        if (since && now - since > longest) longest = now - since;
    }
    return longest;
}
