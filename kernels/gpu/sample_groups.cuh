// What the blocks of `sample` note about a row, and how one block searches the row with that.
#ifndef DECODED_KERNELS_GPU_SAMPLE_GROUPS_CUH
#define DECODED_KERNELS_GPU_SAMPLE_GROUPS_CUH

#include "kernels/gpu/sample_row.cuh"

namespace sample {

// The sum of 2^(rate * (value - peak)).
struct Mass {
    float peak, sum;
};

struct Summary {
    uint64_t best;
    Mass raw, adjusted;
};

// What a block leaves in the workspace. The arrays hold a rank for each group.
struct Notes {
    Summary summary;
    uint32_t peaks[THREADS], scores[THREADS], raw_peaks[THREADS];
};

DEVICE float weight_of(float value, float peak, float rate) {
    return value > -INFINITY ? fast_exp2((value - peak) * rate) : 0;
}

// Candidates, the highest first. If they did not fit, `count` is more than THREADS.
struct Shortlist {
    uint64_t sorted[THREADS], unsorted[THREADS];
    int groups[THREADS]; // as their first tokens
    int count, group_count;
};

// A whole row in one block, where thread t has group t of every chunk. RAW: the logits as
// they came, with no bias, penalty or mask.
template <bool RAW> struct Groups {
    const Row &row;
    const Notes *notes;
    int chunks;

    DEVICE uint32_t peak(int chunk) const {
        return (RAW ? notes[chunk].raw_peaks : notes[chunk].peaks)[threadIdx.x];
    }

    DEVICE uint32_t own_peak() const {
        uint32_t found = 0;
#pragma unroll 8
        for (int chunk = 0; chunk < chunks; chunk++) found = max(found, peak(chunk));
        return found;
    }

    DEVICE Mass mass(float rate) const {
        const auto of_chunk = [&](int chunk) {
            return RAW ? notes[chunk].summary.raw : notes[chunk].summary.adjusted;
        };
        float top = -INFINITY, sum = 0;
        for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
            top = fmaxf(top, of_chunk(chunk).peak);
        top = block_max(top);
        for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS)
            sum += of_chunk(chunk).sum * weight_of(of_chunk(chunk).peak, top, rate);
        return {top, block_sum(sum)};
    }

    // Calls visit(chunk) for the thread's groups that reach `floor` and are `wanted`. A warp's
    // threads go through theirs side by side.
    template <class Wanted, class Visit>
    DEVICE void each_group(uint32_t floor, Wanted wanted, Visit visit) const {
#pragma unroll 1
        for (int base = 0; base < chunks; base += 32) {
            uint32_t chosen = 0;
#pragma unroll 8
            for (int i = 0; i < 32; i++) {
                const int chunk = min(base + i, chunks - 1);
                const bool high = peak(chunk) >= floor, asked = wanted(chunk);
                if (high && asked && base + i < chunks) chosen |= 1U << i;
            }
#pragma unroll 1
            while (chosen) {
                const int i = 31 - __clz(chosen);
                chosen ^= 1U << i;
                visit(base + i);
            }
        }
    }

    // Calls visit(logit, token) for those groups' logits from `floor` up. A floor is finite, and
    // so leaves out the -inf that fills the last chunk.
    template <class Wanted, class Visit>
    DEVICE void each(uint32_t floor, Wanted wanted, Visit visit) const {
        each_group(floor, wanted, [&](int chunk) {
            Group values;
            row.load(chunk, values);
            if (!RAW) row.adjust(chunk, values);
#pragma unroll
            for (int j = 0; j < GROUP; j++)
                if (float_to_rank(values[j]) >= floor) visit(values[j], token_in(chunk, j));
        });
    }
    template <class Visit> DEVICE void each(uint32_t floor, Visit visit) const {
        each(
            floor, [](int) { return true; }, visit);
    }

    // At least k logits reach this, since k / WARPS threads' do in each warp.
    DEVICE uint32_t floor_of_top(int k) const {
        if (k > THREADS) return LOWEST_FINITE;
        const uint32_t own = own_peak();
        int higher = 0;
#pragma unroll 8
        for (int lane = 0; lane < WARP_SIZE; lane++) higher += lane_read(own, lane) > own;
        return max(~block_max(higher < divide_up(k, WARPS) ? ~own : 0), LOWEST_FINITE);
    }

    // Lists the logits from `floor` up, and gives their number. All threads read any listed group.
    DEVICE int list(uint32_t floor, Shortlist &list) const {
        const int thread = threadIdx.x;
        if (thread == 0) list.count = list.group_count = 0;
        __syncthreads();
        each_group(
            floor, [](int) { return true; },
            [&](int chunk) {
                const int place = atomicAdd(&list.group_count, 1);
                if (place < THREADS) list.groups[place] = token_in(chunk, 0);
            });
        __syncthreads();
        if (list.group_count > THREADS) return list.group_count;
#pragma unroll 1
        for (int i = thread; i < list.group_count * GROUP; i += THREADS) {
            const int token = list.groups[i / GROUP] + i % GROUP * THREADS;
            if (token >= row.vocabulary) continue;
            const float z = RAW ? row.logits[token] : row.adjusted(row.logits[token], token);
            if (float_to_rank(z) < floor) continue;
            const int place = atomicAdd(&list.count, 1);
            if (place < THREADS) list.unsorted[place] = candidate(z, token);
        }
        __syncthreads();
        const int count = list.count;
        if (thread < count && count <= THREADS) {
            int place = 0;
            for (int i = 0; i < count; i++) place += list.unsorted[i] > list.unsorted[thread];
            list.sorted[place] = list.unsorted[thread];
        }
        __syncthreads();
        return count;
    }
};

// The best score from `floor` up. Each thread tries its most promising group, and then those that
// could beat the block's best.
DEVICE uint64_t best_above(const Groups<false> &groups, uint32_t floor) {
    const auto score = [&](int chunk) { return groups.notes[chunk].scores[threadIdx.x]; };
    uint32_t least = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < groups.chunks; chunk++)
        least = max(least, groups.peak(chunk) >= floor ? score(chunk) : 0);
    uint32_t most = UINT32_MAX;
    uint64_t best = 0;
#pragma unroll 1
    for (int round = 0; round < 2; round++) {
        groups.each(
            floor, [&](int chunk) { return score(chunk) >= least && score(chunk) < most; },
            [&](float z, int token) { best = max(best, groups.row.scored(z, token)); });
        best = block_max(best);
        most = least;
        least = best >> 32;
    }
    return best;
}

} // namespace sample

#endif
