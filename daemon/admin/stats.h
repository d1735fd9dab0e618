/* The stats socket: what operators see, and what the administrator may do. */
#ifndef DECODED_DAEMON_ADMIN_STATS_H
#define DECODED_DAEMON_ADMIN_STATS_H

#include "daemon/admin/overview.h"

/* The stats transport's handler. Its context is an overview. */
void stats_receive(void *context, exchange *x, nng_msg *bytes);

#endif
