/* What an engine that has drained leaves to the next one, in each client's record: the replies that
 * may still be on their way, and since when the work that did not start has waited. */
#ifndef DECODED_DAEMON_RECOVERY_HANDOVER_H
#define DECODED_DAEMON_RECOVERY_HANDOVER_H

#include "daemon/session/clients.h"

void handover_put(const client *c, wire_writer *record);
/* Says whether the record had a handover. What cannot be read or kept is left out. */
bool handover_take(client *c, const wire_value *record);

#endif
