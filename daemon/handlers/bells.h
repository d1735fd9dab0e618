/* Doorbells, on the loop's side: their pages, their sockets and their records. The device thread
 * does the listening. */
#ifndef DECODED_DAEMON_HANDLERS_BELLS_H
#define DECODED_DAEMON_HANDLERS_BELLS_H

#include "daemon/handlers/services.h"

request_handler handle_doorbell, handle_close_doorbell;

/* The page and the client's end of the wake socket, which the caller must close. Works once. */
dcd_code bell_hand_out(client *c, uint64_t handle, int fds[MAX_PASSED_FDS], dcd_error *error);

/* Once the client's lane is closed. */
void bells_forget_client(const services *s, client *c);

record_reader bell_restore; /* of the services */
/* Only now are the restored ones listened to, since a waiting ring may name any step. */
void bells_end_restore(const services *s);

#endif
