// The GEMV kernel as a part of another op.
#ifndef DECODED_KERNELS_HIP_GEMV_CUH
#define DECODED_KERNELS_HIP_GEMV_CUH

#include "kernels/gpu/platform.cuh"

// Tokens `first` to `first + count - 1` meet one matrix. A count is 0 to GEMV_MAX_TOKENS.
struct TokenBatch {
    int expert, first, count;
};

// With batches, product l is batches[l], and x and out each have one matrix for them all.
struct Routing {
    const TokenBatch *batches;
    const int *x_rows; // of each token; null if they are the tokens' own numbers
};

dcd_code prepare_gemv(const device_info *device, const gemv_shape &shape, dcd_error *error);
dcd_code launch_gemv(const gemv_args &args, Routing routing, const op_context *context,
                     dcd_error *error);

#endif
