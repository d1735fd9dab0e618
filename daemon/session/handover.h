/* What an engine that has drained leaves to the next one, in each client's record: the replies that
 * may still be on their way, and since when the work that did not start has waited. */
#ifndef DECODED_DAEMON_SESSION_HANDOVER_H
#define DECODED_DAEMON_SESSION_HANDOVER_H

#include "daemon/session/window.h"

/* `windows` is how many share the room for replies; with 0 this one keeps all its own. */
void handover_put(const window *w, uint64_t windows, uint64_t drain_began_ns, wire_writer *record);
/* Says whether the record had a handover. What cannot be read or kept is left out. */
bool handover_take(window *w, const wire_value *record, uint64_t *drain_began_ns);

#endif
