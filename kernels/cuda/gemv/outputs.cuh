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

// One output column's way out, for two neighbouring tokens. It is set up while the block waits for
// its first slot, since what is left then lies on the path from one kernel to the next.
class Outlet {
  public:
    DEVICE void aim(const Outputs &y, int l, int token, uint32_t column) {
        const uint32_t place = y.arranged ? Order(y.next).place_of_value(column) : column;
        to = token_row(y.out, l, token) + uint64_t{place} * (y.out.dtype == DCD_F32 ? 4 : 2);
        pin(to);
    }

    DEVICE void load_weights(const Outputs &y, int matrix, uint32_t column) {
        if (y.alpha.data) {
            const char *first = y.alpha.data + matrix * y.alpha.stride[0];
            alpha[0] = load_once<float>(first + column * y.alpha.stride[1]);
            if (y.gated)
                alpha[1] = load_once<float>(first + (column + y.columns) * y.alpha.stride[1]);
        }
        if (!y.bias.data) return;
        bias[0] = y.load_bias(matrix, column).widen(y.bias.dtype);
        if (y.gated) bias[1] = y.load_bias(matrix, column + y.columns).widen(y.bias.dtype);
    }

    DEVICE void load_residual(const Outputs &y, int l, int token, uint32_t column, bool both) {
        if (!y.residual.data) return;
        const char *row = token_row(y.residual, l, token);
        const RawFloat first = RawFloat::load(y.residual.dtype, row, column);
        const RawFloat second =
            RawFloat::load(y.residual.dtype, both ? row + y.residual.stride[1] : row, column);
        residual = {first.widen(y.residual.dtype), second.widen(y.residual.dtype)};
    }

    DEVICE void skip_tokens(const Outputs &y, int count) { to += count * y.out.stride[1]; }

    // `scales` multiply each token's sums. Run 1 is the up row of a gated matrix.
    DEVICE float2 weigh(int run, float2 sums, float2 scales) const {
        return {fmaf(sums.x * scales.x, alpha[run], bias[run]),
                fmaf(sums.y * scales.y, alpha[run], bias[run])};
    }

    DEVICE void store(const Outputs &y, float2 values, bool both) const {
        values = {__fadd_rn(values.x, residual.x), __fadd_rn(values.y, residual.y)};
        char *next = to + y.out.stride[1];
        if (y.out.dtype == DCD_F32) {
            *reinterpret_cast<float *>(to) = values.x;
            if (both) *reinterpret_cast<float *>(next) = values.y;
            return;
        }
        const uint32_t pair = y.out.dtype == DCD_F16 ? pack_pair<__half>(values.x, values.y)
                                                     : pack_pair<__nv_bfloat16>(values.x, values.y);
        *reinterpret_cast<uint16_t *>(to) = pair;
        if (both) *reinterpret_cast<uint16_t *>(next) = pair >> 16;
    }

  private:
    char *to = nullptr;
    float alpha[2] = {1, 1}, bias[2] = {};
    float2 residual = {};
};

// A strip's sums in shared memory: [pair of tokens][warp][g]. An entry is a lane's accumulator:
// rows g and g + 8 of both tokens. The 8 are permuted against bank conflicts.
namespace sums {

constexpr int ENTRY_BYTES = sizeof(float4), WARP_BYTES = 8 * ENTRY_BYTES,
              PAIR_BYTES = MATH_WARPS * WARP_BYTES;

DEVICE uint32_t entry(int pair, int warp, int g) {
    return pair * PAIR_BYTES + warp * WARP_BYTES + (g ^ pair % 4 * 2) * ENTRY_BYTES;
}

DEVICE uint32_t of_later_pair(uint32_t entry, int pair, int later) {
    return (entry + later * PAIR_BYTES) ^ (pair ^ (pair + later)) % 4 * 2 * ENTRY_BYTES;
}

DEVICE float4 load(uint32_t entry) {
    const uint4 bits = load_shared_16(entry);
    return {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z),
            __uint_as_float(bits.w)};
}

// Of one row, over `parts` neighbouring warps, in the order that single.cuh has too.
DEVICE float2 total(uint32_t first, int parts) {
    const auto term = [&](int part) {
        const uint2 bits = part < parts ? load_shared_8(first + part * WARP_BYTES) : uint2{};
        return float2{__uint_as_float(bits.x), __uint_as_float(bits.y)};
    };
    const auto plus = [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; };
    return plus(plus(plus(term(0), term(1)), plus(term(2), term(3))),
                plus(plus(term(4), term(5)), plus(term(6), term(7))));
}

} // namespace sums

} // namespace gemv

#endif
