/* The engine: the process that owns the device and serves the sockets. It wires the daemon's
 * folders together, and no module in them knows it.
 *
 * All but daemon/device belongs to the loop thread, which never calls the driver: launches go to
 * the device thread as jobs, and memory is made and released on libuv's workers. */
#ifndef DECODED_DAEMON_ENGINE_H
#define DECODED_DAEMON_ENGINE_H

#include "daemon/config.h"

/* Returns the engine's exit status. */
int engine_run(const config *settings, int keeper_link);

#endif
