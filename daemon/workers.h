/* A watch over libuv's workers, which call the driver to make and release memory. One that never
 * comes back would hold up its client for good, and four would hold up every allocation. */
#ifndef DECODED_DAEMON_WORKERS_H
#define DECODED_DAEMON_WORKERS_H

#include <stdint.h>

/* On a worker, around its work. */
void worker_begin(void);
void worker_end(void);

/* On the loop. Returns for how many of these calls the slowest worker has been at one piece of
 * work. */
uint64_t workers_tick(void);

#endif
