// experts, in four launches. A pair is one token's pick of one expert.
//
//   1. One block sorts the pairs by expert, and cuts each expert's into batches of 16.
//   2. The GEMV gives each pair its SwiGLU row, in bf16. An expert's batches are neighbours in the
//      grid, so its weights come from memory once.
//   3. The GEMV multiplies those rows by the down matrices.
//   4. Each token adds up its pairs, in the order of its picks.
//
// The order within an expert varies from run to run, which no pair's bits depend on.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/hip/gemv.cuh"

namespace experts {
namespace {

// The workspace. `inner` and `outer` have a row for each pair, in sorted order.
struct Work {
    char *inner, *outer;
    TokenBatch *batches;
    int *places; // each pair's in the sorted order, or -1
    int *tokens; // of each place
    int pairs, most_batches;
    uint64_t bytes;

    Work(const experts_shape &shape, void *workspace)
        : pairs(shape.tokens * shape.picks),
          most_batches(std::min(pairs, pairs / GEMV_MAX_TOKENS + shape.experts)), bytes(0) {
        const auto take = [&](uint64_t size) {
            bytes += size;
            return workspace ? static_cast<char *>(workspace) + bytes - size : nullptr;
        };
        outer = take(sizeof(float) * pairs * shape.hidden);
        inner = take(sizeof(uint16_t) * pairs * shape.width);
        batches = reinterpret_cast<TokenBatch *>(take(sizeof(TokenBatch) * most_batches));
        places = reinterpret_cast<int *>(take(sizeof(int) * pairs));
        tokens = reinterpret_cast<int *>(take(sizeof(int) * pairs));
    }
};

__global__ void __launch_bounds__(MOST_THREADS)
    sort_pairs(const experts_shape shape, const operand ids, const Work work, uint64_t *fault) {
    __shared__ int next_place[EXPERTS_MAX], places_taken, batches_taken;
    for (int e = threadIdx.x; e < shape.experts; e += blockDim.x) next_place[e] = 0;
    if (threadIdx.x == 0) places_taken = batches_taken = 0;
    __syncthreads();
    for (int pair = threadIdx.x; pair < work.pairs; pair += blockDim.x) {
        int id = shape.routed ? load_index(ids, pair / shape.picks, pair % shape.picks)
                              : pair % shape.picks;
        if (id >= shape.experts) report_bad_index(fault, EXPERTS_IDS, pair, id);
        if (id >= shape.experts || id < 0) id = -1;
        work.places[pair] = id;
        if (id >= 0) atomicAdd(&next_place[id], 1);
    }
    __syncthreads();
    for (int e = threadIdx.x; e < shape.experts; e += blockDim.x) {
        const int count = next_place[e], first = next_place[e] = atomicAdd(&places_taken, count);
        TokenBatch *batch =
            work.batches + atomicAdd(&batches_taken, divide_up<int>(count, GEMV_MAX_TOKENS));
        for (int i = 0; i < count; i += GEMV_MAX_TOKENS)
            *batch++ = {e, first + i, min(count - i, int{GEMV_MAX_TOKENS})};
    }
    __syncthreads();
    for (int i = batches_taken + threadIdx.x; i < work.most_batches; i += blockDim.x)
        work.batches[i] = {};
    for (int pair = threadIdx.x; pair < work.pairs; pair += blockDim.x) {
        const int id = work.places[pair];
        if (id >= 0)
            work.tokens[work.places[pair] = atomicAdd(&next_place[id], 1)] = pair / shape.picks;
    }
}

__global__ void __launch_bounds__(OCTET_THREADS)
    add_picks(const experts_args args, const Work work) {
    const experts_shape &shape = args.shape;
    const int64_t at = own_octet();
    for (int64_t token = blockIdx.y; at < shape.hidden && token < shape.tokens;
         token += gridDim.y) {
        const auto row = [&](const operand &tensor) {
            return tensor.data + token * tensor.stride[0];
        };
        Octet sum = args.residual.dtype
                        ? load_octet<false>(DCD_BF16, row(args.residual), at, shape.hidden)
                        : Octet{};
        for (int pick = 0; pick < shape.picks; pick++) {
            const int64_t place = work.places[token * shape.picks + pick];
            if (place < 0) continue;
            const float weight =
                args.expert_weights.dtype
                    ? load_once<float>(row(args.expert_weights) + sizeof(float) * pick)
                    : 1;
            const Octet term = load_octet<true>(DCD_F32, work.outer, place * shape.hidden + at, 0);
#pragma unroll
            for (int i = 0; i < 8; i++) sum.value[i] += weight * term.value[i];
        }
        store_octet<false>(DCD_BF16, row(args.out), at, shape.hidden, sum);
    }
}

gemv_shape shape_of(const experts_shape &shape, bool up, int batches) {
    gemv_shape product = {};
    product.w_dtype = up ? shape.up_dtype : shape.down_dtype;
    product.x_dtype = DCD_BF16;
    product.m = up ? 2 * shape.width : shape.hidden;
    product.k = up ? shape.hidden : shape.width;
    product.n = GEMV_MAX_TOKENS;
    product.l = batches;
    product.scale_rows = up ? shape.up_scale_rows : shape.down_scale_rows;
    product.normed = up && shape.normed;
    product.swiglu = up;
    return product;
}

dcd_code plan(const device_info *device, const op_shape *all, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = Work(all->experts, nullptr).bytes;
    TRY(prepare_kernel(sort_pairs, device, error));
    TRY(prepare_gemv(device, shape_of(all->experts, true, 0), error));
    TRY(prepare_gemv(device, shape_of(all->experts, false, 0), error));
    return prepare_kernel(add_picks, device, error);
}

dcd_code launch(const op_plan *, const op_args *all, const op_context *context, dcd_error *error) {
    const experts_args &args = all->experts;
    const experts_shape &shape = args.shape;
    const Work work(shape, context->workspace);
    gemv_args up = {shape_of(shape, true, work.most_batches)},
              down = {shape_of(shape, false, work.most_batches)};
    up.w = args.w_up, up.w_scale = args.w_up_scale, up.alpha = args.up_alpha;
    up.x = {args.x.data, {0, args.x.stride[0]}, DCD_BF16};
    up.norm_weight = args.norm_weight, up.norm_eps = args.norm_eps,
    up.norm_offset = args.norm_offset;
    up.out = down.x = {work.inner, {0, int64_t{2} * shape.width}, DCD_BF16};
    down.w = args.w_down, down.w_scale = args.w_down_scale, down.alpha = args.down_alpha;
    down.out = {work.outer, {0, int64_t{4} * shape.hidden}, DCD_F32};

    TRY(launch_kernel(sort_pairs, {1, threads_for(std::max(work.pairs, shape.experts))},
                      context->stream, error, shape, args.expert_ids, work, context->fault));
    TRY(launch_gemv(up, {work.batches, work.tokens}, context, error));
    TRY(launch_gemv(down, {work.batches, nullptr}, context, error));
    return launch_kernel(add_picks, octet_grid(shape.tokens, shape.hidden), context->stream, error,
                         args, work);
}

} // namespace
} // namespace experts

VENDOR_KERNEL(experts, experts::plan, experts::launch);
