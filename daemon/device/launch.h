/* Putting one job on its lane's stream, and reading what became of it. */
#ifndef DECODED_DAEMON_DEVICE_LAUNCH_H
#define DECODED_DAEMON_DEVICE_LAUNCH_H

#include "daemon/device/state.h"

dcd_code launch_copies(scheduler *s, lane *l, copy_list copies, dcd_error *error);
/* These enqueue the flight's work and its signal. A job that fails to launch holds its error. */
void launch_job(scheduler *s, lane *l, flight *f);
void launch_signal(scheduler *s, lane *l, flight *f);
/* The whole of a job that has a `profile` and is built, with nothing else in flight. It blocks. */
dcd_code launch_profiled(scheduler *s, job *j);
/* Once the flight is done: the first fault that it reported becomes the job's error. */
void read_faults(lane *l, flight *f, job *j);

#endif
