/* The table of requests, and the life of what their handlers keep for a client. */
#ifndef DECODED_DAEMON_HANDLERS_HANDLERS_H
#define DECODED_DAEMON_HANDLERS_HANDLERS_H

#include "daemon/handlers/services.h"

extern const request_type request_types[];

/* These four follow a client's client_events. */
bool holdings_create(client *c);
void holdings_interrupt(const services *s, client *c);
void holdings_release(const services *s, client *c);
void holdings_destroy(client *c);

#endif
