// Number formats as kernels meet them: several values a word, or a dtype known only at run time.
// Single values are converted by proto/formats.h.
#ifndef DECODED_KERNELS_GPU_FORMATS_CUH
#define DECODED_KERNELS_GPU_FORMATS_CUH

#include "kernels/gpu/platform.cuh"
#include "proto/formats.h"

// From -126 to 127. -127 gives 0.
DEVICE float power_of_two(int exponent) { return __uint_as_float((exponent + 127) << 23); }

// An f32, bf16 or f16 element as it was loaded. Widening it later keeps the load in flight.
struct RawFloat {
    uint32_t bits;

    static DEVICE RawFloat load(dcd_dtype dtype, const char *base, int64_t index) {
        return {dtype == DCD_F32 ? load_once<uint32_t>(base + 4 * index)
                                 : load_once<uint16_t>(base + 2 * index)};
    }
    DEVICE float widen(dcd_dtype dtype) const {
        if (dtype == DCD_F16) return unpack_pair<__half>(bits).x;
        return __uint_as_float(dtype == DCD_F32 ? bits : bits << 16);
    }
};

// Eight neighbouring values: 16 bytes of a 16-bit type.
struct Octet {
    float value[8];

    template <class Half> static DEVICE Octet unpack(uint4 words) {
        const float2 a = unpack_pair<Half>(words.x), b = unpack_pair<Half>(words.y);
        const float2 c = unpack_pair<Half>(words.z), d = unpack_pair<Half>(words.w);
        return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
    }
    static DEVICE Octet unpack(dcd_dtype dtype, uint4 words) {
        return dtype == DCD_F16 ? unpack<__half>(words) : unpack<__nv_bfloat16>(words);
    }

    // NaN takes no part. AMD's fmaxf would return a signalling one.
    DEVICE float largest_magnitude() const {
        float largest = 0;
#pragma unroll
        for (float x : value) largest = fabsf(x) > largest ? fabsf(x) : largest;
        return largest;
    }
    DEVICE bool has_nan() const {
        bool found = false;
#pragma unroll
        for (float x : value) found |= isnan(x);
        return found;
    }

    // A true division: a product with the reciprocal rounds differently.
    DEVICE Octet divided_by(float scale) const {
        Octet quotient;
#pragma unroll
        for (int i = 0; i < 8; i++) quotient.value[i] = value[i] / scale;
        return quotient;
    }
    // NaN stays NaN.
    DEVICE Octet clamped(float most) const {
        Octet result;
#pragma unroll
        for (int i = 0; i < 8; i++)
            result.value[i] = fabsf(value[i]) > most ? copysignf(most, value[i]) : value[i];
        return result;
    }

    template <class Half> DEVICE uint4 pack() const {
        return {pack_pair<Half>(value[0], value[1]), pack_pair<Half>(value[2], value[3]),
                pack_pair<Half>(value[4], value[5]), pack_pair<Half>(value[6], value[7])};
    }
    DEVICE uint2 pack_e4m3() const {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = pack_e4m3_pair(value[2 * i], value[2 * i + 1]);
        return {pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16};
    }
    DEVICE uint32_t pack_e2m1() const {
        uint32_t codes = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) codes |= uint32_t{float_to_e2m1(value[i])} << 4 * i;
        return codes;
    }
};

#endif
