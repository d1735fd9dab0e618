/* What a lane needs before a job can launch: its stream, a workspace that is large enough, and a
 * graph for each step and size. Graphs hold the workspace's address, so all of them go when it is
 * replaced, and each is compiled again when it next runs. */
#ifndef DECODED_DAEMON_DEVICE_BUILDS_H
#define DECODED_DAEMON_DEVICE_BUILDS_H

#include "daemon/device/state.h"

/* For JOB_RUN, on the device thread. Sets `j->ready` unless the job needs `build_for` first. */
dcd_code build_find(scheduler *s, job *j);
/* Where a step runs, and the host's view of its fault words. */
launch_site build_site(const scheduler *s, const step *st, lane *l);
uint64_t *build_faults(const step *st, const lane *l);

/* These are slow, and for a lane with nothing in flight. */

/* For JOB_RUN and JOB_ADD_STEP. */
dcd_code build_for(scheduler *s, job *j);
void build_remove_step(scheduler *s, lane *l, step *st);
void build_close_lane(scheduler *s, lane *l);

#endif
