/* The device thread, as the loop thread sees it.
 *
 * Each client has a lane: a stream and a queue of jobs, which start in the order of their
 * submission. From scheduler_submit until scheduler_collect returns it, a job belongs to the device
 * thread. None of these functions calls the driver or waits for the GPU, except the first two. */
#ifndef DECODED_DAEMON_DEVICE_SCHEDULER_H
#define DECODED_DAEMON_DEVICE_SCHEDULER_H

#include "daemon/device/job.h"
#include "daemon/device/loss.h"
#include "daemon/device/setup.h"

dcd_code scheduler_start(const scheduler_setup *setup, scheduler **started, dcd_error *error);
void scheduler_stop(scheduler *s); /* once every lane is closed */

/* No other open lane may have `slot`. NULL if memory ran out. */
lane *lane_create(scheduler *s, int slot, int weight, usage *counters);

void scheduler_submit(scheduler *s, job *j);
job *scheduler_collect(scheduler *s); /* a utlist list, oldest first */

/* From now on doorbells are left to ring for the next engine. */
void scheduler_drain(scheduler *s);
bool scheduler_drained(const scheduler *s);

/* How long the device thread has been late with a sign of progress; 0 while all is well. */
uint64_t scheduler_overdue_ns(const scheduler *s, uint64_t now);

#endif
