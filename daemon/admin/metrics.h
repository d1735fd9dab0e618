/* --metrics: /metrics, /healthz and /readyz.
 *
 * The listening socket is one of the keeper's records. A probe that comes between two engines thus
 * waits for the next, where a refusal might get the whole daemon killed. */
#ifndef DECODED_DAEMON_ADMIN_METRICS_H
#define DECODED_DAEMON_ADMIN_METRICS_H

#include "daemon/admin/overview.h"
#include "daemon/net/http.h"

/* Set the first two fields, and leave the rest zero. */
typedef struct metrics {
    const overview *view;
    uv_loop_t *loop;
    http_server http;
} metrics;

/* Does nothing without the flag, or once metrics_restore has run. */
dcd_code metrics_open(metrics *m, dcd_error *error);
record_reader metrics_restore; /* of the metrics */

/* Clients are counted under their names. A name's counters outlive its clients, and only the first
 * few names get series of their own. */
void metrics_add_client(const client *c);
void metrics_remove_client(const client *c);

#endif
