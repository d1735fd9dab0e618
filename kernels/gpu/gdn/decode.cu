// gdn_decode's plan: which kernels a shape gets, and what they keep in the workspace.
#include "kernels/gpu/gdn/chunks.cuh"
#include "kernels/gpu/gdn/conv.cuh"
#include "kernels/gpu/gdn/tokens.cuh"

namespace gdn {
namespace {

// Offsets in the workspace, which begins with the counters of `readers`.
struct Choice {
    void (*kernel)(Decode);
    bool chunked;
    int mixer_count; // for each head
    uint64_t verdict, convolved, mixers;
};

dcd_code plan(const device_info *device, const op_shape *all, op_plan *plan, dcd_error *error) {
    const gdn_decode_shape &shape = all->gdn_decode;
    const bool f32 = shape.state_dtype == DCD_F32, several = shape.tokens > shape.batch;
    Choice choice = {};
    choice.chunked = shape.logs || several;
    if (choice.chunked)
        choice.kernel = f32 ? chunks::decode_chunks<true> : chunks::decode_chunks<false>;
    else
        choice.kernel = f32 ? tokens::decode_tokens<true> : tokens::decode_tokens<false>;
    if (several && shape.tokens > SIDE && !shape.drafts)
        choice.mixer_count = chunks::first_mixers(shape.batch, shape.tokens);

    TRY(plan_batch(device, shape.batch, plan, error));
    const uint64_t verdict_bytes = plan->workspace_bytes;
    uint64_t used = 0;
    const auto reserve = [&](uint64_t bytes) {
        const uint64_t start = used;
        used += divide_up<uint64_t>(bytes, 256) * 256;
        return start;
    };
    const bool counts = shape.convolves && !choice.chunked && shape.value_heads > shape.key_heads;
    reserve(counts ? sizeof(uint32_t) * shape.batch * shape.key_heads : 0);
    plan->zeroed_bytes = choice.verdict = reserve(verdict_bytes);
    const uint64_t row_bytes = sizeof(uint16_t) * gdn_channels(&shape);
    choice.convolved = reserve(shape.convolves && choice.chunked ? row_bytes * shape.tokens : 0);
    choice.mixers = reserve(sizeof(Mixers) * choice.mixer_count * shape.value_heads);
    plan->workspace_bytes = used;
    store_choice(plan, choice);

    if (shape.convolves && choice.chunked) TRY(prepare_conv(device, error));
    if (choice.mixer_count) TRY(prepare_kernel(chunks::prepare_prompts, device, error));
    return prepare_kernel(choice.kernel, device, error);
}

dcd_code launch(const op_plan *plan, const op_args *all, const op_context *context,
                dcd_error *error) {
    const gdn_decode_args &args = all->gdn_decode;
    const gdn_decode_shape &shape = args.shape;
    const Choice choice = load_choice<Choice>(plan);
    char *workspace = static_cast<char *>(context->workspace);
    Decode call;
    TRY(start_decode(args, context, workspace + choice.verdict, &call, error));
    if (plan->zeroed_bytes) call.readers = reinterpret_cast<uint32_t *>(workspace);

    if (shape.convolves && choice.chunked) {
        const gdn_conv_args conv = gdn_conv_of(&args, workspace + choice.convolved);
        TRY(launch_conv(conv, call.batch, call.early_weights, context->stream, error));
        call.qkv = conv.out;
        call.filter = {};
    }
    const auto start = [&](auto kernel, dim3 grid, unsigned threads) {
        return launch_kernel(kernel, {grid, threads, 0, 1, true}, context->stream, error, call);
    };
    if (choice.mixer_count) {
        call.mixers = reinterpret_cast<Mixers *>(workspace + choice.mixers);
        TRY(start(chunks::prepare_prompts, dim3(choice.mixer_count, shape.value_heads),
                  CHUNK_THREADS));
    }
    return start(choice.kernel, dim3(shape.value_heads, shape.batch),
                 choice.chunked ? CHUNK_THREADS : tokens::THREADS);
}

} // namespace
} // namespace gdn

PORTABLE_KERNEL(gdn_decode, gdn::plan, gdn::launch);
