/* What can be known to keep an engine from starting, without opening a device or a socket. */
#ifndef DECODED_DAEMON_ADMIN_CHECKS_H
#define DECODED_DAEMON_ADMIN_CHECKS_H

#include "daemon/config.h"

/* bad_argument if a setting names a file or folder that cannot be used. */
dcd_code check_first_start(const config *settings, dcd_error *error);
dcd_code check_succession(const config *settings, const char *backend_name, dcd_error *error);

#endif
