// The experts that a few tokens have picked, and which tokens meet each of them.
#ifndef DECODED_KERNELS_CUDA_GEMV_PICKS_CUH
#define DECODED_KERNELS_CUDA_GEMV_PICKS_CUH

#include "kernels/cuda/gemv/feed.cuh"
#include "kernels/gpu/indices.cuh"

namespace gemv {

// The most that a block can list.
constexpr int THREAD_PICKS = 2, FEW_PICKS = THREAD_PICKS * MATH_THREADS;
constexpr int FEW_EXPERTS = 32 * WARP_SIZE, FEW_TAKERS = 32, EXPERT_GROUPS = 4;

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
    DEVICE int checked(int pick, int expert) const {
        if (expert >= experts) report_bad_index(fault, tensor, pick, expert);
        return expert < experts ? expert : -1;
    }
    DEVICE int checked_expert(int pick, const int *id) const {
        return ids.data ? checked(pick, read_once(id)) : pick % width;
    }
    DEVICE int checked_expert(int pick) const { return checked_expert(pick, address(pick)); }

    DEVICE float weight(int token, int column) const {
        return weights.data ? __ldcg(entry<float>(weights, token, column)) : 1;
    }

    template <class T> static DEVICE const T *entry(const operand &tensor, int token, int column) {
        return reinterpret_cast<const T *>(tensor.data + token * tensor.stride[0]) + column;
    }
};

// In shared memory. The tokens that took an expert are cut into groups of 2^group_shift, and the
// groups are in the order of their experts. The block reads each id once, so its warps agree on it
// even if the caller changes it meanwhile.
struct alignas(BOX_ALIGN) Picked {
    int matrices[FEW_PICKS];    // by group; or plain checked ids
    uint32_t takers[FEW_PICKS]; // by group: bit n for token n
    uint32_t takers_of_expert[FEW_EXPERTS];
    uint32_t opened[WARP_SIZE][EXPERT_GROUPS]; // a bit for each expert that has such a group
    int count;                                 // of the groups
};

// An arithmetic thread's share of filling Picked. Each step needs a barrier before the next.
class Lister {
  public:
    struct Pick {
        const int *id = nullptr;
        int token = 0, column = 0, expert = -1;
        bool present = false;
        bool repeats = false; // the token has another pick of this expert
        int group = 0, seat = 0;
    } mine[THREAD_PICKS];

    DEVICE Lister(const Picks &picks, int group_shift, Picked &picked)
        : picks(picks), shift(group_shift), picked(picked) {
        static_assert(FEW_EXPERTS == 4 * MATH_THREADS);
        reinterpret_cast<uint4 *>(picked.takers_of_expert)[threadIdx.x] = {};
        if (threadIdx.x < WARP_SIZE) reinterpret_cast<uint4 *>(picked.opened)[threadIdx.x] = {};
#pragma unroll
        for (int i = 0; i < THREAD_PICKS; i++) {
            picked.takers[number(i)] = 0;
            if (number(i) >= picks.count) continue;
            Pick &pick = mine[i];
            pick.present = true;
            pick.token = number(i) / picks.width, pick.column = number(i) % picks.width;
            pick.id = Picks::entry<int>(picks.ids, pick.token, pick.column);
            pin(pick.id);
        }
    }

    DEVICE void read() {
        int ids[THREAD_PICKS];
#pragma unroll
        for (int i = 0; i < THREAD_PICKS; i++)
            ids[i] = !mine[i].present ? -1
                     : picks.ids.data ? read_once(mine[i].id)
                                      : mine[i].column;
#pragma unroll
        for (int i = 0; i < THREAD_PICKS; i++) mine[i].expert = picks.checked(number(i), ids[i]);
    }

    DEVICE void mark() {
#pragma unroll
        for (Pick &pick : mine) {
            if (pick.expert < 0) continue;
            const uint32_t before =
                atomicOr(&picked.takers_of_expert[pick.expert], 1u << pick.token);
            pick.repeats = before >> pick.token & 1;
            if (!pick.repeats && (__popc(before) & ((1 << shift) - 1)) == 0)
                atomicOr(&picked.opened[pick.expert / 32][__popc(before) >> shift],
                         1u << pick.expert % 32);
        }
    }

    DEVICE void list() {
        const int lane = threadIdx.x % WARP_SIZE, own = groups_among(lane, ~0u);
        int running = own;
#pragma unroll
        for (int distance = 1; distance < WARP_SIZE; distance *= 2)
            if (const int below = lane_below(running, distance); lane >= distance) running += below;
        if (threadIdx.x == WARP_SIZE - 1) picked.count = running;
#pragma unroll
        for (Pick &pick : mine) {
            const uint32_t expert = max(pick.expert, 0), bit = 1u << pick.token;
            const int rank = __popc(picked.takers_of_expert[expert] & (bit - 1));
            pick.seat = rank & ((1 << shift) - 1);
            pick.group = groups_among(expert / 32, (1u << expert % 32) - 1) + (rank >> shift) +
                         lane_read(running - own, expert / 32);
            if (pick.expert < 0) continue;
            if (pick.seat == 0) picked.matrices[pick.group] = expert;
            atomicOr(&picked.takers[pick.group], bit);
        }
    }

  private:
    static DEVICE int number(int i) { return i * MATH_THREADS + threadIdx.x; }

    // Of some of the 32 experts in a word.
    DEVICE int groups_among(int word, uint32_t experts) const {
        const uint4 bits = reinterpret_cast<const uint4 *>(picked.opened)[word];
        return __popc(bits.x & experts) + __popc(bits.y & experts) + __popc(bits.z & experts) +
               __popc(bits.w & experts);
    }

    const Picks &picks;
    int shift;
    Picked &picked;
};

} // namespace gemv

#endif
