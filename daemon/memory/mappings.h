/* Who maps which published buffer. Its bytes must stay as they are for as long as it is mapped,
 * also once its names are gone, so a mapping pins its buffer. */
#ifndef DECODED_DAEMON_MEMORY_MAPPINGS_H
#define DECODED_DAEMON_MEMORY_MAPPINGS_H

#include "daemon/memory/buffers.h"

/* An account has at most one of each buffer. Ending one that it lacks does nothing. */
dcd_code mapping_begin(account *a, buffer *b, dcd_error *error);
void mapping_end(account *a, uint64_t handle);
/* Ends any one, for an account that is closing. Unless it has `unmapped` all, its process may still
 * read the buffer. False if there was none. */
bool mappings_end_one(account *a);

record_reader mapping_restore; /* of a heap */

#endif
