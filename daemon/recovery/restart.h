/* A restart that is asked for. A successor that cannot start would interrupt every client, so the
 * program on disk first checks itself, while this engine goes on serving. */
#ifndef DECODED_DAEMON_RECOVERY_RESTART_H
#define DECODED_DAEMON_RECOVERY_RESTART_H

#include "daemon/config.h"

/* With this in its environment the program only checks that it could take over from an engine on
 * the back end that the value names. It exits with 0, or logs the cause. An old engine asks a newer
 * program, so this can never change. */
#define CHECK_VARIABLE "DECODED_CHECK_SUCCESSOR"

/* The program on disk, while it checks that it could take over. Begins as zeros. */
typedef struct restart_check {
    const config *settings;
    pid_t pid; /* 0 if none runs */
    int log;
    uint64_t ends_ns;
} restart_check;

/* `backend_name` is of the back end that runs now. */
dcd_code restart_check_begin(restart_check *check, const config *settings, const char *backend_name,
                             dcd_error *error);
/* True, once, when the check has ended, with its verdict in `*code`. One that is no longer `wanted`
 * ends at once, and passes. */
bool restart_check_ended(restart_check *check, bool wanted, uint64_t now, dcd_code *code,
                         dcd_error *error);

#endif
