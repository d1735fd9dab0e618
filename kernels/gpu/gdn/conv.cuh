// gdn_conv as a part of gdn_decode.
#ifndef DECODED_KERNELS_GPU_GDN_CONV_CUH
#define DECODED_KERNELS_GPU_GDN_CONV_CUH

#include "kernels/gpu/gdn/requests.cuh"

namespace gdn {

dcd_code prepare_conv(const device_info *device, dcd_error *error);
dcd_code launch_conv(const gdn_conv_args &args, const Batch &batch, Early early,
                     backend_stream *stream, dcd_error *error);

} // namespace gdn

#endif
