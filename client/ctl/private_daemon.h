/* A daemon of one's own, in a temporary folder, which does not outlive the thread that started it.
 */
#ifndef DECODED_CTL_PRIVATE_DAEMON_H
#define DECODED_CTL_PRIVATE_DAEMON_H

#include "proto/wire/local.h"

#include <decoded/decoded.h>

typedef struct private_daemon {
    pid_t pid;
    char folder[80]; /* short enough for a socket's path */
    url_text url, stats_url;
} private_daemon;

/* Runs the `decoded` beside this program, with `flags` (which end with NULL) after its addresses,
 * and returns once it answers. It logs to this process's standard error. */
dcd_code private_daemon_start(private_daemon *daemon, const char *const *flags, dcd_error *error);
/* Ends it, waits for it and removes the folder. Safe in a signal handler. Says whether it was still
 * running and then exited with success. */
bool private_daemon_stop(private_daemon *daemon);

#endif
