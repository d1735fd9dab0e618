// The cache formats as the wide kernel reads them: from raw rows in shared memory to pairs of
// f16 values in registers, exactly and before any scale.
//
// Keys come in chunks of 64 columns, of which lane t of each four takes 16 as eight pairs. Which
// columns share a pair does not matter so long as the query's do too: `key_column` says where the
// lane's runs of eight begin, and `order` puts a run of the query in the format's order.
// Values come eight columns at a time from two tokens, and are widened in four parts: part i is
// two pairs, columns 2 i and 2 i + 1 of both tokens.
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_FORMATS_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_FORMATS_CUH

#include "kernels/cuda/ptx.cuh"
#include "proto/ops/args.h"

namespace mla::wide {

constexpr int CHUNK = 64, KEY_CHUNKS = MLA_KEY / CHUNK, VALUE_CHUNKS = MLA_VALUE / CHUNK;

struct Pairs {
    uint32_t pair[8];
};

DEVICE uint32_t low_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
DEVICE uint32_t high_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }
DEVICE uint32_t interleave_bytes(uint32_t a, uint32_t b, int half) {
    return __byte_perm(a, b, half == 0 ? 0x5140 : 0x7362);
}

DEVICE Pairs pairs_of(uint4 a, uint4 b) { return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}; }

DEVICE Pairs widen_e4m3(uint4 codes) {
    const uint2 x = e4m3x4_to_f16(codes.x), y = e4m3x4_to_f16(codes.y);
    const uint2 z = e4m3x4_to_f16(codes.z), w = e4m3x4_to_f16(codes.w);
    return {x.x, x.y, y.x, y.y, z.x, z.y, w.x, w.y};
}

DEVICE void multiply(uint32_t &pair, __half2 factor) {
    reinterpret_cast<__half2 &>(pair) *= factor;
}

struct Fp8 {
    using RawValues = uint2;
    static constexpr kv_format ID = KV_FP8;
    static constexpr int ROW_BYTES = MLA_KEY, VALUE_SCALES = 0;

    DEVICE static int key_column(int t, int run) { return run / 2 * CHUNK + 16 * t + run % 2 * 8; }
    DEVICE static uint4 order(uint4 run) { return run; }
    DEVICE static uint4 load_keys(uint32_t row, int chunk, int t) {
        return load_shared_16(row + CHUNK * chunk + key_column(t, 0));
    }
    DEVICE static Pairs widen_keys(uint4 codes, int) { return widen_e4m3(codes); }

    DEVICE static uint2 load_values(uint32_t row, int column) {
        return load_shared_8(row + column);
    }
    DEVICE static uint2 widen_values(uint2 a, uint2 b, int part) {
        return e4m3x4_to_f16(part < 2 ? interleave_bytes(a.x, b.x, part)
                                      : interleave_bytes(a.y, b.y, part - 2));
    }
};

// The last chunk is bf16, and is multiplied as such.
struct Fp8Ds : Fp8 {
    static constexpr kv_format ID = KV_FP8_DS;
    static constexpr int ROW_BYTES = MLA_FP8_DS_BYTES, VALUE_SCALES = 4;
    static constexpr int SCALES_AT = MLA_VALUE, LAST_CHUNK_AT = SCALES_AT + 4 * VALUE_SCALES;

    DEVICE static Pairs load_keys(uint32_t row, int chunk, int t) {
        if (chunk < VALUE_CHUNKS) return pairs_of(Fp8::load_keys(row, chunk, t), {});
        const uint32_t at = row + LAST_CHUNK_AT + 2 * key_column(t, 0);
        return pairs_of(load_shared_16(at), load_shared_16(at + 16));
    }
    DEVICE static Pairs widen_keys(const Pairs &keys, int chunk) {
        if (chunk == VALUE_CHUNKS) return keys;
        return widen_e4m3({keys.pair[0], keys.pair[1], keys.pair[2], keys.pair[3]});
    }
};

// Gives each value times 2^WIDENED_EXPONENT: with its sign moved to bit 7 and its other bits to
// 4..2, a nibble is the e4m3 code of that, the subnormal one included.
struct Mxfp4 {
    using RawValues = uint32_t;
    static constexpr kv_format ID = KV_MXFP4;
    static constexpr int ROW_BYTES = MLA_MXFP4_BYTES, VALUE_SCALES = 16, WIDENED_EXPONENT = -6;

    DEVICE static uint32_t low_nibbles(uint32_t x) {
        return (x << 2 & 0x1c1c1c1c) | (x << 4 & 0x80808080);
    }
    DEVICE static uint32_t high_nibbles(uint32_t x) {
        return (x >> 2 & 0x1c1c1c1c) | (x & 0x80808080);
    }
    DEVICE static Pairs widen_keys(uint2 x, int) {
        return widen_e4m3(
            {low_nibbles(x.x), high_nibbles(x.x), low_nibbles(x.y), high_nibbles(x.y)});
    }

    DEVICE static int key_column(int t, int run) { return Fp8::key_column(t, run); }
    DEVICE static uint4 order(uint4 run) {
        return {low_halves(run.x, run.y), low_halves(run.z, run.w), high_halves(run.x, run.y),
                high_halves(run.z, run.w)};
    }
    DEVICE static uint2 load_keys(uint32_t row, int chunk, int t) {
        return load_shared_8(row + CHUNK / 2 * chunk + key_column(t, 0) / 2);
    }

    DEVICE static uint32_t load_values(uint32_t row, int column) {
        return load_shared_4(row + column / 2);
    }
    DEVICE static uint2 widen_values(uint32_t a, uint32_t b, int part) {
        const uint32_t x = interleave_bytes(a, b, part / 2);
        const uint2 even = e4m3x4_to_f16(low_nibbles(x)), odd = e4m3x4_to_f16(high_nibbles(x));
        return part % 2 == 0 ? uint2{even.x, odd.x} : uint2{even.y, odd.y};
    }
};

} // namespace mla::wide

#endif
