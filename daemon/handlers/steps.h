/* Prepared steps, on the loop's side: what they pin, and their records. */
#ifndef DECODED_DAEMON_HANDLERS_STEPS_H
#define DECODED_DAEMON_HANDLERS_STEPS_H

#include "daemon/handlers/services.h"

request_handler handle_prepare, handle_release;

/* The step that the request's `step` field names. It stays while the request runs, since releasing
 * it is a barrier. */
dcd_code request_step(const request *r, step **found, dcd_error *error);
uint64_t steps_count(const client *c);

/* Once the client's lane is closed. */
void steps_forget_client(const services *s, client *c);

record_reader step_restore; /* of the services */

#endif
