// How a lane turns its quarter of a chunk of one row, of weights or of x, into mma operands.
//
// A dot product may take its terms in any order that both sides share, so the order is whichever is
// cheapest for the weights. Each format has
//   Place   the lane's offsets in a slot, worked out once
//   Raw     what `load` takes from a slot, after which the slot may be refilled
//   widen   Raw as PAIRS words of two `Half` values, which are the true values over GAIN
#ifndef DECODED_KERNELS_CUDA_GEMV_FORMATS_CUH
#define DECODED_KERNELS_CUDA_GEMV_FORMATS_CUH

#include "kernels/cuda/gemv/params.cuh"

namespace gemv {

// 16-bit values in their own order.
template <class HalfType, int VALUES> struct Plain {
    using Half = HalfType;
    static constexpr int CHUNK = VALUES, PAIRS = CHUNK / 8, PIECES = PAIRS / 4;
    static constexpr float GAIN = 1;

    struct Place {
        uint32_t values;
    };
    struct Raw {
        uint4 pieces[PIECES];
    };

    static DEVICE Place place(const Feed &feed, int chunk, int row, int quarter) {
        return {feed.values.box.offset(chunk, row, quarter * PIECES * PIECE_BYTES)};
    }

    static DEVICE Raw load(uint32_t slot, Place place) {
        Raw raw;
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            raw.pieces[i] = load_shared_16(slot + (place.values ^ i * PIECE_BYTES));
        return raw;
    }

    static DEVICE void widen(const Raw &raw, uint32_t (&pairs)[PAIRS]) {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            pairs[4 * i] = raw.pieces[i].x;
            pairs[4 * i + 1] = raw.pieces[i].y;
            pairs[4 * i + 2] = raw.pieces[i].z;
            pairs[4 * i + 3] = raw.pieces[i].w;
        }
    }
};

template <class Half> using Dense = Plain<Half, LINE_BYTES / 2>;

// 16-bit values in the order of Nvfp4: of each eight, value i is paired with value i + 4.
template <class Half> struct Interleaved : Plain<Half, LINE_BYTES * 2> {
    using Base = Plain<Half, LINE_BYTES * 2>;

    static DEVICE void widen(const typename Base::Raw &raw, uint32_t (&pairs)[Base::PAIRS]) {
#pragma unroll
        for (int i = 0; i < Base::PIECES; i++) {
            const uint4 four = pair_as_e2m1(raw.pieces[i]);
            pairs[4 * i] = four.x;
            pairs[4 * i + 1] = four.y;
            pairs[4 * i + 2] = four.z;
            pairs[4 * i + 3] = four.w;
        }
    }
};

// e2m1 codes times their e4m3 scales. A product has at most six significant bits and lies between
// 2^-10 and 2688, so over GAIN it is exact in bf16 and, as a subnormal, in f16.
template <class HalfType> struct Nvfp4 {
    using Half = HalfType;
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    static constexpr int CHUNK = LINE_BYTES * 2, PAIRS = CHUNK / 8;
    static constexpr float GAIN = 0x1p7f;

    struct Place {
        uint32_t codes, scales;
    };
    struct Raw {
        uint4 codes[2];
        uint32_t scales;
    };

    static DEVICE Place place(const Feed &feed, int chunk, int row, int quarter) {
        return {feed.values.box.offset(chunk, row, quarter * 2 * PIECE_BYTES),
                feed.scales.box.offset(0, row, chunk * (CHUNK / GEMV_GROUP) + quarter * 4)};
    }

    static DEVICE Raw load(uint32_t slot, Place place) {
        Raw raw;
        raw.scales = load_shared_4(slot + place.scales);
        raw.codes[0] = load_shared_16(slot + place.codes);
        raw.codes[1] = load_shared_16(slot + (place.codes ^ PIECE_BYTES));
        return raw;
    }

    static DEVICE void widen(const Raw &raw, uint32_t (&pairs)[PAIRS]) {
        const uint2 scales = e4m3x4_to_f16(raw.scales);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const Half2 two = lift_scales(i ? scales.y : scales.x);
            const Half2 first = {two.x, two.x}, second = {two.y, two.y};
            widen_eight(raw.codes[i].x, first, pairs + 16 * i);
            widen_eight(raw.codes[i].y, first, pairs + 16 * i + 4);
            widen_eight(raw.codes[i].z, second, pairs + 16 * i + 8);
            widen_eight(raw.codes[i].w, second, pairs + 16 * i + 12);
        }
    }

  private:
    // Two f16 scales times the largest power of two that keeps 448 finite.
    static DEVICE Half2 lift_scales(uint32_t scales) {
        const __half2 two = *reinterpret_cast<const __half2 *>(&scales);
        if constexpr (IS_BF16<Half>)
            return __hmul2(__float22bfloat162_rn(__half22float2(two)),
                           __float2bfloat162_rn(0x1p119f));
        else
            return __hmul2(two, __float2half2_rn(0x1p7f));
    }

    // bf16 goes the way of e2m1x8_to_f16, and makes each code its own value times 2^-126.
    static DEVICE void widen_eight(uint32_t codes, Half2 scale, uint32_t *pairs) {
        if constexpr (IS_BF16<Half>) {
            constexpr uint32_t SIGNS = 0x88008800, KEEP = 0x81c081c0;
            const uint32_t low = select_bits<SIGNS>(codes << 8, codes << 2);
            const uint32_t high = select_bits<SIGNS>(codes, codes >> 6);
            pairs[0] = multiply(low << 4 & KEEP, scale);
            pairs[1] = multiply(low & KEEP, scale);
            pairs[2] = multiply(high << 4 & KEEP, scale);
            pairs[3] = multiply(high & KEEP, scale);
        } else {
            const uint4 four = e2m1x8_to_f16(codes);
            pairs[0] = multiply(four.x, scale);
            pairs[1] = multiply(four.y, scale);
            pairs[2] = multiply(four.z, scale);
            pairs[3] = multiply(four.w, scale);
        }
    }

    static DEVICE uint32_t multiply(uint32_t pair, Half2 scale) {
        const Half2 product = __hmul2(*reinterpret_cast<const Half2 *>(&pair), scale);
        return *reinterpret_cast<const uint32_t *>(&product);
    }
};

} // namespace gemv

#endif
