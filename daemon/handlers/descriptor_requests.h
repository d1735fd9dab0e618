/* The requests of the descriptor socket: map, unmap, deposit and open_doorbell. */
#ifndef DECODED_DAEMON_HANDLERS_DESCRIPTOR_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_DESCRIPTOR_REQUESTS_H

#include "daemon/handlers/services.h"
#include "daemon/net/descriptors.h"

descriptor_handler handle_descriptor_request; /* its context is the services */

/* The descriptor that has this ticket, which is then the caller's. */
dcd_code deposit_take(client *c, uint64_t ticket, slab_mapping *memory, dcd_error *error);
void deposits_forget_client(client *c);

#endif
