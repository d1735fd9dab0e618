// How the sums of many tokens leave. A lane has two rows of many tokens, and a token's outputs are
// neighbours in memory. So they turn in shared memory, 32 tokens at a time.
#ifndef DECODED_KERNELS_CUDA_GEMV_TURNS_CUH
#define DECODED_KERNELS_CUDA_GEMV_TURNS_CUH

#include "kernels/cuda/gemv/outputs.cuh"

namespace gemv::many {

// A warpgroup's turn has a row for each token: the first halves of its eight octets, a gap against
// bank conflicts, and the second halves.
constexpr int TURN_TOKENS = WARP_SIZE, TURN_WARPS = 4, TURN_HALF = 36, TURN_PITCH = TURN_HALF + 32;
constexpr int TURNS_BYTES = MATH_WARPS / TURN_WARPS * TURN_TOKENS * TURN_PITCH * sizeof(float);

class Turn {
  public:
    DEVICE Turn(char *turns, int warp)
        : rows(reinterpret_cast<float *>(turns) + warp / TURN_WARPS * TURN_TOKENS * TURN_PITCH) {}

    // The lane's accumulators of 32 tokens.
    DEVICE void put(const float *sums, float2 alphas) const {
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
        float *own = rows + 2 * t * TURN_PITCH + g / 4 * TURN_HALF + g % 4 +
                     threadIdx.x / WARP_SIZE % TURN_WARPS * 8;
#pragma unroll
        for (int i = 0; i < TILE_ROWS; i++)
            own[(i / 4 * OCTET + i % 2) * TURN_PITCH + (i & 2) * 2] =
                sums[i] * (i & 2 ? alphas.y : alphas.x);
    }

    // A token's sums of one of a tile's two runs of rows.
    DEVICE Octet take(int token, int tile, int run, float scale) const {
        const float *first = rows + token * TURN_PITCH + (tile & (TURN_WARPS - 1)) * 8 + run * 4;
        const float4 a = *reinterpret_cast<const float4 *>(first);
        const float4 b = *reinterpret_cast<const float4 *>(first + TURN_HALF);
        Octet octet = {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
#pragma unroll
        for (float &value : octet.value) value *= scale;
        return octet;
    }

  private:
    float *rows;
};

DEVICE void apply_swiglu(Octet &gate, const Octet &up) {
#pragma unroll
    for (int i = 0; i < OCTET; i++) gate.value[i] = swiglu(gate.value[i], up.value[i]);
}

DEVICE void add_residual(Octet &octet, const Octet &residual) {
#pragma unroll
    for (int i = 0; i < OCTET; i++) octet.value[i] = __fadd_rn(octet.value[i], residual.value[i]);
}

// ---- Any form: a lane takes a token of its warp's tile ----

DEVICE Octet load_values(const operand &tensor, const char *row, uint32_t column, int count,
                         bool whole) {
    Octet octet;
    if (whole && tensor.dtype != DCD_F32)
        return Octet::unpack(tensor.dtype, load_once<uint4>(row + 2 * int64_t{column}));
#pragma unroll
    for (int i = 0; i < OCTET; i++)
        octet.value[i] =
            RawFloat::load(tensor.dtype, row, column + min(i, count - 1)).widen(tensor.dtype);
    return octet;
}

DEVICE void store_values(dcd_dtype dtype, char *row, uint32_t column, const Octet &octet, int count,
                         bool whole) {
    const float *v = octet.value;
    if (whole && dtype == DCD_F32) {
        float4 *to = reinterpret_cast<float4 *>(row + 4 * int64_t{column});
        to[0] = {v[0], v[1], v[2], v[3]};
        to[1] = {v[4], v[5], v[6], v[7]};
    } else if (whole) {
        *reinterpret_cast<uint4 *>(row + 2 * int64_t{column}) =
            dtype == DCD_F16 ? octet.pack<__half>() : octet.pack<__nv_bfloat16>();
    } else {
#pragma unroll
        for (int i = 0; i < OCTET; i++)
            if (i < count) store_value(dtype, row, column + i, v[i]);
    }
}

// `scale` multiplies the sums.
DEVICE void finish_token(const Outputs &y, bool aligned, int matrix, int l, int token, int tile,
                         const Turn &turn, float scale) {
    const uint32_t first_column = uint32_t(tile) * y.tile_columns();
    const auto biased = [&](int run) {
        Octet octet = turn.take(threadIdx.x % WARP_SIZE, tile, run, scale);
        if (!y.bias.data || matrix < 0) return octet;
#pragma unroll
        for (int i = 0; i < OCTET; i++) {
            const uint32_t column = first_column + i;
            if (run ? y.has_second_row(column) : column < uint32_t(y.columns))
                octet.value[i] +=
                    y.load_bias(matrix, run ? y.second_row(column) : column).widen(y.bias.dtype);
        }
        return octet;
    };
#pragma unroll 1
    for (int run = 0; run < (y.gated ? 1 : 2); run++) {
        const uint32_t column = first_column + OCTET * run;
        if (column >= uint32_t(y.columns)) return;
        const int count = min(y.columns - column, OCTET);
        const bool whole = aligned && count == OCTET;
        Octet octet = biased(run);
        if (y.gated) apply_swiglu(octet, biased(1));
        if (y.residual.data)
            add_residual(octet, load_values(y.residual, token_row(y.residual, l, token), column,
                                            count, whole));
        store_values(y.out.dtype, token_row(y.out, l, token), column, octet, count, whole);
    }
}

// ---- Aligned bf16 with no bias: neighbouring threads take neighbouring octets ----

inline bool suits_lean_outlet(const Outputs &y) {
    return y.out.dtype == DCD_BF16 && (!y.residual.data || y.residual.dtype == DCD_BF16) &&
           !y.bias.data && y.columns % OCTET == 0;
}

// Warps that work `together` store whole lines. The residual and the scales load a turn ahead.
template <bool GATED> class LeanOutlet {
    static constexpr int RUNS = GATED ? 1 : 2, STEP = TURN_TOKENS / RUNS;

  public:
    DEVICE LeanOutlet(const Outputs &y, int l, int first_token, int tokens, int own_tile,
                      const float *all_scales, bool together)
        : y(y), together(together) {
        const int shift = together ? 2 : 0;
        const int thread = threadIdx.x & ((WARP_SIZE << shift) - 1);
        token = thread / RUNS >> shift;
        tile = (own_tile >> shift << shift) + (thread / RUNS & ((1 << shift) - 1));
        const uint32_t column = (uint32_t(tile) * RUNS + run()) * OCTET;
        left = column < uint32_t(y.columns) ? tokens - token : 0;
        out = token_row(y.out, l, first_token + token) + 2 * uint64_t{column};
        residual = token_row(y.residual, l, first_token + token) + 2 * uint64_t{column};
        scales = all_scales ? all_scales + token : nullptr;
#pragma unroll
        for (int i = 0; i < RUNS; i++) load(i, i * STEP);
    }

    // A turn that all of the warps have put, or are putting.
    DEVICE void store(const Turn &turn, float gain) {
        Octet octets[RUNS];
        meet();
#pragma unroll
        for (int i = 0; i < RUNS; i++)
            octets[i] = turn.take(token + i * STEP, tile, run(), next[i].scale * gain);
        if (GATED) apply_swiglu(octets[0], turn.take(token, tile, 1, next[0].scale * gain));
        meet();
#pragma unroll
        for (int i = 0; i < RUNS; i++) {
            if (y.residual.data)
                add_residual(octets[i], Octet::unpack<__nv_bfloat16>(next[i].residual));
            load(i, TURN_TOKENS + i * STEP);
            if (i * STEP < left)
                *reinterpret_cast<uint4 *>(out + i * STEP * y.out.stride[1]) =
                    octets[i].template pack<__nv_bfloat16>();
        }
        left -= TURN_TOKENS;
        out += TURN_TOKENS * y.out.stride[1];
        residual += TURN_TOKENS * y.residual.stride[1];
        if (scales) scales += TURN_TOKENS;
    }

  private:
    static DEVICE int run() { return threadIdx.x % RUNS; }

    DEVICE void meet() const {
        if (together)
            named_barrier_sync(1 + threadIdx.x / (TURN_WARPS * WARP_SIZE), TURN_WARPS * WARP_SIZE);
        else
            __syncwarp();
    }

    DEVICE void load(int i, int ahead) {
        if (ahead >= left) return;
        if (y.residual.data)
            next[i].residual = load_once<uint4>(residual + ahead * y.residual.stride[1]);
        if (scales) next[i].scale = load_once<float>(scales + ahead);
    }

    const Outputs &y;
    bool together;
    int token, tile, left; // the thread's first in a turn, and how many tokens follow from there
    char *out;
    const char *residual;
    const float *scales;
    struct {
        uint4 residual = {};
        float scale = 1;
    } next[RUNS];
};

} // namespace gemv::many

#endif
