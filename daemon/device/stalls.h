/* How long work may take before the device counts as stuck. Others' progress says nothing of a
 * launch, so each has its own time. */
#ifndef DECODED_DAEMON_DEVICE_STALLS_H
#define DECODED_DAEMON_DEVICE_STALLS_H

#include "daemon/device/state.h"

void stalls_note_launch(scheduler *s, flight *f);
void stalls_note_landing(scheduler *s, const flight *f);
/* For a lane that has a new oldest flight. */
void stalls_note_oldest(const scheduler *s, lane *l, uint64_t now);
void stalls_note_errand(const scheduler *s, lane *l, uint64_t now);
/* When the first launch or errand must have ended, if the device works; `now` if there is none. */
uint64_t stalls_due_ns(scheduler *s, uint64_t now);

#endif
