/* Whose turn it is. */
#ifndef DECODED_DAEMON_DEVICE_LANES_H
#define DECODED_DAEMON_DEVICE_LANES_H

#include "daemon/device/state.h"

/* A new job, or one that is back from its errand. */
void lane_enqueue(scheduler *s, job *j);
/* What an errand's thread does with a job, before it gives it back. */
void lane_run_errand(scheduler *s, job *j);
/* Each says whether anything happened. */
bool lanes_dispatch(scheduler *s, uint64_t now);
bool lanes_poll(scheduler *s, uint64_t now);

#endif
