/* The gate that every message of the request sockets passes: a `hello` makes or resumes a client,
 * and anything else must name one and goes to its queue. */
#ifndef DECODED_DAEMON_SESSION_GATE_H
#define DECODED_DAEMON_SESSION_GATE_H

#include "daemon/session/clients.h"

typedef struct gate {
    client_table *clients;
    const credentials *credentials;
    /* For `receive`, which has no number. On DCD_OK the exchange is dealt with. */
    dcd_code (*receive)(client *c, exchange *x, const wire_value *message, dcd_error *error);
    bool shut; /* the daemon is stopping */
} gate;

void gate_receive(const gate *g, exchange *x, nng_msg *bytes);

/* The fields that a hello and the stats share: the device, the epoch and the limits. */
void describe_daemon(const heap *h, wire_writer *reply);

#endif
