/* Long work on the loop thread, done a little at a time so that it holds nobody up. */
#ifndef DECODED_DAEMON_SLICES_H
#define DECODED_DAEMON_SLICES_H

#include <stdbool.h>
#include <uv.h>

typedef enum step_result {
    STEP_MORE,
    STEP_BLOCKED, /* by other sliced work: try again in the next slice */
    STEP_LAST,
} step_result;

/* Set the first three fields. A step takes some microseconds. */
typedef struct sliced {
    step_result (*step)(void *context);
    void (*done)(void *context); /* may free this struct, or start it again */
    void *context;
    uv_idle_t turn;
} sliced;

/* Runs the first slice at once. If that was all, it returns true and `done` is not called. */
bool slices_start(sliced *work, uv_loop_t *loop);

#endif
