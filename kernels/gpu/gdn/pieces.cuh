// 16 tokens of one head across 256 threads: each has a piece of eight channels of one token.
#ifndef DECODED_KERNELS_GPU_GDN_PIECES_CUH
#define DECODED_KERNELS_GPU_GDN_PIECES_CUH

#include "kernels/gpu/gdn/head.cuh"

namespace gdn {

constexpr int PIECES = GDN_HEAD / 8;

DEVICE int own_token() { return threadIdx.x / PIECES; }
DEVICE int own_column() { return threadIdx.x % PIECES * 8; }

// The thread's piece of 128 bf16 values.
DEVICE uint4 &own_piece(uint16_t *vector) {
    return *reinterpret_cast<uint4 *>(vector + own_column());
}
DEVICE uint4 load_piece(const uint16_t *vector) { return load_once<uint4>(vector + own_column()); }

// Over a token's pieces.
DEVICE float dot(const Octet &a, const Octet &b) {
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) sums[i % 2] = fmaf(a.value[i], b.value[i], sums[i % 2]);
    return lane_sum<PIECES>(sums[0] + sums[1]);
}

// The gated RMS norm of o. Both it and the gate are bf16.
DEVICE uint4 gated_norm(const Decode &call, uint4 o, uint4 gates, const float *weights) {
    Octet values = Octet::unpack<bf16>(o);
    const Octet gate = Octet::unpack<bf16>(gates);
    const float factor = rsqrtf(dot(values, values) / GDN_HEAD + call.norm_eps);
#pragma unroll
    for (int i = 0; i < 8; i++)
        values.value[i] *=
            factor * (weights[own_column() + i] * activate(call.shape.activation, gate.value[i]));
    return values.pack<bf16>();
}

} // namespace gdn

#endif
