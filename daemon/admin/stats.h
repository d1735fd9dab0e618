/* The stats socket: what operators see, and what the administrator may do. */
#ifndef DECODED_DAEMON_ADMIN_STATS_H
#define DECODED_DAEMON_ADMIN_STATS_H

#include "daemon/engine.h"

/* The stats transport's handler. */
void stats_receive(void *context, exchange *x, nng_msg *bytes);

#endif
