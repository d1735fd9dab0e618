// The small kernels around the two products of experts for many tokens. Every pick gets a row, and
// an expert's rows lie together, in the order of the picks.
#ifndef DECODED_KERNELS_CUDA_EXPERTS_SORT_CUH
#define DECODED_KERNELS_CUDA_EXPERTS_SORT_CUH

#include "kernels/cuda/gemv/many.cuh"
#include "kernels/cuda/gemv/picks.cuh"

namespace gemv::sorted {

// So that rows and groups can be counted in 16 bits.
constexpr int MOST_PICKS = 16384, SORT_THREADS = 512, SUM_THREADS = 256;

struct Sorting {
    Picks picks;
    int first_pick; // the others count from it
    int group_tokens;
    int *rows; // by pick; negative if it has no expert
    many::Group *groups;
    int *group_count;
    int *arrivals[2], arrival_counts[2];
    int warps; // that count
};

// By pick, its expert and its rank among its warp's picks of that expert; by expert, its first row;
// and by warp and expert, a count.
inline size_t sorting_bytes(int picks, int experts, int warps) {
    return picks * sizeof(short2) + (warps + 1) * experts * sizeof(uint16_t);
}

// The sum of `value` over the block's earlier threads, and in `all` over every one.
DEVICE uint32_t sum_before(uint32_t value, uint32_t &all) {
    __shared__ uint32_t by_warp[SORT_THREADS / WARP_SIZE];
    const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
    uint32_t running = value;
#pragma unroll
    for (int distance = 1; distance < WARP_SIZE; distance *= 2)
        if (const uint32_t below = lane_below(running, distance); lane >= distance)
            running += below;
    if (lane == WARP_SIZE - 1) by_warp[warp] = running;
    __syncthreads();
    const uint32_t theirs = lane < SORT_THREADS / WARP_SIZE ? by_warp[lane] : 0;
    __syncthreads();
    all = __reduce_add_sync(ALL_LANES, theirs);
    return __reduce_add_sync(ALL_LANES, lane < warp ? theirs : 0) + running - value;
}

// One block. It is a stable sort, so every run gives the same groups and the same bits.
static __global__ void __launch_bounds__(SORT_THREADS)
    sort_picks(const __grid_constant__ Sorting p) {
    extern __shared__ __align__(1024) char shared[];
    const int picks = p.picks.count, experts = p.picks.experts;
    short2 *ranked = reinterpret_cast<short2 *>(shared);
    uint16_t *first_rows = reinterpret_cast<uint16_t *>(ranked + picks),
             *counts = first_rows + experts;
    const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
    const int run = divide_up(picks, p.warps * WARP_SIZE) * WARP_SIZE;
    start_next_grid();
    for (int i = threadIdx.x; i < p.warps * experts; i += SORT_THREADS) counts[i] = 0;
    wait_for_previous_grid();
#pragma unroll 4
    for (int pick = threadIdx.x; pick < picks; pick += SORT_THREADS)
        ranked[pick].x = max(p.picks.checked_expert(p.first_pick + pick), -1);
    for (int which = 0; which < 2; which++)
        for (int i = threadIdx.x; i < p.arrival_counts[which]; i += SORT_THREADS)
            p.arrivals[which][i] = 0;
    __syncthreads();

    for (int start = warp * run; start < min(picks, (warp + 1) * run); start += WARP_SIZE) {
        const int pick = start + lane, expert = pick < picks ? ranked[pick].x : -1;
        const uint32_t peers = __match_any_sync(ALL_LANES, expert);
        const int rank =
            expert < 0 ? 0 : counts[warp * experts + expert] + __popc(peers & ((1u << lane) - 1));
        __syncwarp();
        if (expert >= 0) ranked[pick].y = rank;
        if (expert >= 0 && peers >> lane == 1) counts[warp * experts + expert] = rank + 1;
        __syncwarp();
    }
    __syncthreads();

    uint32_t earlier = 0; // groups in the high half, rows in the low
    for (int start = 0; start < experts; start += SORT_THREADS) {
        const int expert = start + threadIdx.x;
        int count = 0;
        for (int w = 0; w < p.warps && expert < experts; w++) {
            const int own = counts[w * experts + expert];
            counts[w * experts + expert] = count;
            count += own;
        }
        const int groups = divide_up(count, p.group_tokens);
        uint32_t all;
        const uint32_t before =
            earlier + sum_before(groups << 16 | divide_up(count, ROW_GROUP) * ROW_GROUP, all);
        earlier += all;
        if (expert < experts) first_rows[expert] = before;
        for (int i = 0, done = 0; i < groups; i++, done += p.group_tokens)
            p.groups[(before >> 16) + i] = {expert, int(before & 0xffff) + done,
                                            min(count - done, p.group_tokens)};
    }
    if (threadIdx.x == 0) *p.group_count = earlier >> 16;
    __syncthreads();

    for (int pick = threadIdx.x; pick < picks; pick += SORT_THREADS) {
        const int expert = ranked[pick].x;
        p.rows[pick] = expert < 0 ? -1
                                  : first_rows[expert] + counts[pick / run * experts + expert] +
                                        ranked[pick].y;
    }
}

struct Spreading {
    Tokens x;
    Packed to, hidden;
    int hidden_octets;
    const int *rows;
    int width;
};

// A block packs one token into the row of each of its picks. It also clears the end of those rows
// of `hidden`, which the first product does not write.
static __global__ void __launch_bounds__(PACK_THREADS)
    spread_tokens(const __grid_constant__ Spreading p) {
    wait_for_previous_grid();
    start_next_grid(); // only now, so that both products may read the groups as they start
    const auto for_each_row = [&](auto use) {
#pragma unroll 4
        for (int column = 0; column < p.width; column++)
            if (const int row = load_once<int>(p.rows + blockIdx.x * p.width + column); row >= 0)
                use(row);
    };
    for (int octet = p.hidden_octets + threadIdx.x; octet < p.hidden.places; octet += blockDim.x)
        for_each_row([&](int row) { p.hidden.clear(row, octet); });
    pack_token(p.x, 0, blockIdx.x, p.to, for_each_row);
}

struct Summing {
    const float *results; // [row][columns]
    const int *rows;
    Picks picks;
    operand residual, out;
    int columns;
};

// A thread adds four columns of token x's results, in the order of its picks.
static __global__ void __launch_bounds__(SUM_THREADS)
    sum_results(const __grid_constant__ Summing p) {
    constexpr int AT_ONCE = 5;
    start_next_grid();
    wait_for_previous_grid();
    const int token = blockIdx.x, width = p.picks.width;
    for (int64_t column = 4 * (blockIdx.y * SUM_THREADS + threadIdx.x); column < p.columns;
         column += 4 * SUM_THREADS * gridDim.y) {
        RawFloat residual[4] = {};
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (p.residual.data)
                residual[i] = RawFloat::load(DCD_BF16, token_row(p.residual, 0, token), column + i);
        float sums[4] = {};
        for (int start = 0; start < width; start += AT_ONCE) {
            int rows[AT_ONCE];
            float weights[AT_ONCE];
            float4 results[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                rows[i] =
                    start + i < width ? load_once<int>(p.rows + token * width + start + i) : -1;
                weights[i] = p.picks.weight(token, min(start + i, width - 1));
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                results[i] = rows[i] < 0 ? float4{}
                                         : __ldcs(reinterpret_cast<const float4 *>(
                                               p.results + int64_t{rows[i]} * p.columns + column));
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const float weight = rows[i] < 0 ? 0 : weights[i];
                sums[0] += weight * results[i].x, sums[1] += weight * results[i].y;
                sums[2] += weight * results[i].z, sums[3] += weight * results[i].w;
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            store_value(DCD_BF16, token_row(p.out, 0, token), column + i,
                        sums[i] + residual[i].widen(DCD_BF16));
    }
}

} // namespace gemv::sorted

#endif
