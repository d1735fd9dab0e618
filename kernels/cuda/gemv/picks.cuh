// The experts that a few tokens have picked, each listed once.
#ifndef DECODED_KERNELS_CUDA_GEMV_PICKS_CUH
#define DECODED_KERNELS_CUDA_GEMV_PICKS_CUH

#include "kernels/gpu/indices.cuh"

namespace gemv {

constexpr int FEW_PICKS = 256, FEW_EXPERTS = 32 * WARP_SIZE;

// Pick i is entry i % width of token i / width.
struct Picks {
    operand ids, weights; // [T, width]; absent: expert i % width, and 1
    int width, count;
    int experts;
    int tensor; // the ids' number in a fault word
    uint64_t *fault;

    DEVICE const int *address(int pick) const {
        return entry<int>(ids, pick / width, pick % width);
    }

    // Negative if there is none, or if it is out of range.
    DEVICE int checked_expert(int pick, const int *id) const {
        if (!ids.data) return pick % width;
        const int expert = read_once(id);
        if (expert >= experts) report_bad_index(fault, tensor, pick, expert);
        return expert < experts ? expert : -1;
    }
    DEVICE int checked_expert(int pick) const { return checked_expert(pick, address(pick)); }

    DEVICE float weight(int token, int column) const {
        return weights.data ? __ldcg(entry<float>(weights, token, column)) : 1;
    }

    template <class T> static DEVICE const T *entry(const operand &tensor, int token, int column) {
        return reinterpret_cast<const T *>(tensor.data + token * tensor.stride[0]) + column;
    }
};

// In shared memory. The block reads each id once, so its warps agree on it even if the caller
// changes it meanwhile.
struct alignas(16) Picked {
    int matrices[FEW_PICKS];  // checked ids, or the distinct ones in rising order
    uint32_t seen[WARP_SIZE]; // a bit for each expert
    int count;                // of the distinct ones

    // Each of these needs a barrier before the next.
    DEVICE void clear() {
        if (threadIdx.x < WARP_SIZE) seen[threadIdx.x] = 0;
    }
    DEVICE void mark(int expert) {
        if (expert >= 0) atomicOr(seen + expert / 32, 1u << expert % 32);
    }
    // By whole warps, the first among them. Gives the expert's number among the distinct ones.
    DEVICE int list(int expert) {
        const int lane = threadIdx.x % WARP_SIZE, word = max(expert, 0) / 32;
        int running = __popc(seen[lane]);
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2)
            if (const int below = lane_below(running, distance); lane >= distance) running += below;
        const int number = lane_read(running, word) - __popc(seen[word] >> (expert & 31));
        if (expert >= 0) matrices[number] = expert;
        if (threadIdx.x == WARP_SIZE - 1) count = running;
        return number;
    }
};

} // namespace gemv

#endif
