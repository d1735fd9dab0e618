// x as the kernel for many tokens wants it: times its norm's weights, in the weights' order, and
// cut into wgmma's swizzled slabs of 64 columns, so that one bulk copy brings any run of rows of a
// slab. A tensor copy does as much for 16-bit weights, if there is no norm.
#ifndef DECODED_KERNELS_CUDA_GEMV_PACKED_CUH
#define DECODED_KERNELS_CUDA_GEMV_PACKED_CUH

#include "kernels/cuda/gemv/norm.cuh"

namespace gemv {

constexpr int SLAB_VALUES = 64, SLAB_ROW_BYTES = 2 * SLAB_VALUES;
constexpr int ROW_GROUP = 8; // the period of the swizzle: a run of rows starts on a multiple
constexpr int PACK_THREADS = 512;

// 16-bit weights can take x in its own order, as a tensor copy leaves it.
__host__ __device__ constexpr bool has_own_order(Format format) { return format < Format::E4M3; }

// [slab][row][64 values]
struct Packed {
    char *data;
    int64_t slab_stride;
    Format format;
    int places;    // octets of a row, in whole chunks
    float *scales; // by row: 1 / rms, if there is a norm
    bool f16;

    // Of one value. It lies as far into the row eight rows on.
    DEVICE char *address(int row, uint32_t column) const {
        uint32_t at = column; // among the row's values
        if (!has_own_order(format)) {
            const uint32_t value = Order(format).place_of_value(column);
            at = (value & ~30) | (value & 6) << 2 | (value >> 2 & 6);
        }
        return data + at / SLAB_VALUES * slab_stride + int64_t{row} * SLAB_ROW_BYTES +
               (at % SLAB_VALUES * 2 ^ uint32_t(row) % ROW_GROUP * 16);
    }

    DEVICE uint4 *piece(int row, uint32_t place) const {
        return reinterpret_cast<uint4 *>(data + place / 8 * slab_stride +
                                         int64_t{row} * SLAB_ROW_BYTES) +
               (place ^ row) % 8;
    }

    DEVICE int octet_at(uint32_t place) const {
        return has_own_order(format) ? place : Order(format).octet_at(place);
    }

    // By a converged warp whose lanes have neighbouring places. An octet's word j goes with the
    // same word of the other three quarters.
    DEVICE uint4 arrange(uint4 octet) const {
        if (has_own_order(format)) return octet;
        uint4 words = Order(format, f16).arrange(octet);
        const auto trade = [](uint32_t &low, uint32_t &high, int lanes) {
            const bool upper = threadIdx.x & lanes;
            const uint32_t got = lane_xor(upper ? low : high, lanes);
            low = upper ? got : low, high = upper ? high : got;
        };
        trade(words.x, words.y, 1), trade(words.z, words.w, 1);
        trade(words.x, words.z, 2), trade(words.y, words.w, 2);
        return words;
    }

    DEVICE void clear(int row, int octet) const {
#pragma unroll 1
        for (int i = 0; i < OCTET; i++)
            *reinterpret_cast<uint16_t *>(address(row, octet * OCTET + i)) = 0;
    }
};

// x as the caller has it.
struct Tokens {
    operand x; // [L, N, K]
    const char *norm_weight;
    Norm norm;
    int octets;
    bool aligned;

    DEVICE uint4 load(const char *row, int octet) const {
        const char *from = row + int64_t{octet} * 16;
        if (aligned) return load_once<uint4>(from);
        const auto word = [&](int i) {
            return load_once<uint16_t>(from + 4 * i) |
                   uint32_t{load_once<uint16_t>(from + 4 * i + 2)} << 16;
        };
        return {word(0), word(1), word(2), word(3)};
    }

    // Adds to `squares`.
    template <class Half> DEVICE uint4 weigh(uint4 values, int octet, float &squares) const {
        const bool wide = norm.dtype == DCD_F32;
        const char *from = norm_weight + int64_t{octet} * (wide ? 32 : 16);
        const uint4 low = load_once<uint4>(from),
                    high = wide ? load_once<uint4>(from + 16) : uint4{};
#pragma unroll
        for (const float value : Octet::unpack<Half>(values).value)
            squares = fmaf(value, value, squares);
        return norm.in_pairs ? norm.weigh_pairs<Half>(values, low)
                             : norm.weigh<Half>(values, low, high);
    }
};

// A block packs one token into each of the rows that for_each_row(use) names.
template <class Rows>
DEVICE void pack_token(const Tokens &tokens, int l, int token, const Packed &to,
                       Rows for_each_row) {
    __shared__ float by_warp[PACK_THREADS / WARP_SIZE];
    const char *from = tokens.x.data + l * tokens.x.stride[0] + token * tokens.x.stride[1];
    float squares = 0;
    for (int place = threadIdx.x; (place & -WARP_SIZE) < to.places; place += blockDim.x) {
        const int octet = to.octet_at(place);
        uint4 values = octet < tokens.octets ? tokens.load(from, octet) : uint4{};
        if (tokens.norm.dtype && octet < tokens.octets)
            values = tokens.x.dtype == DCD_F16
                         ? tokens.weigh<__half>(values, octet, squares)
                         : tokens.weigh<__nv_bfloat16>(values, octet, squares);
        values = to.arrange(values);
        if (place < to.places) for_each_row([&](int row) { *to.piece(row, place) = values; });
    }
    if (!tokens.norm.dtype) return;
    squares = lane_sum<WARP_SIZE>(squares);
    if (threadIdx.x % WARP_SIZE == 0) by_warp[threadIdx.x / WARP_SIZE] = squares;
    __syncthreads();
    if (threadIdx.x >= WARP_SIZE) return;
    squares = lane_sum<WARP_SIZE>(threadIdx.x < blockDim.x / WARP_SIZE ? by_warp[threadIdx.x] : 0);
    for_each_row([&](int row) {
        if (threadIdx.x == 0) to.scales[row] = tokens.norm.inverse_rms(squares);
    });
}

} // namespace gemv

#endif
