/* Builds gdn_decode and gdn_conv calls from a short description. Slots are shuffled, and every slot
 * that is no request's source is NaN. */
#ifndef DECODED_TESTS_GDN_PROBLEM_H
#define DECODED_TESTS_GDN_PROBLEM_H

#include "tests/conformance/trial.h"

typedef struct gdn_problem {
    int batch, width;
    dcd_dtype state;            /* for gdn_decode; none for gdn_conv */
    int key_heads, value_heads; /* default 1 and 2 */
    int channels;               /* of gdn_conv; default 200 */
    bool ragged;                /* 0 to S tokens a request, where the default is S */
    int unowned;                /* tokens before the first request, and again after the last */
    const int *lengths; /* each request's tokens. state_indices is then [B], and `width` is the most
                           drafts, or 0 */
    const int *logged;  /* the entries of each request's log, in a call with logs */
    bool convolves;     /* gdn_decode does */
    bool channels_first; /* in the convolution's state; its weight is then [C, 1, 4] */
} gdn_problem;

op_call build_gdn(trial *t, gdn_problem problem);

/* Gives a slot's logs that many random entries, and NaN in place of the others. */
void fill_log(trial *t, const op_call *call, int64_t slot, int kept, int drafts);

/* Which of the call's tensors is the pool of slots. */
static inline int pool_of(const op_call *call) {
    return call->op == OP_GDN_CONV ? CONV_STATE : GDN_STATE;
}
/* Where in state_indices the slot that a request starts from is named. */
int64_t source_position(const op_call *call, int request);
void fill_slot(trial *t, const op_call *call, int64_t slot);

#endif
