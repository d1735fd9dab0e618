/* The end of a job. */
#ifndef DECODED_DAEMON_DEVICE_FINISH_H
#define DECODED_DAEMON_DEVICE_FINISH_H

#include "daemon/device/state.h"

/* Counts it, and hands it back to the loop thread or answers its doorbell. */
void job_finish(scheduler *s, job *j);

#endif
