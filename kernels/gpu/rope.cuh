// Turning heads by their token's position, for rope, gqa_append and mla_append.
#ifndef DECODED_KERNELS_GPU_ROPE_CUH
#define DECODED_KERNELS_GPU_ROPE_CUH

#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/indices.cuh"

// A pair's cosine and sine, times the scale. The whole turns are taken off in f64, since in f32 an
// angle near 2^18 is a hundredth of a radian off. The series, for half the angle, are good to 1e-7.
DEVICE float2 turn_of(const rotation_args &rotation, int token, int pair) {
    constexpr double PI = 3.14159265358979323846, ROUNDER = 0x1.8p52;
    const double turns = load_once<int>(rotation.positions + token) *
                         (load_once<float>(rotation.frequencies + pair) * (0.5 / PI));
    const auto x = static_cast<float>((turns - ((turns + ROUNDER) - ROUNDER)) * PI);
    float sine = 1, cosine = 1;
#pragma unroll
    for (int n = 12; n > 0; n -= 2) {
        sine = 1 - sine * (x * x * (1.0f / (n * (n + 1))));
        cosine = 1 - cosine * (x * x * (1.0f / (n * (n - 1))));
    }
    sine *= x;
    return {(1 - 2 * sine * sine) * rotation.scale, 2 * sine * cosine * rotation.scale};
}

// Columns `first` to `first` + 7 of a head. `head` and each pair's turn are in shared memory.
DEVICE void turn_octet(const rotation_args &rotation, const float2 *turns, const float *head,
                       int first, Octet &octet) {
    const int pairs = rotation.pairs;
    if (first >= 2 * pairs) return;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const int column = min(first + i, 2 * pairs - 1); // with no branch, the loads overlap
        const bool second = rotation.interleaved ? i % 2 : column >= pairs;
        const int pair = rotation.interleaved ? column / 2 : second ? column - pairs : column;
        const float other = head[rotation.interleaved ? column ^ 1 : second ? pair : pair + pairs];
        const float turned =
            octet.value[i] * turns[pair].x + (second ? other : -other) * turns[pair].y;
        if (first + i < 2 * pairs) octet.value[i] = turned;
    }
}

// One pair of one head, of 16-bit tensors at any alignment.
DEVICE void turn_pair(const rotation_args &rotation, float2 turn, const operand &from,
                      const operand &to, int token, int head, int pair) {
    const int first = rotation.interleaved ? 2 * pair : pair;
    const int second = first + (rotation.interleaved ? 1 : rotation.pairs);
    const char *source = from.data + token * from.stride[0] + head * from.stride[1];
    const float x = RawFloat::load(from.dtype, source, first).widen(from.dtype);
    const float y = RawFloat::load(from.dtype, source, second).widen(from.dtype);
    const float low = x * turn.x - y * turn.y, high = y * turn.x + x * turn.y;
    const uint32_t both =
        to.dtype == DCD_F16 ? pack_pair<__half>(low, high) : pack_pair<__nv_bfloat16>(low, high);
    auto *target =
        reinterpret_cast<uint16_t *>(to.data + token * to.stride[0] + head * to.stride[1]);
    target[first] = static_cast<uint16_t>(both);
    target[second] = static_cast<uint16_t>(both >> 16);
}

// Eight weights of an RMS norm.
struct NormWeights {
    RawFloat raw[8];

    DEVICE void load(const operand &weight, int first) {
#pragma unroll
        for (int i = 0; i < 8; i++) raw[i] = RawFloat::load(weight.dtype, weight.data, first + i);
    }
    DEVICE void apply(dcd_dtype dtype, float offset, float mean_square, Octet &octet) const {
        const float factor = fast_exp2(-0.5f * __log2f(mean_square));
#pragma unroll
        for (int i = 0; i < 8; i++) octet.value[i] *= factor * (offset + raw[i].widen(dtype));
    }
};

DEVICE float sum_of_squares(const Octet &octet) {
    float sum = 0;
#pragma unroll
    for (float x : octet.value) sum += x * x;
    return sum;
}

// `positions` is the op's constant; see ROTATION_TENSORS.
inline uint32_t bits_of(const rotation_args &rotation, int positions) {
    return rotation.pairs > 0 ? 3u << positions : 0;
}

#endif
