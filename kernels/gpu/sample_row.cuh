// One row of `sample` as a block sees it, and the sums and searches over a block that it needs.
//
// A row is cut into chunks of THREADS * GROUP logits. Thread t's GROUP logits of a chunk, which lie
// THREADS apart, are a group.
#ifndef DECODED_KERNELS_GPU_SAMPLE_ROW_CUH
#define DECODED_KERNELS_GPU_SAMPLE_ROW_CUH

#include "kernels/gpu/indices.cuh"
#include "kernels/sampling.h"

namespace sample {

constexpr int THREADS = 512, WARPS = THREADS / WARP_SIZE, GROUP = 16, CHUNK = THREADS * GROUP;
constexpr float LOG2_E = 1.44269504f, LN_2 = 0.693147181f;
constexpr uint32_t LOWEST_FINITE = 0x00800000; // as a rank

using Group = float[GROUP];

DEVICE int token_in(int chunk, int i) { return chunk * CHUNK + i * THREADS + threadIdx.x; }

// ---- Over a block. All threads call these, and all get the same bits ----

template <class T, class Join> DEVICE T reduce(T value, Join join) {
    __shared__ T of_warp[WARPS];
#pragma unroll
    for (int mask = WARP_SIZE / 2; mask > 0; mask /= 2) value = join(value, lane_xor(value, mask));
    __syncthreads();
    if (threadIdx.x % WARP_SIZE == 0) of_warp[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = of_warp[threadIdx.x % WARPS];
#pragma unroll
    for (int mask = WARPS / 2; mask > 0; mask /= 2) value = join(value, lane_xor(value, mask));
    return value;
}

template <class T> DEVICE T block_max(T value) {
    return reduce(value, [](T a, T b) { return a > b ? a : b; });
}
DEVICE float block_sum(float value) {
    return reduce(value, [](float a, float b) { return a + b; });
}

// The k-th largest of the ranks that `each` visits in all threads, found 11 bits at a time, or
// LOWEST_FINITE if there are fewer.
template <class Each> DEVICE uint32_t kth_largest(unsigned k, Each each) {
    constexpr int BITS = 11, BINS = 1 << BITS, OWN = BINS / THREADS;
    __shared__ unsigned counts[BINS], of_warp[WARPS], found[2];
    const int lane = threadIdx.x % WARP_SIZE, warp = threadIdx.x / WARP_SIZE;
    const int first = BINS - 1 - OWN * threadIdx.x; // a thread's bins go down from here
    uint32_t prefix = 0;
#pragma unroll 1
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
#pragma unroll
        for (int i = 0; i < OWN; i++) counts[first - i] = 0;
        __syncthreads();
        each([&](uint32_t rank) {
            if (rank >> shift >> BITS == prefix) atomicAdd(&counts[(rank >> shift) % BINS], 1U);
        });
        if (threadIdx.x == 0) found[1] = 0;
        __syncthreads();
        unsigned own = 0;
#pragma unroll
        for (int i = 0; i < OWN; i++) own += counts[first - i];
        unsigned above = own;
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2) {
            const unsigned lower = lane_below(above, distance);
            if (lane >= distance) above += lower;
        }
        if (lane == WARP_SIZE - 1) of_warp[warp] = above;
        __syncthreads();
        above -= own;
#pragma unroll 1
        for (int w = 0; w < warp; w++) above += of_warp[w];
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            const unsigned count = counts[first - i];
            if (above < k && k <= above + count) found[0] = first - i, found[1] = k - above;
            above += count;
        }
        __syncthreads();
        prefix = prefix << BITS | found[0];
        k = found[1];
        if (k == 0) return LOWEST_FINITE;
    }
    return max(prefix, LOWEST_FINITE);
}

// ---- A row ----

struct Row {
    sampling settings;
    const float *logits, *bias; // each table is null unless the row uses it
    int *counts;
    const uint32_t *mask;
    uint64_t key; // of its noise
    int vocabulary, slot, given;
    int failure; // what it gets for a token without a look at its logits, or 0

    DEVICE void load(int chunk, Group &values) const {
#pragma unroll
        for (int i = 0; i < GROUP; i++) {
            const int token = token_in(chunk, i);
            values[i] = token < vocabulary ? load_once<float>(logits + token) : -INFINITY;
        }
    }

    DEVICE float adjusted(float logit, int token) const {
        token = min(token, vocabulary - 1);
        return adjust_logit(&settings, logit, bias ? bias[token] : 0, counts ? counts[token] : 0,
                            !mask || mask[token / 32] >> token % 32 & 1);
    }

    DEVICE void adjust(int chunk, Group &values) const {
        if (!bias && !counts && !mask) {
#pragma unroll
            for (float &value : values) value = value < INFINITY ? value : INFINITY;
            return;
        }
        // As many loads are in flight together as there are registers for.
        constexpr int AT_ONCE = GROUP / 2;
#pragma unroll
        for (int first = 0; first < GROUP; first += AT_ONCE) {
            float biases[AT_ONCE];
            int seen[AT_ONCE];
            uint32_t allowed[AT_ONCE];
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const unsigned token = min(token_in(chunk, first + i), vocabulary - 1);
                biases[i] = bias ? load_once<float>(bias + token) : 0;
                seen[i] = counts ? load_once<int>(counts + token) : 0;
                allowed[i] = mask ? load_once<uint32_t>(mask + token / 32) : ~0U;
            }
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++)
                values[first + i] = adjust_logit(&settings, values[first + i], biases[i], seen[i],
                                                 allowed[i] >> threadIdx.x % 32 & 1);
        }
    }

    // With Gumbel noise, so that the best score is a draw. Winners have tiny fractions, where
    // -ln(1 - u) needs its series.
    DEVICE uint64_t scored(float z, int token) const {
        const float u = token_fraction(key, token);
        const float series =
            u * fmaf(u, fmaf(u, fmaf(u, fmaf(u, 0.2f, 0.25f), 1 / 3.0f), 0.5f), 1.0f);
        const float wait = u < 0.0625f ? series : -LN_2 * __log2f(1 - u);
        return candidate(fmaf(-LN_2 * settings.temperature, __log2f(wait), z), token);
    }
};

// One thread reads a row's indices and settings for its block, so that all agree.
DEVICE Row read_row(const sample_args &args, int index, uint64_t *fault) {
    const auto table = [](const operand &tensor, int row) {
        return tensor.data + row * tensor.stride[0];
    };
    const int slot = load_index(args.slots, index), position = load_index(args.positions, index);
    Row row = {};
    row.logits = reinterpret_cast<const float *>(table(args.logits, index));
    row.vocabulary = args.shape.vocabulary;
    row.slot = -1;
    row.given = args.given.dtype ? load_index(args.given, index) : -1;
    const auto refuse = [&](int tensor, int at, int value) {
        if (args.strict) report_bad_index(fault, tensor, at, value);
        row.failure = SAMPLE_BAD_ROW;
        return row;
    };
    if (slot < 0) return row.failure = SAMPLE_SKIPPED, row;
    if (slot >= args.slot_count) return refuse(SAMPLE_SLOTS, index, slot);
    if (row.given >= row.vocabulary) return refuse(SAMPLE_GIVEN, index, row.given);
    row.slot = slot;

    float numbers[SAMPLE_SETTING_COUNT] = {};
    uint32_t seed[2] = {};
#pragma unroll
    for (int i = 0; i < SAMPLE_SETTING_COUNT; i++)
        if (args.settings.dtype) numbers[i] = __uint_as_float(load_index(args.settings, slot, i));
#pragma unroll
    for (int i = 0; i < 2; i++)
        if (args.seeds.dtype) seed[i] = load_index(args.seeds, slot, i);
    const int bad = find_bad_setting(&args, numbers);
    if (bad >= 0) return refuse(SAMPLE_SETTINGS, index, bad);

    row.settings = read_sampling(numbers, row.vocabulary, row.given >= 0);
    if (row.settings.temperature > 0)
        row.key = draw_bits(uint64_t{seed[1]} << 32 | seed[0], static_cast<uint32_t>(position));
    if (row.settings.penalised) row.counts = reinterpret_cast<int *>(table(args.counts, slot));
    if (row.settings.flags & SAMPLE_USES_BIAS)
        row.bias = reinterpret_cast<const float *>(table(args.bias, slot));
    if (row.settings.flags & SAMPLE_USES_MASK)
        row.mask = reinterpret_cast<const uint32_t *>(table(args.mask, slot));
    return row;
}

} // namespace sample

#endif
