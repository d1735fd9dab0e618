/* What can be known to keep an engine from starting, without opening a device or a socket. */
#ifndef DECODED_DAEMON_ADMIN_CHECKS_H
#define DECODED_DAEMON_ADMIN_CHECKS_H

#include "daemon/config.h"

/* With this in its environment the program only checks that it could take over from an engine on
 * the back end that the value names. It exits with 0, or logs the cause. An old engine asks a newer
 * program, so this can never change. */
#define CHECK_VARIABLE "DECODED_CHECK_SUCCESSOR"

/* bad_argument if a setting names a file or folder that cannot be used. */
dcd_code check_first_start(const config *settings, dcd_error *error);
dcd_code check_succession(const config *settings, const char *backend_name, dcd_error *error);

#endif
