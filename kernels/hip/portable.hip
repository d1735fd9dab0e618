// The kernels that HIP shares with CUDA, compiled for HIP.
#include "kernels/gpu/copy.cuh"
#include "kernels/gpu/gdn_conv.cuh"
#include "kernels/gpu/mla_append.cuh"
#include "kernels/gpu/quantize_fp8.cuh"
#include "kernels/gpu/stream_kernels.cuh"

op_kernel hip_copy = {copy_rows::plan, copy_rows::launch};
op_kernel hip_gdn_conv = {gdn_conv::plan, gdn_conv::launch};
op_kernel hip_mla_append = {mla_append::plan, mla_append::launch};
op_kernel hip_quantize_fp8 = {quantize_fp8::plan, quantize_fp8::launch};
