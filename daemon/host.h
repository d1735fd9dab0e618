/* What the machine allows this process. */
#ifndef DECODED_DAEMON_HOST_H
#define DECODED_DAEMON_HOST_H

#include "proto/error.h"

#include <sys/types.h>

/* Refuses a new descriptor that would leave too few for clients to connect and be told so. */
dcd_code admit_fd(int fd, dcd_error *error);
/* Root, or the daemon's own user. */
bool is_administrator(uid_t uid);

#endif
