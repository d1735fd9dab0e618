/* The keeper: a small parent with no GPU context. It holds every slab's descriptor and the engine's
 * records, and hands them to a new engine when the last one ends. */
#ifndef DECODED_DAEMON_KEEPER_KEEPER_H
#define DECODED_DAEMON_KEEPER_KEEPER_H

#include "daemon/config.h"
#include "daemon/keeper/link.h"

/* Returns the daemon's exit status. */
int keeper_run(const config *settings);

#endif
