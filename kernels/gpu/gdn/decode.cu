// gdn_decode's plan: which kernels a shape gets, and what they keep in the workspace.
//
//   tokens that stay in a log    [convolve] decode_logged
//   a call that may have prompts decode_tokens prepare_prompts run_prompts finish_prompts
//   any other                    decode_tokens
#define FRESH_THREAD_INDEX // see kernels/hip/wave.cuh
#include "kernels/gpu/gdn/conv.cuh"
#include "kernels/gpu/gdn/logged.cuh"
#include "kernels/gpu/gdn/prompts.cuh"
#include "kernels/gpu/gdn/tokens.cuh"

#include <algorithm>

namespace gdn {
namespace {

using Kernel = void (*)(Decode);

struct Choice {
    Kernel first, prompts; // the second may be null
    unsigned split, threads;
    int resident_requests;
    size_t prompt_bytes; // of shared memory
    // Offsets in the workspace, which begins with the counters of `readers`.
    uint64_t verdict, convolved, mixers;
};

template <bool F32> Choice choose(const device_info &device, const gdn_decode_shape &shape) {
    if (shape.logs) return {logged::decode_logged<F32>, nullptr, 1, logged::THREADS};
    const bool prompts = shape.tokens > shape.batch && shape.tokens > prompts::SHORT;
    const Kernel second = prompts ? prompts::run_prompts<F32> : nullptr;
    if (has_clusters() && 2 * shape.batch * shape.value_heads <= device.processors)
        return {tokens::decode_tokens<F32, MOST_SPLIT>, second, MOST_SPLIT, ROW_THREADS};
    return {tokens::decode_tokens<F32, 1>, second, 1, ROW_THREADS};
}

dcd_code plan(const device_info *device, const op_shape *all, op_plan *plan, dcd_error *error) {
    const gdn_decode_shape &shape = all->gdn_decode;
    Choice choice = (shape.state_dtype == DCD_F32 ? choose<true> : choose<false>)(*device, shape);
    const bool counts = shape.convolves && !shape.logs && shape.value_heads > shape.key_heads;
    const bool convolves_apart = shape.convolves && (shape.logs || choice.prompts);
    choice.resident_requests = divide_up(logged::BLOCKS * device->processors, shape.value_heads);
    const uint64_t mixers = choice.prompts ? prompts::first_mixers(shape.batch, shape.tokens) : 0;

    // Where each of a prompt's blocks can have an SM, no second one may fit beside it.
    const bool spreads = prompts::BANDS * shape.value_heads <= device->processors;
    choice.prompt_bytes =
        std::max<size_t>(sizeof(prompts::Shared), spreads ? device->shared_bytes / 2 + 1024 : 0);

    TRY(plan_batch(device, shape.batch, plan, error));
    uint64_t used = 0;
    const auto reserve = [&](uint64_t bytes) {
        const uint64_t start = used;
        used += divide_up<uint64_t>(bytes, 256) * 256;
        return start;
    };
    reserve(counts ? sizeof(uint32_t) * shape.batch * shape.key_heads : 0);
    plan->zeroed_bytes = choice.verdict = reserve(plan->workspace_bytes);
    choice.convolved =
        reserve(convolves_apart ? sizeof(uint16_t) * gdn_channels(&shape) * shape.tokens : 0);
    choice.mixers = reserve(sizeof(Mixers) * mixers * shape.value_heads);
    plan->workspace_bytes = used;
    store_choice(plan, choice);

    if (shape.convolves && shape.logs) TRY(prepare_conv(device, error));
    if (choice.prompts) {
        TRY(prepare_kernel(prompts::prepare_prompts, device, error));
        TRY(prepare_kernel(prompts::finish_prompts, device, error));
        TRY(prepare_kernel(choice.prompts, device, error));
    }
    return prepare_kernel(choice.first, device, error, choice.split == 1 && NEEDS_L1);
}

dcd_code launch(const op_plan *plan, const op_args *all, const op_context *context,
                dcd_error *error) {
    const gdn_decode_args &args = all->gdn_decode;
    const gdn_decode_shape &shape = args.shape;
    const Choice choice = load_choice<Choice>(plan);
    char *workspace = static_cast<char *>(context->workspace);
    Decode call;
    TRY(start_decode(args, context, workspace + choice.verdict, &call, error));
    call.resident_requests = choice.resident_requests;
    call.longest = choice.prompts ? prompts::SHORT : MAX_TOKENS;
    call.readers = plan->zeroed_bytes ? reinterpret_cast<uint32_t *>(workspace) : nullptr;
    call.mixers = reinterpret_cast<Mixers *>(workspace + choice.mixers);

    const gdn_conv_args conv = gdn_conv_of(&args, workspace + choice.convolved);
    call.convolved = shape.convolves ? conv.out : call.qkv;
    if (shape.logs && shape.convolves) {
        TRY(launch_conv(conv, call.batch, call.early, context->stream, error));
        call.qkv = conv.out;
    }
    const auto start = [&](Kernel kernel, LaunchShape how) {
        how.dependent = true;
        return launch_kernel(kernel, how, context->stream, error, call);
    };
    const auto heads = [&](int parts) { return dim3(parts * shape.value_heads, shape.batch); };
    TRY(start(choice.first, {heads(choice.split), choice.threads,
                             shape.logs ? sizeof(logged::Shared) : 0, choice.split}));
    if (!choice.prompts) return DCD_OK;
    const dim3 chunks(prompts::first_mixers(shape.batch, shape.tokens), shape.value_heads);
    TRY(start(prompts::prepare_prompts, {chunks, CHUNK_THREADS}));
    TRY(start(choice.prompts, {heads(prompts::BANDS), CHUNK_THREADS, choice.prompt_bytes}));
    return start(prompts::finish_prompts, {chunks, SIDE * PIECES});
}

} // namespace
} // namespace gdn

PORTABLE_KERNEL(gdn_decode, gdn::plan, gdn::launch);
