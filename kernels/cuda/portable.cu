// The kernels that CUDA shares with HIP, compiled for CUDA.
#include "kernels/cuda/ops.h"
#include "kernels/gpu/copy.cuh"
#include "kernels/gpu/gdn_conv.cuh"
#include "kernels/gpu/mla_append.cuh"
#include "kernels/gpu/quantize_fp8.cuh"
#include "kernels/gpu/stream_kernels.cuh"

const op_kernel cuda_copy = {copy_rows::plan, copy_rows::launch};
const op_kernel cuda_gdn_conv = {gdn_conv::plan, gdn_conv::launch};
const op_kernel cuda_mla_append = {mla_append::plan, mla_append::launch};
const op_kernel cuda_quantize_fp8 = {quantize_fp8::plan, quantize_fp8::launch};
