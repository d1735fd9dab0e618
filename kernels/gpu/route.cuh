// How a block chooses a token's experts. Thread e takes expert e.
//
// Taking the best expert k times over would be k reductions, one after another. Instead an expert
// finds its own place, by counting those that beat it. Few have to count:
//
//   1. Each bucket of 16 neighbours finds its best.
//   2. An expert that the best of k buckets beat is out. The others, 1 to 3 times k, join a list.
//   3. A team of lanes counts the entries that beat one of those, which is its place if below k.
//   4. One warp normalises and stores the k.
//
// Experts compare by float_to_rank, where 0 is out of the running, and the first of equals wins.
#ifndef DECODED_KERNELS_GPU_ROUTE_CUH
#define DECODED_KERNELS_GPU_ROUTE_CUH

#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rows.cuh"

namespace route {

constexpr int BUCKET = 16, BUCKETS_AT_ONCE = 16, TEAM = 8;
static_assert(ROUTE_MAX_EXPERTS <= MOST_THREADS && ROUTE_MAX_PICKS <= WARP_SIZE);

struct alignas(16) Shared {
    uint32_t buckets[ROUTE_MAX_EXPERTS / BUCKET + BUCKETS_AT_ONCE], groups[ROUTE_MAX_GROUPS];
    uint64_t list[ROUTE_MAX_EXPERTS];
    float keys[ROUTE_MAX_EXPERTS + ROUTE_MAX_EXPERTS / 32];
    int ids[ROUTE_MAX_PICKS], listed;
    WarpValues largest, sum;

    // Spread out, so that the threads that scan groups meet in no bank.
    DEVICE float &key(int expert) { return keys[expert + expert / 32]; }
};

// How many of `ranks` beat the one at `own`, which need not be among them.
DEVICE int count_better(const uint32_t *ranks, int count, uint32_t rank, int own) {
    int better = 0;
#pragma unroll 1
    for (int i = 0; i < count; i++) better += (ranks[i] > rank) | ((ranks[i] == rank) & (i < own));
    return better;
}

DEVICE bool in_best_groups(const route_shape &shape, Shared &shared, float key) {
    const int size = shape.experts / shape.groups, expert = threadIdx.x;
    shared.key(expert) = key;
    __syncthreads();
    if (expert < shape.groups) {
        float best = -INFINITY, second = -INFINITY;
        bool nan = false;
#pragma unroll 4
        for (int i = 0; i < size; i++) {
            const float next = shared.key(expert * size + i);
            nan |= isnan(next);
            second = fmaxf(second, next < best ? next : best);
            best = fmaxf(best, next);
        }
        shared.groups[expert] = float_to_rank(nan                               ? NAN
                                              : shape.group_score == ROUTE_TOP2 ? best + second
                                                                                : best);
    }
    __syncthreads();
    const int group = min(expert / size, shape.groups - 1);
    return count_better(shared.groups, shape.groups, shared.groups[group], group) <
           shape.top_groups;
}

// How many buckets have a best above that rank.
DEVICE int count_buckets_above(const route_shape &shape, const Shared &shared, uint32_t rank) {
    int above[4] = {};
#pragma unroll 1
    for (int start = 0; start * BUCKET < shape.experts; start += BUCKETS_AT_ONCE)
#pragma unroll
        for (int i = 0; i < BUCKETS_AT_ONCE; i++) above[i % 4] += shared.buckets[start + i] > rank;
    return above[0] + above[1] + above[2] + above[3];
}

// Fills shared.ids, and gives every expert's weight to Shared::key.
DEVICE void take_best(const route_shape &shape, Shared &shared, uint32_t rank, float weight) {
    uint32_t best = rank;
#pragma unroll
    for (int mask = BUCKET / 2; mask > 0; mask /= 2) best = max(best, lane_xor(best, mask));
    if (threadIdx.x % BUCKET == 0) shared.buckets[threadIdx.x / BUCKET] = best;
    if (threadIdx.x < BUCKETS_AT_ONCE) shared.buckets[blockDim.x / BUCKET + threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.listed = 0;
    shared.key(threadIdx.x) = weight;
    __syncthreads();
    if (rank > 0 && count_buckets_above(shape, shared, rank) < shape.top_k)
        shared.list[atomicAdd(&shared.listed, 1)] = uint64_t{rank} << 32 | ~threadIdx.x;
    __syncthreads();
    const int listed = shared.listed, lane = threadIdx.x % TEAM;
#pragma unroll 1
    for (int first = threadIdx.x / WARP_SIZE * (WARP_SIZE / TEAM); first < listed;
         first += blockDim.x / TEAM) {
        const int own = first + threadIdx.x % WARP_SIZE / TEAM;
        const uint64_t entry = shared.list[min(own, listed - 1)];
        int place = 0;
#pragma unroll 1
        for (int i = lane; i < listed; i += 2 * TEAM)
            place +=
                (shared.list[i] > entry) + (i + TEAM < listed && shared.list[i + TEAM] > entry);
#pragma unroll
        for (int mask = TEAM / 2; mask > 0; mask /= 2) place += lane_xor(place, mask);
        if (lane == 0 && own < listed && place < shape.top_k) shared.ids[place] = ~uint32_t(entry);
    }
    __syncthreads();
}

// The block has a thread for every expert, and may have more.
class Chooser {
  public:
    DEVICE Chooser(const route_args &args, Shared &shared) : args(args), shared(shared) {}

    DEVICE void load_bias() {
        if (is_expert() && args.bias.dtype)
            bias = RawFloat::load(args.bias.dtype, args.bias.data, threadIdx.x);
    }

    DEVICE void load(int token) {
        const route_shape &shape = args.shape;
        const float *scores = row_of<float>(args.scores, token);
        score = is_expert() ? load_once<float>(scores + threadIdx.x) : -INFINITY;
        gate = shape.shared_gate ? load_once<float>(scores + shape.experts) : 0;
        live = args.live.dtype ? load_index(args.live, token) : 0;
    }

    // By all threads. It ends with a barrier, after which `expert` and `store` may be called.
    DEVICE void choose() {
        const route_shape &shape = args.shape;
        float weight = score;
        if (shape.scoring == ROUTE_SIGMOID) {
            weight = logistic(score);
        } else if (!weighs_late()) {
            weight = expf(score - block_max(score, shared.largest));
            weight /= block_sum(is_expert() ? weight : 0, shared.sum);
        }
        const float key = shape.by_score ? score : weight + bias.widen(args.bias.dtype);
        const bool running =
            (__builtin_expect(shape.groups == 1, true) || in_best_groups(shape, shared, key)) &&
            is_expert();
        // Padding may well have equal scores, all of which would be listed.
        const uint32_t spread = threadIdx.x % BUCKET * MOST_THREADS + threadIdx.x + 1;
        take_best(shape, shared, !running ? 0 : live < 0 ? spread : float_to_rank(key), weight);
    }

    DEVICE int expert(int place) const {
        const int beyond = place - args.shape.top_k;
        return live < 0 ? -1 : beyond < 0 ? shared.ids[place] : args.shape.experts + beyond;
    }

    // By one warp.
    DEVICE void store(int token) const {
        const route_shape &shape = args.shape;
        const int lane = threadIdx.x % WARP_SIZE;
        const bool chosen = lane < shape.top_k && live >= 0;
        float weight = chosen ? shared.key(shared.ids[lane]) : 0;
        if (chosen && weighs_late()) weight = expf(weight - shared.key(shared.ids[0]));
        if (shape.normalize) weight /= lane_sum<ROUTE_MAX_PICKS>(weight) + ROUTE_LEAST_SUM;
        const auto store_at = [&](int place, float value) {
            row_of<int>(args.expert_ids, token)[place] = expert(place);
            row_of<float>(args.expert_weights, token)[place] = live < 0 ? 0 : value;
        };
        if (lane < shape.top_k) store_at(lane, weight * args.scale);
        if (lane < shape.shared)
            store_at(shape.top_k + lane, shape.shared_gate ? logistic(gate) : 1);
    }

  private:
    template <class T> static DEVICE T *row_of(const operand &tensor, int token) {
        return reinterpret_cast<T *>(tensor.data + token * tensor.stride[0]);
    }
    DEVICE bool is_expert() const { return int(threadIdx.x) < args.shape.experts; }
    // A softmax that is normalised again needs only the chosen scores.
    DEVICE bool weighs_late() const {
        return args.shape.scoring == ROUTE_SOFTMAX && args.shape.by_score && args.shape.normalize;
    }

    const route_args &args;
    Shared &shared;
    RawFloat bias = {};
    float score = 0, gate = 0;
    int live = 0;
};

} // namespace route

#endif
