/* Which tensors of an op make a layer. It follows from the ops' declarations.
 *
 * An op's first matrix of weights, `w` or `w_...`, is its lead. A layer's name stands in for the
 * lead, and brings along the op's other inputs. */
#ifndef DECODED_PROTO_OPS_LAYERS_H
#define DECODED_PROTO_OPS_LAYERS_H

#include "proto/ops/ops.h"

/* The lead's position among the op's tensors, or -1 if it takes no layer. */
int op_layer_lead(op_id op);

typedef enum part_kind { NO_PART, PART_OTHER, PART_LEAD } part_kind;

/* What LAYER:`argument` is to its layer. */
part_kind layer_part_kind(const char *argument);

#endif
