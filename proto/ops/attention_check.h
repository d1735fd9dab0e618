/* What the checks of rope, the appends and the two attentions share. */
#ifndef DECODED_PROTO_OPS_ATTENTION_CHECK_H
#define DECODED_PROTO_OPS_ATTENTION_CHECK_H

#include "proto/ops/check.h"

/* `positions` and `interleaved` are the op's constants; see ROTATION_TENSORS. */
dcd_code check_rotation(const op_call *call, int positions, int64_t tokens, int64_t columns,
                        dcd_error *error);
rotation_args rotation_of(const op_call *call, int positions, int interleaved);

/* The first two axes of a cache. */
dcd_code check_pages(const op_call *call, int cache, dcd_error *error);
/* T and B. */
dcd_code check_requests(const op_call *call, int q, int qo_indptr, dcd_error *error);
int64_t batch_of(const op_call *call, int q, int qo_indptr);
/* That the entries of `index` cannot name too many rows. */
dcd_code check_reach(const op_call *call, int index, int64_t entries, int cache, dcd_error *error);

/* Sets `most_queries`, `empty`, `bytes` and `work`, from the bytes that a token has in the caches.
 */
void count_attention(attention_args *args, double token_bytes, op_checked *checked);

#endif
