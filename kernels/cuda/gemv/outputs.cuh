// What becomes of a product's sums: alpha, the bias, SwiGLU, the residual and the store.
#ifndef DECODED_KERNELS_CUDA_GEMV_OUTPUTS_CUH
#define DECODED_KERNELS_CUDA_GEMV_OUTPUTS_CUH

#include "kernels/cuda/gemv/formats.cuh"
#include "kernels/gpu/formats.cuh"

namespace gemv {

struct Outputs {
    operand alpha, bias;   // [E, M]
    operand residual, out; // [L, N, columns]
    int columns;           // M, or half of it if gated
    bool gated;
    // The output is the x of a product with weights of format `next`, and is written in its order.
    bool arranged;
    Format next;

    __host__ __device__ int tile_columns() const { return gated ? TILE_ROWS / 2 : TILE_ROWS; }
    // The row of the matrix behind a tile's second run, if that behind its first is `column`.
    DEVICE uint32_t second_row(uint32_t column) const {
        return column + (gated ? columns : TILE_ROWS / 2);
    }
    DEVICE bool has_second_row(uint32_t column) const {
        return column + (gated ? 0 : TILE_ROWS / 2) < uint32_t(columns);
    }

    DEVICE float load_alpha(int matrix, uint32_t row) const {
        return alpha.data
                   ? load_once<float>(alpha.data + matrix * alpha.stride[0] + row * alpha.stride[1])
                   : 1;
    }
    DEVICE RawFloat load_bias(int matrix, uint32_t row) const {
        return bias.data ? RawFloat::load(bias.dtype, bias.data + matrix * bias.stride[0], row)
                         : RawFloat{};
    }
};

DEVICE char *token_row(const operand &tensor, int l, int token) {
    return tensor.data + l * tensor.stride[0] + token * tensor.stride[1];
}

DEVICE float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

DEVICE void store_value(dcd_dtype dtype, char *row, uint32_t column, float value) {
    if (dtype == DCD_F32)
        reinterpret_cast<float *>(row)[column] = value;
    else
        reinterpret_cast<uint16_t *>(row)[column] =
            dtype == DCD_F16 ? pack_pair<__half>(value, 0) : pack_pair<__nv_bfloat16>(value, 0);
}

// What a lane's two rows, g and g + 8 of a tile, are multiplied by and what is added to them.
using Factors = float4; // their alphas, and then their biases

DEVICE Factors load_factors(const Outputs &y, int matrix, uint32_t column) {
    const uint32_t second = y.has_second_row(column) ? y.second_row(column) : column;
    Factors factors = {y.load_alpha(matrix, column), y.load_alpha(matrix, second)};
    if (y.bias.data)
        factors.z = y.load_bias(matrix, column).widen(y.bias.dtype),
        factors.w = y.load_bias(matrix, second).widen(y.bias.dtype);
    return factors;
}

// The way out for those two rows of two neighbouring tokens. It is set up while the block waits for
// its first slot, since what is left then lies on the path from one kernel to the next.
class Outlet {
  public:
    // Of the `tokens` that there are from `token` on, it takes two at most.
    DEVICE void aim(const Outputs &y, int l, int token, uint32_t column, int tokens,
                    uint64_t skipped_bytes = 0) {
        const uint32_t place = y.arranged ? Order(y.next).place_of_value(column) : column;
        to = token_row(y.out, l, token) + uint64_t{place} * (y.out.dtype == DCD_F32 ? 4 : 2) +
             skipped_bytes;
        pin(to);
        present = (tokens > 1 ? 3 : tokens > 0) * (!y.gated && y.has_second_row(column) ? 5 : 1);
    }

    DEVICE void load_residual(const Outputs &y, int l, int token, uint32_t column) {
        if (!y.residual.data || !present) return;
        const char *row = token_row(y.residual, l, token);
#pragma unroll
        for (int i = 0; i < 4; i++)
            residual[i] = RawFloat::load(y.residual.dtype,
                                         present & i % 2 * 2 ? row + y.residual.stride[1] : row,
                                         present & i / 2 * 4 ? column + TILE_ROWS / 2 : column);
    }

    // `sums` are as mma leaves them, and `scales` multiply each token's.
    DEVICE void store(const Outputs &y, float4 sums, float2 scales, Factors f) const {
        float values[] = {fmaf(sums.x * scales.x, f.x, f.z), fmaf(sums.y * scales.y, f.x, f.z),
                          fmaf(sums.z * scales.x, f.y, f.w), fmaf(sums.w * scales.y, f.y, f.w)};
        float added[4];
#pragma unroll
        for (int i = 0; i < 4; i++) added[i] = residual[i].widen(y.residual.dtype), pin(added[i]);
        if (y.gated)
            values[0] = swiglu(values[0], values[2]), values[1] = swiglu(values[1], values[3]);
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = __fadd_rn(values[i], added[i]);
        if (y.out.dtype == DCD_F32) return put(y, values);
        uint16_t halves[4];
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const uint32_t pair = y.out.dtype == DCD_F16
                                      ? pack_pair<__half>(values[i], values[i + 1])
                                      : pack_pair<__nv_bfloat16>(values[i], values[i + 1]);
            halves[i] = pair, halves[i + 1] = pair >> 16;
        }
        put(y, halves);
    }

  private:
    template <class T> DEVICE void put(const Outputs &y, const T (&values)[4]) const {
        T *const first = reinterpret_cast<T *>(to), *const second =
                                                        reinterpret_cast<T *>(to + y.out.stride[1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_global_if(present >> i & 1, (i % 2 ? second : first) + i / 2 * TILE_ROWS / 2,
                            values[i]);
    }

    char *to = nullptr;
    uint32_t present = 0; // a bit for each of the four
    RawFloat residual[4] = {};
};

// A strip's sums in shared memory: [pair of tokens][warp][g]. An entry is a lane's accumulator:
// rows g and g + 8 of both tokens. The 8 are permuted against bank conflicts.
namespace sums {

constexpr int ENTRY_BYTES = sizeof(float4), WARP_BYTES = 8 * ENTRY_BYTES,
              PAIR_BYTES = MATH_WARPS * WARP_BYTES;

DEVICE uint32_t entry(int pair, int warp, int g) {
    return pair * PAIR_BYTES + warp * WARP_BYTES + (g ^ pair % 4 * 2) * ENTRY_BYTES;
}

DEVICE float4 load(uint32_t entry) {
    const uint4 bits = load_shared_16(entry);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
}

DEVICE float4 plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// Over `parts` neighbouring warps, in the order that single/ has too.
DEVICE float4 total(uint32_t first, int parts) {
    const auto term = [&](int part) {
        return part < parts ? load(first + part * WARP_BYTES) : float4{};
    };
    return plus(plus(plus(term(0), term(1)), plus(term(2), term(3))),
                plus(plus(term(4), term(5)), plus(term(6), term(7))));
}

} // namespace sums

} // namespace gemv

#endif
