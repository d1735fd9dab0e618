// route. A block takes a token, and thread e its expert e.
//
// Taking the best expert k times over would be k reductions, one after another. Instead an expert
// finds its own place, by counting those that beat it. Few have to count:
//
//   1. Each bucket of 16 neighbours finds its best.
//   2. An expert that the best of k buckets beat is out. The others, 1 to 3 times k, join a list.
//   3. Each of those counts the entries that beat it, and takes that place if it is below k.
//   4. The first warp normalises and stores the k.
//
// Experts compare by float_to_rank, where 0 is out of the running, and the first of equals wins.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rows.cuh"

namespace route {

constexpr int BUCKET = 16;
static_assert(ROUTE_MAX_EXPERTS <= MOST_THREADS && ROUTE_MAX_PICKS <= WARP_SIZE);

struct alignas(16) Shared {
    uint32_t buckets[ROUTE_MAX_EXPERTS / BUCKET], groups[ROUTE_MAX_GROUPS];
    uint64_t list[ROUTE_MAX_EXPERTS];
    float keys[ROUTE_MAX_EXPERTS + ROUTE_MAX_EXPERTS / 32], weights[ROUTE_MAX_PICKS];
    int ids[ROUTE_MAX_PICKS], listed;
    WarpValues largest, sum;

    // Spread out, so that the threads that scan groups meet in no bank.
    DEVICE float &key(int expert) { return keys[expert + expert / 32]; }
};

// How many of `ranks` beat the one at `own`, which need not be among them.
DEVICE int count_better(const uint32_t *ranks, int count, uint32_t rank, int own) {
    int better = 0;
#pragma unroll 4
    for (int i = 0; i < count; i++) better += ranks[i] >= rank && (ranks[i] > rank || i < own);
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

// Fills shared.ids and shared.weights.
DEVICE void take_best(int top_k, Shared &shared, uint32_t rank, float weight) {
    uint32_t best = rank;
#pragma unroll
    for (int mask = BUCKET / 2; mask > 0; mask /= 2) best = max(best, lane_xor(best, mask));
    if (threadIdx.x % BUCKET == 0) shared.buckets[threadIdx.x / BUCKET] = best;
    if (threadIdx.x == 0) shared.listed = 0;
    __syncthreads();
    const bool listed = rank > 0 && count_better(shared.buckets, blockDim.x / BUCKET, rank,
                                                 threadIdx.x / BUCKET) < top_k;
    const uint64_t entry = uint64_t{rank} << 32 | ~threadIdx.x;
    if (listed) shared.list[atomicAdd(&shared.listed, 1)] = entry;
    __syncthreads();
    if (listed) {
        int place = 0;
#pragma unroll 4
        for (int i = 0; i < shared.listed; i++) place += shared.list[i] > entry;
        if (place < top_k) {
            shared.ids[place] = threadIdx.x;
            shared.weights[place] = weight;
        }
    }
    __syncthreads();
}

static __global__ void __launch_bounds__(MOST_THREADS)
    choose(const __grid_constant__ route_args args, uint32_t constants) {
    __shared__ Shared shared;
    const route_shape &shape = args.shape;
    const int token = blockIdx.x, own = threadIdx.x;
    const bool is_expert = own < shape.experts, biased = is_expert && args.bias.dtype;
    start_next_grid();
    if (!(constants >> ROUTE_BIAS & 1) && args.bias.dtype) wait_for_previous_grid();
    const RawFloat bias =
        biased ? RawFloat::load(args.bias.dtype, args.bias.data, own) : RawFloat{};
    wait_for_previous_grid();
    const float *scores =
        reinterpret_cast<const float *>(args.scores.data + token * args.scores.stride[0]);
    const float score = is_expert ? load_once<float>(scores + own) : -INFINITY;
    const float gate = shape.shared_gate ? load_once<float>(scores + shape.experts) : 0;
    const int live = args.live.dtype ? load_index(args.live, token) : 0;

    // A softmax that is normalised again needs only the chosen scores.
    const bool late = shape.scoring == ROUTE_SOFTMAX && shape.by_score && shape.normalize;
    float weight = score;
    if (shape.scoring == ROUTE_SIGMOID) {
        weight = logistic(score);
    } else if (!late) {
        weight = expf(score - block_max(score, shared.largest));
        weight /= block_sum(is_expert ? weight : 0, shared.sum);
    }
    const float key = shape.by_score ? score : weight + bias.widen(args.bias.dtype);
    const bool running = (shape.groups == 1 || in_best_groups(shape, shared, key)) && is_expert;
    take_best(shape.top_k, shared, running ? float_to_rank(key) : 0, weight);
    if (own >= WARP_SIZE) return;

    weight = 0;
    if (own < shape.top_k)
        weight = late ? expf(shared.weights[own] - shared.weights[0]) : shared.weights[own];
    if (shape.normalize) weight /= lane_sum<ROUTE_MAX_PICKS>(weight) + ROUTE_LEAST_SUM;
    const auto store = [&](int place, int id, float value) {
        reinterpret_cast<int *>(args.expert_ids.data + token * args.expert_ids.stride[0])[place] =
            live < 0 ? -1 : id;
        reinterpret_cast<float *>(args.expert_weights.data +
                                  token * args.expert_weights.stride[0])[place] =
            live < 0 ? 0 : value;
    };
    if (own < shape.top_k) store(own, shared.ids[own], weight * args.scale);
    if (own < shape.shared)
        store(shape.top_k + own, shape.experts + own, shape.shared_gate ? logistic(gate) : 1);
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *, dcd_error *error) {
    return prepare_kernel(choose, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const route_args &args = all->route;
    LaunchShape grid = {dim3(args.tokens), threads_for(args.shape.experts)};
    grid.dependent = true;
    return launch_kernel(choose, grid, context->stream, error, args, context->constants);
}

} // namespace route

PORTABLE_KERNEL(route, route::plan, route::launch);
