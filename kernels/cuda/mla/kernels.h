// CUDA's attention kernels.
#ifndef DECODED_KERNELS_CUDA_MLA_KERNELS_H
#define DECODED_KERNELS_CUDA_MLA_KERNELS_H

#include "kernels/gpu/attention/kernels.h"

namespace mla {

constexpr int MOST_SHARED_BYTES = 227 * 1024; // of a block

// By a block's query rows. The last has 16, and two blocks on an SM.
enum { NARROW_8, NARROW_16, NARROW_24, NARROW_PAIR };
Kernels narrow_kernels(kv_format format);

// `rows` is how many query rows usually share their cache rows. With batch_invariant it is the
// number of heads, and the choice may depend on neither shape.tokens nor shape.batch.
AttentionKernel dense_kernel(const mla_decode_shape &shape);
AttentionKernel mxfp4_kernel();
AttentionKernel wide_kernel(const mla_decode_shape &shape, int rows);

} // namespace mla

#endif
