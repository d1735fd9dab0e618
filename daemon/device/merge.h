/* Which clients' GEMV calls share one pass over published weights. */
#ifndef DECODED_DAEMON_DEVICE_MERGE_H
#define DECODED_DAEMON_DEVICE_MERGE_H

#include "daemon/device/state.h"

/* Whether the job at the head of the lane should wait, so as to share a pass over its weights. */
bool merge_holds(const scheduler *s, const lane *l, uint64_t now);
/* Moves the jobs that can share the flight's pass from their lanes' queues into it. */
void merge_gather(scheduler *s, flight *f);
void merge_note_finished(scheduler *s, const flight *f, uint64_t now);

#endif
