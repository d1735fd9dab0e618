/* Where the tensors of a publish come to lie, so that others can read their bytes and no more.
 *
 * A tensor stays in its buffer if that is of the right pool, since buffer_check_access keeps others
 * within the published ranges. It is copied, with zeros around it, where that is not enough: if its
 * strides leave gaps, or if it is to be mappable and its slab holds anything else. */
#ifndef DECODED_DAEMON_MEMORY_PLACEMENT_H
#define DECODED_DAEMON_MEMORY_PLACEMENT_H

#include "daemon/memory/name_change.h"

/* Set the first four fields, and leave the rest zero. */
typedef struct placement {
    account *publisher;
    pool target;
    pin_list *pins;   /* of the copies */
    dcd_error *error; /* its `code` is the outcome of the steps */

    name **tensors; /* by buffer and offset */
    struct source *sources;
    size_t source_count, steps_done;
    bool has_copies;
} placement;

/* In this order. The first may run on any thread, and the third blocks. */
dcd_code placement_survey(placement *p, const name_list *list, dcd_error *error);
step_result placement_step(placement *p);
dcd_code placement_copy(const placement *p, dcd_error *error);
void placement_destroy(placement *p);

#endif
