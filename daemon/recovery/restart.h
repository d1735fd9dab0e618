/* A restart that is asked for. A successor that cannot start would cost all memory, so the program
 * on disk first checks itself (checks.h), while this engine goes on serving. */
#ifndef DECODED_DAEMON_RECOVERY_RESTART_H
#define DECODED_DAEMON_RECOVERY_RESTART_H

#include "daemon/engine.h"

/* On DCD_OK `asker`, which may be NULL, is answered: once the engine drains, or with the cause. */
dcd_code restart_begin(engine *e, exchange *asker, dcd_error *error);
/* Looks whether the check has ended. */
void restart_tick(engine *e, uint64_t now);

#endif
