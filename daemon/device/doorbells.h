/* The daemon's side of the doorbell pages. */
#ifndef DECODED_DAEMON_DEVICE_DOORBELLS_H
#define DECODED_DAEMON_DEVICE_DOORBELLS_H

#include "daemon/device/state.h"

void doorbell_add(scheduler *s, lane *l, doorbell *d);
void doorbell_remove(scheduler *s, lane *l, doorbell *d);
/* The new rings, as a utlist list. */
job *doorbells_poll(scheduler *s, uint64_t now);
/* Finds the step of a ring whose turn has come. */
dcd_code doorbell_resolve(job *ring);
void doorbell_start(const job *ring);
void doorbell_answer(scheduler *s, doorbell *d);
void doorbell_woken(scheduler *s, doorbell *d, uint64_t now);
/* Tells every client that it must wake us. False if one has rung meanwhile. `*polled` gets the
 * list of those that a GPU stream rings, which cannot wake anyone. */
bool doorbells_sleep(scheduler *s, doorbell **polled);
bool doorbells_rang(scheduler *s, doorbell *polled);

#endif
