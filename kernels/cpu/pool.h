/* The threads that all streams share to run a kernel's items side by side. */
#ifndef DECODED_KERNELS_CPU_POOL_H
#define DECODED_KERNELS_CPU_POOL_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

typedef void item_function(const void *context, int64_t item);

/* Calls `run` once for each item from 0 to `count` - 1, on any threads and in any order, and
 * returns when all are done. Threads take `grain` items at a time. Any thread may call it. */
void parallel_for(int64_t count, int64_t grain, item_function *run, const void *context);

/* The processors that this process may use. */
int processor_count(void);

/* A joinable thread that takes none of the process's signals. */
bool start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

#endif
