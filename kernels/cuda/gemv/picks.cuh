// The experts that a few tokens have picked, and which tokens meet each of them.
#ifndef DECODED_KERNELS_CUDA_GEMV_PICKS_CUH
#define DECODED_KERNELS_CUDA_GEMV_PICKS_CUH

#include "kernels/cuda/gemv/feed.cuh"
#include "kernels/gpu/indices.cuh"

namespace gemv {

// The most that a block can list.
constexpr int THREAD_PICKS = 2, FEW_PICKS = THREAD_PICKS * MATH_THREADS;
constexpr int FEW_EXPERTS = 32 * WARP_SIZE, FEW_TAKERS = 64;
constexpr int EXPERT_GROUPS = 8; // but half as many with up to 32 tokens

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
    uint64_t takers[FEW_PICKS]; // by group: bit n for token n
    int count;                  // of the groups
};

// What it takes to fill that. It lies where the sums will.
struct Tally {
    struct Half {
        uint32_t takers[FEW_EXPERTS];                  // of 32 tokens
        uint32_t opened[WARP_SIZE][EXPERT_GROUPS / 2]; // a bit for each expert with such a group
    } halves[2];
    uint32_t counts[FEW_EXPERTS / 4]; // of takers, a byte for each expert

    static int bytes(int tokens) { return tokens > 32 ? sizeof(Tally) : sizeof(Half); }
};

// An arithmetic thread's share of filling Picked. Each step needs a barrier before the next.
class Lister {
  public:
    struct Pick {
        const int *id = nullptr;
        uint32_t token = 0;
        int column = 0, expert = -1;
        bool present = false;
        bool repeats = false; // the token has another pick of this expert
        int group = 0, seat = 0;
    } mine[THREAD_PICKS];

    DEVICE Lister(const Picks &picks, int group_shift, Picked &picked, char *room)
        : picks(picks), shift(group_shift), wide(picks.count > 32 * picks.width), picked(picked),
          tally(*reinterpret_cast<Tally *>(room)) {
        static_assert(FEW_EXPERTS == 4 * MATH_THREADS);
        const auto clear = [](Tally::Half &half) {
            reinterpret_cast<uint4 *>(half.takers)[threadIdx.x] = {};
            if (threadIdx.x < WARP_SIZE) reinterpret_cast<uint4 *>(half.opened)[threadIdx.x] = {};
        };
        clear(tally.halves[0]);
        if (wide) clear(tally.halves[1]), tally.counts[threadIdx.x] = 0;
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
            const uint32_t expert = pick.expert, bit = 1u << pick.token % 32, byte = expert % 4 * 8;
            const uint32_t before = atomicOr(&tally.halves[pick.token / 32].takers[expert], bit);
            pick.repeats = before & bit;
            if (pick.repeats) continue;
            const uint32_t earlier =
                wide ? atomicAdd(&tally.counts[expert / 4], 1u << byte) >> byte & 0xff
                     : __popc(before);
            const uint32_t group = earlier >> shift;
            if (earlier == group << shift)
                atomicOr(&tally.halves[group / 4].opened[expert / 32][group % 4],
                         1u << expert % 32);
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
            const uint32_t expert = max(pick.expert, 0), half = pick.token / 32,
                           bit = 1u << pick.token % 32;
            const int rank = __popc(tally.halves[half].takers[expert] & (bit - 1)) +
                             (half ? __popc(tally.halves[0].takers[expert]) : 0);
            pick.seat = rank & ((1 << shift) - 1);
            pick.group = groups_among(expert / 32, (1u << expert % 32) - 1) + (rank >> shift) +
                         lane_read(running - own, expert / 32);
            if (pick.expert < 0) continue;
            if (pick.seat == 0) picked.matrices[pick.group] = expert;
            atomicOr(reinterpret_cast<uint32_t *>(&picked.takers[pick.group]) + half, bit);
        }
    }

  private:
    static DEVICE int number(int i) { return i * MATH_THREADS + threadIdx.x; }

    // Of some of the 32 experts in a word.
    DEVICE int groups_among(int word, uint32_t experts) const {
        const auto among_four = [&](int half) {
            const uint4 bits = reinterpret_cast<const uint4 *>(tally.halves[half].opened)[word];
            return __popc(bits.x & experts) + __popc(bits.y & experts) + __popc(bits.z & experts) +
                   __popc(bits.w & experts);
        };
        return among_four(0) + (wide ? among_four(1) : 0);
    }

    const Picks &picks;
    int shift;
    bool wide; // there are more than 32 tokens
    Picked &picked;
    Tally &tally;
};

} // namespace gemv

#endif
