/* Prepared steps, on the loop's side: what they pin, and their records. */
#ifndef DECODED_DAEMON_HANDLERS_STEPS_H
#define DECODED_DAEMON_HANDLERS_STEPS_H

#include "daemon/handlers/services.h"

request_handler handle_prepare, handle_release;

/* Gives the request's job the step and the sizes that the request names. The step stays while the
 * request runs, since releasing it is a barrier. */
dcd_code request_run(request *r, dcd_error *error);
uint64_t steps_count(const client *c);

/* Once the client's lane is closed. */
void steps_forget_client(const services *s, client *c);

record_reader step_restore; /* of the services */

#endif
