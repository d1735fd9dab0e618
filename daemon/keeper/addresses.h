/* The keeper's hold on the daemon's addresses. Between two engines nobody listens on them, so
 * without it a second daemon could take them. */
#ifndef DECODED_DAEMON_KEEPER_ADDRESSES_H
#define DECODED_DAEMON_KEEPER_ADDRESSES_H

#include "daemon/config.h"

typedef struct addresses {
    struct {
        const char *url;
        int lock; /* or -1 */
    } held[2 * MAX_LISTENERS];
    int count;
} addresses;

/* Fails if another daemon has one of them. Release them in any case. */
dcd_code addresses_claim(addresses *claimed, const config *settings, dcd_error *error);
/* `served`: the sockets there are this daemon's, and a killed engine may have left them behind. */
void addresses_release(addresses *claimed, bool served);

#endif
