/* Letting go of all that a closing account has, which may be much. */
#ifndef DECODED_DAEMON_MEMORY_EMPTYING_H
#define DECODED_DAEMON_MEMORY_EMPTYING_H

#include "daemon/memory/heap.h"

/* True if it now has no buffer and no mapping. Otherwise the work goes on in slices, and its
 * `released` is called at the end. It may be asked again meanwhile. */
bool account_empty(account *a);

#endif
