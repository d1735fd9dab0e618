// What a chunk of 16 tokens does to any state, worked out from q, k, a and b alone.
//
// q and k stay the bf16 values that they are, and their norms go into the factors below. Token t
// adds u_t k_t^T to the state. With S the state before the chunk, g_t the decay since then, and
// D[t][j] the decay from token j to token t:
//
//   w_t = of_v[t] v_t - of_sk[t] S k_t    u_t, if no other token came before
//   u   = (I + A)^-1 w                    A[t][j] = beta_t D[t][j] k_t . k_j / |k_t|^2, j < t
//   o_t = of_sq[t] S q_t + (M u)_t        M[t][j] = D[t][j] q_t . k_j / |q_t|, j <= t
//   S'  = g_15 S + sum of D[15][j] u_j k_j^T
//
// Decays are multiplied and never divided, so none overflows or cancels. A short chunk ends with
// tokens that have a decay of 1, a beta of 0, and zeros for q, k and v.
#ifndef DECODED_KERNELS_GPU_GDN_MIXERS_CUH
#define DECODED_KERNELS_GPU_GDN_MIXERS_CUH

#include "kernels/gpu/gdn/tile.cuh"

namespace gdn {

constexpr int CHUNK_THREADS = GDN_HEAD / SIDE * WARP_SIZE, GATE_WARP = 7;

// A value for each token and channel. The padding spreads the rows over the banks.
using Vectors = uint16_t[SIDE][GDN_HEAD + 8];

// Up to 16 tokens.
struct Span {
    uint32_t word;

    static DEVICE Span of(int first, int count) { return {uint32_t(first) * 32 + count}; }
    DEVICE int first() const { return word / 32; }
    DEVICE int count() const { return word % 32; }
};

struct alignas(16) Mixers {
    // From w, as sums of bf16 parts: to each D[15][j] u_j, and to M u.
    uint16_t to_state[3][SIDE][SIDE], to_output[3][SIDE][SIDE];
    float2 of_v[SIDE / 2], of_sk[SIDE / 2], of_sq[SIDE / 2];
    float decay;
    Span finished; // the tokens whose o has been written
};

using Square = float[SIDE][SIDE + 4];

struct alignas(16) Scratch {
    Square k_k, q_k, q_q, decays; // the first two become A and M, and the third the inverse
    float since_start[SIDE], beta[SIDE];
};

DEVICE void multiply_vectors(const Vectors &left, const Vectors &right, Square &products) {
    Tile sums = {};
#pragma unroll
    for (int column = 0; column < GDN_HEAD; column += SIDE)
        add_product(sums, load_factor(left, column), load_factor(right, column));
#pragma unroll
    for (int p = 0; p < PAIRS; p++) {
        products[pair_row(p)][pair_column(p)] = sums.pair[p].x;
        products[pair_row(p)][pair_column(p) + 1] = sums.pair[p].y;
    }
}

DEVICE void spread_decays(float decay, float beta, Scratch &scratch) {
    const int j = tile_lane();
    float since_j = 1, since_start = 1;
#pragma unroll
    for (int t = 0; t < SIDE; t++) {
        const float step = lane_read(decay, t);
        since_j *= t > j ? step : 1;
        since_start *= t <= j ? step : 1;
        if (j < SIDE) scratch.decays[t][j] = t >= j ? since_j : 0;
    }
    if (j < SIDE) scratch.since_start[j] = since_start, scratch.beta[j] = beta;
}

// Column j of (I + A)^-1, by forward substitution.
DEVICE void invert(const Square &a, int j, Square &inverse) {
    float column[SIDE];
#pragma unroll
    for (int t = 0; t < SIDE; t++) {
        column[t] = t == j;
#pragma unroll
        for (int i = 0; i < t; i++) column[t] = fmaf(-a[t][i], column[i], column[t]);
    }
#pragma unroll
    for (int t = 0; t < SIDE; t++) inverse[t][j] = column[t];
}

// The whole block calls this, once it has stored q and k. Lane t of GATE_WARP has token t's decay
// and beta in `gates`.
DEVICE void work_out(const Vectors &q, const Vectors &k, float2 gates, float scale,
                     Mixers &mixers) {
    __shared__ Scratch scratch;
    const int warp = threadIdx.x / WARP_SIZE;
    const int t = threadIdx.x / SIDE, j = threadIdx.x % SIDE;
    if (warp == GATE_WARP) spread_decays(gates.x, gates.y, scratch);
    __syncthreads();
    if (warp < 3) {
        Square &products = warp == 0 ? scratch.k_k : warp == 1 ? scratch.q_k : scratch.q_q;
        multiply_vectors(warp == 0 ? k : q, warp == 2 ? q : k, products);
    }
    __syncthreads();

    if (t < SIDE) {
        const float k_scale = rsqrtf(scratch.k_k[t][t] + L2_NORM_EPS);
        const float q_scale = rsqrtf(scratch.q_q[t][t] + L2_NORM_EPS) * scale;
        const float of_v = scratch.beta[t] * k_scale;
        if (j < t) scratch.k_k[t][j] *= of_v * k_scale * scratch.decays[t][j];
        scratch.q_k[t][j] = j <= t ? scratch.q_k[t][j] * q_scale * scratch.decays[t][j] : 0;
        if (j == 0) {
            const auto own = [&](float2 *pairs) { return &pairs->x + t; };
            *own(mixers.of_v) = of_v;
            *own(mixers.of_sk) = of_v * k_scale * scratch.since_start[t];
            *own(mixers.of_sq) = q_scale * scratch.since_start[t];
        }
    }
    __syncthreads();
    Square &inverse = scratch.q_q;
    if (t == 0) invert(scratch.k_k, j, inverse);
    __syncthreads();

    if (t >= SIDE) return;
    float2 rest = {scratch.decays[SIDE - 1][t] * inverse[t][j], 0};
#pragma unroll
    for (int i = 0; i < SIDE; i++) rest.y = fmaf(scratch.q_k[t][i], inverse[i][j], rest.y);
#pragma unroll
    for (int part = 0; part < 3; part++) {
        const uint32_t codes = peel(rest);
        mixers.to_state[part][t][j] = codes;
        mixers.to_output[part][t][j] = codes >> 16;
    }
    if (threadIdx.x == 0) mixers.decay = scratch.since_start[SIDE - 1];
}

} // namespace gdn

#endif
