/* The index rules that gdn_decode and gdn_conv share. All indices are checked and copied to the
 * workspace before any state is touched, so an offender stores nothing. */
#ifndef DECODED_KERNELS_CPU_GDN_REQUESTS_H
#define DECODED_KERNELS_CPU_GDN_REQUESTS_H

#include "kernels/cpu/kernel.h"

enum { NO_SLOT = -1 };

typedef struct gdn_request {
    int32_t first_token;
    int32_t tokens; /* 0 if it is empty, padding or an offender: there is nothing left to do */
    int32_t accepted;
    int32_t source;
    int32_t destinations[GDN_MAX_DRAFTS]; /* with a slot for each token; NO_SLOT for padding */
} gdn_request;

uint64_t gdn_workspace_bytes(int32_t batch);

/* Fills the workspace with a gdn_request for each request, and clears the outputs of the tokens
 * that none of them computes. A token's output is `rows` rows of `row_bytes` in `out`. */
void read_gdn_requests(const cpu_call *call, const gdn_requests *indices, const operand *out,
                       int rows, size_t row_bytes);

/* gdn_conv, once its requests are read. */
void convolve_requests(const gdn_conv_args *args, const gdn_request *requests);

#endif
