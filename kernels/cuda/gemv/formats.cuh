// How a warp turns a cell of weights into the A operands of mma or wgmma.
//
// Lane 4 g + t takes quarter t of the chunk, of rows g and g + 8. It widens that an octet (eight
// values) at a time, and an octet makes two steps of 16 columns. A dot product may take its terms
// in any order that both sides share, so the order is whichever is cheapest for the weights, and
// x is arranged to suit: see Order.
#ifndef DECODED_KERNELS_CUDA_GEMV_FORMATS_CUH
#define DECODED_KERNELS_CUDA_GEMV_FORMATS_CUH

#include "kernels/cuda/gemv/feed.cuh"

namespace gemv {

constexpr int OCTET = 8; // values of 16 bytes, and tokens of one mma
constexpr float NVFP4_GAIN = 0x1p7f;

enum class Format : int { BF16, F16, E4M3, E4M3_BLOCKS, NVFP4 };

__host__ __device__ constexpr int chunk_values(Format format) {
    return format == Format::NVFP4 ? 256 : format >= Format::E4M3 ? 128 : 64;
}

// Blackwell converts e2m1 to f16, and to nothing else. Its code on Hopper keeps the same order.
constexpr bool CONVERTS_E2M1 = HAS_BULK_COPIES && !HAS_WGMMA;
template <class Half> constexpr bool SHIFTS_E2M1 = IS_BF16<Half> || !CONVERTS_E2M1;

// The order of a token's values that goes with a format. Within a chunk, octet i of each of the
// four quarters comes before octet i + 1 of any. Where NVFP4 is widened by shifts, value j of an
// octet is paired with value j + 4.
struct Order {
    int shift; // a quarter has 2^shift octets
    bool interleaved;

    __host__ __device__ explicit constexpr Order(Format format, bool f16 = false)
        : shift(format == Format::NVFP4  ? 3
                : format >= Format::E4M3 ? 2
                                         : 1),
          interleaved(format == Format::NVFP4 && !(f16 && CONVERTS_E2M1)) {}

    DEVICE uint32_t octet_at(uint32_t place) const {
        const uint32_t within = place & ((4 << shift) - 1);
        return place - within + (within % 4 << shift) + within / 4;
    }
    DEVICE uint32_t place_of(uint32_t octet) const {
        const uint32_t within = octet & ((4 << shift) - 1);
        return octet - within + (within & ((1 << shift) - 1)) * 4 + (within >> shift);
    }
    DEVICE uint32_t place_of_value(uint32_t value) const {
        const uint32_t j = value % OCTET;
        return place_of(value / OCTET) * OCTET + (interleaved ? j % 4 * 2 + j / 4 : j);
    }
    DEVICE uint4 arrange(uint4 octet) const { return interleaved ? pair_as_e2m1(octet) : octet; }
};

// Exact for values of at most eight significant bits; others are truncated.
DEVICE uint32_t high_halves(float2 pair) {
    return __byte_perm(__float_as_uint(pair.x), __float_as_uint(pair.y), 0x7632);
}

template <class Half> DEVICE uint2 widen_e4m3(uint32_t codes) {
    if (!HAS_E4M3) return e4m3x4_by_bits<Half>(codes);
    const uint2 pairs = e4m3x4_to_f16(codes);
    if constexpr (!IS_BF16<Half>) return pairs;
    return {high_halves(unpack_pair<__half>(pairs.x)), high_halves(unpack_pair<__half>(pairs.y))};
}

// Four e4m3 scales, times what the codes lack for widen_e2m1. After shifts that is the largest
// power of two that keeps 448 finite.
template <class Half> DEVICE uint2 lift_scales(uint32_t scales) {
    constexpr uint32_t BF16_2_TO_119 = 0x7b007b00, F16_2_TO_7 = 0x58005800,
                       F16_2_TO_MINUS_7 = 0x20002000;
    constexpr uint32_t LIFT = IS_BF16<Half>       ? BF16_2_TO_119
                              : SHIFTS_E2M1<Half> ? F16_2_TO_7
                                                  : F16_2_TO_MINUS_7;
    const uint2 pairs = widen_e4m3<Half>(scales);
    return {multiply_pairs<Half>(pairs.x, LIFT), multiply_pairs<Half>(pairs.y, LIFT)};
}

// Eight e2m1 codes times a lifted scale: the true values over NVFP4_GAIN. A product has at most six
// significant bits and lies between 2^-10 and 2688, so it is exact in bf16 and, as a subnormal, in
// f16.
template <class Half> DEVICE uint4 widen_e2m1(uint32_t codes, uint32_t scale_twice) {
    const uint4 pairs = IS_BF16<Half>       ? e2m1x8_to_bf16(codes)
                        : SHIFTS_E2M1<Half> ? e2m1x8_to_f16(codes)
                                            : convert_e2m1x8(codes);
    return {multiply_pairs<Half>(pairs.x, scale_twice), multiply_pairs<Half>(pairs.y, scale_twice),
            multiply_pairs<Half>(pairs.z, scale_twice), multiply_pairs<Half>(pairs.w, scale_twice)};
}

// One of a pair's two values, in both places.
template <class Half> DEVICE uint32_t twice(uint32_t pair, int which) {
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    const Half2 both = *reinterpret_cast<const Half2 *>(&pair);
    const Half2 chosen = which ? Half2{both.y, both.y} : Half2{both.x, both.x};
    return *reinterpret_cast<const uint32_t *>(&chosen);
}

// Where a lane's quarter of one row of one chunk lies in every slot.
struct RowPlace {
    uint32_t values, scales;
};

// That quarter as it was loaded, after which the slot may be filled again.
template <class Half, Format FORMAT> class Row {
  public:
    static constexpr int OCTETS = chunk_values(FORMAT) / 4 / OCTET;
    // An f16 weight is the exact sum of two bf16 values.
    static constexpr int TERMS = FORMAT == Format::F16 && IS_BF16<Half> ? 2 : 1;

    static DEVICE RowPlace place(const Feed &feed, int chunk, int row, int box = 0) {
        const int t = threadIdx.x % 4;
        const int scale = FORMAT == Format::NVFP4 ? chunk * PIECE_BYTES + 4 * t : 4 * chunk;
        RowPlace at = {feed.values.box.offset(chunk, row, 2 * t * PIECE_BYTES, box)};
        if constexpr (FORMAT >= Format::E4M3_BLOCKS)
            at.scales = feed.more.box.offset(0, row, scale, box);
        return at;
    }

    DEVICE Row(uint4 first, uint4 second) : pieces{first, second} {}
    DEVICE Row(uint32_t slot, RowPlace at) {
        if constexpr (FORMAT >= Format::E4M3_BLOCKS) scales = load_shared_4(slot + at.scales);
        pieces[0] = load_shared_16(slot + at.values);
        pieces[1] = load_shared_16(slot + (at.values ^ PIECE_BYTES));
    }

    DEVICE float block_scale() const {
        return FORMAT == Format::E4M3_BLOCKS ? __uint_as_float(scales) : 1;
    }

    DEVICE uint4 widen(int octet, int term = 0) const {
        if constexpr (FORMAT == Format::NVFP4) {
            const uint2 lifted = lift_scales<Half>(scales);
            return widen_e2m1<Half>(word(octet),
                                    twice<Half>(octet < 4 ? lifted.x : lifted.y, octet / 2 % 2));
        } else if constexpr (FORMAT >= Format::E4M3) {
            const uint2 low = widen_e4m3<Half>(word(2 * octet)),
                        high = widen_e4m3<Half>(word(2 * octet + 1));
            return {low.x, low.y, high.x, high.y};
        } else if constexpr (TERMS == 2) {
            const uint4 &p = pieces[octet];
            return {split(p.x, term), split(p.y, term), split(p.z, term), split(p.w, term)};
        } else {
            return pieces[octet];
        }
    }

  private:
    DEVICE uint32_t word(int i) const {
        const uint4 &piece = pieces[i / 4];
        return i % 4 == 0 ? piece.x : i % 4 == 1 ? piece.y : i % 4 == 2 ? piece.z : piece.w;
    }

    static DEVICE uint32_t split(uint32_t pair, int term) {
        const float2 whole = unpack_pair<__half>(pair);
        const uint32_t leading = high_halves(whole);
        const float2 taken = unpack_pair<__nv_bfloat16>(leading);
        return term ? high_halves({whole.x - taken.x, whole.y - taken.y}) : leading;
    }

    uint4 pieces[2];
    uint32_t scales = 0;
};

// A lane's part of a cell: rows g and g + 8.
template <class HalfType, Format FORMAT> struct Quarter {
    using Half = HalfType;
    using One = Row<Half, FORMAT>;
    static constexpr int OCTETS = One::OCTETS, TERMS = One::TERMS;
    static constexpr float GAIN =
        FORMAT == Format::NVFP4 ? NVFP4_GAIN : 1; // the widened values lack it

    struct Place {
        RowPlace upper, lower;
    };
    // The two rows lie a multiple of eight lines apart, so their values are swizzled alike.
    static DEVICE Place place(const Feed &feed, int chunk, int tile, int box = 0) {
        const bool gated = feed.values.gated;
        const int row = tile * (gated ? TILE_ROWS / 2 : TILE_ROWS) + threadIdx.x % WARP_SIZE / 4;
        const int gap = gated ? feed.values.box.rows / 2 : TILE_ROWS / 2;
        const RowPlace upper = One::place(feed, chunk, row, box);
        const uint32_t lower_scales = One::place(feed, chunk, row + gap, box).scales;
        return {upper,
                {upper.values + gap * LINE_BYTES,
                 FORMAT >= Format::E4M3_BLOCKS ? kept(lower_scales) : 0}};
    }

    One upper, lower;

    DEVICE Quarter(const One &upper, const One &lower) : upper(upper), lower(lower) {}
    DEVICE Quarter(uint32_t slot, const Place &at) : upper(slot, at.upper), lower(slot, at.lower) {}

    // The operands of an octet's two steps.
    DEVICE void widen(int octet, int term, uint32_t (&first)[4], uint32_t (&second)[4]) const {
        const uint4 a = upper.widen(octet, term), b = lower.widen(octet, term);
        first[0] = a.x, first[1] = b.x, first[2] = a.y, first[3] = b.y;
        second[0] = a.z, second[1] = b.z, second[2] = a.w, second[3] = b.w;
    }
};

// A cell times up to 8 * GROUPS tokens. x[group][i] is octet i of the lane's quarter of token
// 8 * group + g. The lane gets rows g and g + 8, each for tokens 2 t and 2 t + 1 of every group,
// without their block scales.
template <class W, int GROUPS>
DEVICE void multiply_cell(const W &weights, const uint4 (&x)[GROUPS][W::OCTETS],
                          float4 (&products)[GROUPS]) {
    // Two chains hide the latency of mma. It truncates, so no chain outlives a chunk.
    float chains[GROUPS][2][4] = {};
#pragma unroll
    for (int i = 0; i < W::OCTETS; i++)
#pragma unroll
        for (int term = 0; term < W::TERMS; term++) {
            uint32_t first[4], second[4];
            weights.widen(i, term, first, second);
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const uint4 &v = x[group][i];
                mma_16x8x16<typename W::Half>(chains[group][0], first, v.x, v.y);
                mma_16x8x16<typename W::Half>(chains[group][1], second, v.z, v.w);
            }
        }
#pragma unroll
    for (int group = 0; group < GROUPS; group++) {
        const float(&even)[4] = chains[group][0], (&odd)[4] = chains[group][1];
        products[group] = {even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]};
    }
}

// Calls `use` with the format as a type's constant. bf16 weights never meet an f16 x.
#pragma nv_exec_check_disable
template <class Half, class Use> __host__ __device__ auto with_format(Format format, Use use) {
    if (format == Format::NVFP4) return use(std::integral_constant<Format, Format::NVFP4>{});
    if (format == Format::E4M3) return use(std::integral_constant<Format, Format::E4M3>{});
    if (format == Format::E4M3_BLOCKS)
        return use(std::integral_constant<Format, Format::E4M3_BLOCKS>{});
    if constexpr (IS_BF16<Half>)
        if (format == Format::BF16) return use(std::integral_constant<Format, Format::BF16>{});
    return use(std::integral_constant<Format, Format::F16>{});
}

} // namespace gemv

#endif
