/* Launching the calls of several lanes as one. */
#ifndef DECODED_DAEMON_DEVICE_MERGED_PASS_H
#define DECODED_DAEMON_DEVICE_MERGED_PASS_H

#include "daemon/device/state.h"

/* Whether the lane can lead a pass over these weights. It gets the scratch memory for that. */
bool merge_reserve(scheduler *s, lane *l, const gemv_shape *shape);
void merge_launch(scheduler *s, lane *l, flight *f);
void merge_forget_lane(scheduler *s, lane *l);

#endif
