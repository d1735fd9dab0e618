/* --metrics: /metrics, /healthz and /readyz.
 *
 * The listening socket is one of the keeper's records. A probe that comes between two engines thus
 * waits for the next, where a refusal might get the whole daemon killed. */
#ifndef DECODED_DAEMON_ADMIN_METRICS_H
#define DECODED_DAEMON_ADMIN_METRICS_H

#include "daemon/session/clients.h"

/* Does nothing without the flag, or once metrics_restore has run. */
dcd_code metrics_open(engine *e, dcd_error *error);
/* Takes `*fd` and leaves -1 there. */
dcd_code metrics_restore(engine *e, int *fd, dcd_error *error);

/* Clients are counted under their names. A name's counters outlive its clients, and only the first
 * few names get series of their own. */
void metrics_add_client(client *c);
void metrics_remove_client(const client *c);

#endif
