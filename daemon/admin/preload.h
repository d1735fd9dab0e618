/* --load: runs `decodectl load` on each checkpoint in turn, so that the engine itself parses no
 * file. The ledger counts those that are done, and a later engine goes on from there. */
#ifndef DECODED_DAEMON_ADMIN_PRELOAD_H
#define DECODED_DAEMON_ADMIN_PRELOAD_H

#include "daemon/engine.h"

bool preload_done(const engine *e);
/* Starts the next loader, or looks whether the running one has ended. Never blocks. */
dcd_code preload_continue(engine *e, dcd_error *error);
void preload_cancel(engine *e);

#endif
