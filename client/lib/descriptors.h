/* One question on the descriptor socket, which carries what nng cannot. */
#ifndef DECODED_CLIENT_DESCRIPTORS_H
#define DECODED_CLIENT_DESCRIPTORS_H

#include "client/lib/client.h"

/* Opening a doorbell and importing a descriptor take a request on each socket. An engine that
 * starts between the two knows nothing of the first, and answers bad_handle. */
enum { TWO_PART_ATTEMPTS = 4 };

typedef struct descriptor_exchange {
    wire_writer message;
    wire_message reply;
    int fds[MAX_PASSED_FDS]; /* that came with the reply; set one to -1 to keep it open */
    char reply_bytes[DESCRIPTOR_MESSAGE_BYTES];
} descriptor_exchange;

/* Starts a message that the caller adds its fields to. */
void descriptors_begin(dcd_client *client, const char *type, descriptor_exchange *exchange);
/* Sends it with `fd` unless that is negative, and needs `expected` descriptors in the reply. */
dcd_code descriptors_ask(dcd_client *client, descriptor_exchange *exchange, int fd, int expected,
                         dcd_error *error);
void descriptors_end(descriptor_exchange *exchange);

/* `unsupported` unless the daemon offers the feature to this client. */
dcd_code require_feature(dcd_client *client, const char *feature, dcd_error *error);

/* A shared mapping that a forked child does not inherit, and so cannot keep alive. */
dcd_code map_shared(int fd, size_t size, bool writable, void **address, dcd_error *error);

#endif
