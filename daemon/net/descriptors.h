/* The unix socket beside each ipc:// listener, which passes descriptors since nng cannot. A
 * connection carries one request and its reply, and neither ever waits for the device. */
#ifndef DECODED_DAEMON_NET_DESCRIPTORS_H
#define DECODED_DAEMON_NET_DESCRIPTORS_H

#include "daemon/engine.h"

/* Only once the engine holds `url` itself, since it replaces a socket that is in the way. */
dcd_code descriptors_listen(engine *e, const char *url, dcd_error *error);
/* Drops connections that have been silent too long, and accepts again after a shortage. */
void descriptors_tick(engine *e, uint64_t now);
void descriptors_close(engine *e);

#endif
