/* Doorbells, on the loop's side: their pages, their sockets and their records. The device thread
 * does the listening. */
#ifndef DECODED_DAEMON_HANDLERS_BELLS_H
#define DECODED_DAEMON_HANDLERS_BELLS_H

#include "daemon/session/clients.h"

/* The page and the client's end of the wake socket, which the caller must close. Works once. */
dcd_code bell_hand_out(client *c, uint64_t handle, int fds[MAX_PASSED_FDS], dcd_error *error);

/* Once the client's lane is closed. */
void bells_forget_client(client *c);

/* Takes the descriptors that it keeps and leaves -1 there. */
dcd_code bell_restore(engine *e, uint64_t id, const wire_value *record, int fds[MAX_PASSED_FDS],
                      dcd_error *error);
/* Only now are the restored ones listened to, since a waiting ring may name any step. */
void bells_end_restore(engine *e);

#endif
