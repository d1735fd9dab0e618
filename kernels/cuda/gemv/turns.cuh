// How the sums of many tokens leave. A lane has two rows of many tokens, and a token's outputs are
// neighbours in memory. So they turn in shared memory, 32 or 64 tokens at a time.
#ifndef DECODED_KERNELS_CUDA_GEMV_TURNS_CUH
#define DECODED_KERNELS_CUDA_GEMV_TURNS_CUH

#include "kernels/cuda/gemv/outputs.cuh"

namespace gemv::many {

// A warpgroup's turn has a row for each token: the first halves of its eight octets, a gap against
// bank conflicts, and the second halves.
constexpr int TURN_TOKENS = WARP_SIZE, TURN_WARPS = 4, TURN_HALF = 36, TURN_PITCH = TURN_HALF + 32;
// LeanOutlet uses the same memory in its own way.
constexpr int TURN_BYTES = 10 << 10, TURNS_BYTES = MATH_WARPS / TURN_WARPS * TURN_BYTES;
static_assert(TURN_TOKENS * TURN_PITCH * sizeof(float) <= TURN_BYTES);

class Turn {
  public:
    DEVICE explicit Turn(char *memory) : rows(reinterpret_cast<float *>(memory)) {}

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

// ---- Aligned bf16 with no bias ----

inline bool suits_lean_outlet(const Outputs &y) {
    return y.out.dtype == DCD_BF16 && (!y.residual.data || y.residual.dtype == DCD_BF16) &&
           !y.bias.data && y.columns % OCTET == 0;
}

// A warpgroup finishes its values where they are, and they turn as 8 x 8 matrices of bf16. It then
// stores whole lines. The residual comes the same way backwards, and is loaded a turn ahead.
//
// Shared memory has a padded row for each token of a turn, and then all tokens' scales.
template <bool GATED, int MOST_TOKENS> class LeanOutlet {
    static constexpr int THREADS = TURN_WARPS * WARP_SIZE, RUNS = GATED ? 1 : 2;
    static constexpr int TOKENS = MOST_TOKENS < 64 ? MOST_TOKENS : 64; // of a turn
    static constexpr int ROW_PIECES = TURN_WARPS * RUNS, PITCH = (ROW_PIECES + 1) * PIECE_BYTES;
    // A warp's four matrices cover so many tokens, and so do the warpgroup's pieces.
    static constexpr int STEP = THREADS / ROW_PIECES, STEPS = TOKENS / STEP;
    static constexpr int SCALES_AT = TOKENS * PITCH;
    static_assert(SCALES_AT + THREADS * sizeof(float2) <= TURN_BYTES);

  public:
    DEVICE LeanOutlet(const Outputs &y, char *memory, int l, int first_token, int tokens, int tile)
        : y(y), memory(memory), tokens(tokens) {
        const int thread = threadIdx.x % THREADS, lane = thread % WARP_SIZE;
        const int token = thread / ROW_PIECES, piece = thread % ROW_PIECES;
        const uint32_t column = (uint32_t(tile & -TURN_WARPS) * RUNS + piece) * OCTET;
        left = column < uint32_t(y.columns) ? tokens - token : 0;
        out = token_row(y.out, l, first_token + token) + 2 * uint64_t{column};
        residual = token_row(y.residual, l, first_token + token) + 2 * uint64_t{column};
        own_piece = shared_address(memory) + token * PITCH + piece * PIECE_BYTES;
        matrices = shared_address(memory) + (thread / WARP_SIZE * RUNS) * PIECE_BYTES;
        matrix_row = (lane / 8 / RUNS * OCTET + lane % 8) * PITCH + lane / 8 % RUNS * PIECE_BYTES;
    }

    // If the sums are `scaled`, thread i brings the `scales` of tokens i and i + 128.
    DEVICE void store(const float (&sums)[MOST_TOKENS / 2], float2 alphas, bool scaled,
                      float2 scales) {
        float *const all_scales = reinterpret_cast<float *>(memory + SCALES_AT);
        uint4 added[STEPS] = {};
        if (y.residual.data) load_residual(added, 0);
        all_scales[threadIdx.x % THREADS] = scales.x;
        if (MOST_TOKENS > THREADS) all_scales[threadIdx.x % THREADS + THREADS] = scales.y;
#pragma unroll
        for (int first = 0; first < MOST_TOKENS; first += TOKENS) {
            if (first >= tokens) break;
            if (y.residual.data) {
#pragma unroll
                for (int i = 0; i < STEPS; i++)
                    store_shared_16(own_piece + i * STEP * PITCH, added[i]);
                if (first + TOKENS < MOST_TOKENS) load_residual(added, first + TOKENS);
            }
            meet();
            float values[TOKENS / 2];
#pragma unroll
            for (int i = 0; i < TOKENS / 2; i++)
                values[i] = sums[first / 2 + i] * (i & 2 ? alphas.y : alphas.x);
            if (scaled) scale(values, all_scales + first + threadIdx.x % 4 * 2);
#pragma unroll
            for (int i = 0; GATED && i < TOKENS / 4; i++)
                values[i] = swiglu(values[i + (i & ~1)], values[i + (i & ~1) + 2]);
            if (y.residual.data) add_turned(values);
#pragma unroll
            for (int i = 0; i < STEPS; i++) put(i, values + 8 * i);
            meet();
            uint4 pieces[STEPS];
#pragma unroll
            for (int i = 0; i < STEPS; i++)
                pieces[i] = load_shared_16(own_piece + i * STEP * PITCH);
#pragma unroll
            for (int i = 0; i < STEPS; i++, out += STEP * y.out.stride[1])
                if (first + i * STEP < left) *reinterpret_cast<uint4 *>(out) = pieces[i];
        }
    }

  private:
    static DEVICE void meet() { named_barrier_sync(1 + threadIdx.x / THREADS, THREADS); }

    DEVICE void load_residual(uint4 (&pieces)[STEPS], int first) {
#pragma unroll
        for (int i = 0; i < STEPS; i++, residual += STEP * y.residual.stride[1])
            if (first + i * STEP < left) pieces[i] = load_once<uint4>(residual);
    }

    static DEVICE void scale(float (&values)[TOKENS / 2], const float *scales) {
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i += 2) {
            const float2 pair = *reinterpret_cast<const float2 *>(scales + i / 4 * OCTET);
            values[i] *= pair.x, values[i + 1] *= pair.y;
        }
    }

    DEVICE void add_turned(float (&values)[TOKENS / 2]) const {
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            uint32_t pairs[4];
            load_transposed_matrices(pairs, matrices + matrix_row + i * STEP * PITCH);
            const Octet octet =
                Octet::unpack<__nv_bfloat16>({pairs[0], pairs[1], pairs[2], pairs[3]});
#pragma unroll
            for (int j = 0; j < OCTET; j++)
                values[8 * i + j] = __fadd_rn(values[8 * i + j], octet.value[j]);
        }
    }

    DEVICE void put(int step, const float *values) const {
        const uint32_t first = matrices + step * STEP * PITCH, lane = threadIdx.x % WARP_SIZE;
        uint32_t pairs[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            pairs[j] = pack_pair<__nv_bfloat16>(values[2 * j], values[2 * j + 1]);
        if constexpr (HAS_BULK_COPIES) store_transposed_matrices(first + matrix_row, pairs);
#pragma unroll
        for (int j = 0; !HAS_BULK_COPIES && j < 4; j++)
            store_shared_4(first + (j / RUNS * OCTET + lane / 4) * PITCH + j % RUNS * PIECE_BYTES +
                               lane % 4 * 4,
                           transpose_matrix(pairs[j]));
    }

    const Outputs &y;
    char *memory;
    int tokens, left; // the second from the thread's first token on
    char *out;
    const char *residual;
    uint32_t own_piece, matrices, matrix_row;
};

} // namespace gemv::many

#endif
