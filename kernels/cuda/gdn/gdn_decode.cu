// gdn_decode's plan: which tiling of the kernel suits a shape. Other forms go to the portable
// kernels.
#include "kernels/cuda/gdn/kernel.cuh"
#include "kernels/gpu/ops.h"

namespace gdn::slots {
namespace {

struct Choice {
    void (*kernel)(Decode);
    unsigned split, threads;
    bool mails;
};

template <class T> Choice choice_of() { return {decode<T>, T::SPLIT, T::THREADS, T::MAILS}; }

template <class State> Choice choose(const device_info &device, const gdn_decode_shape &shape) {
    const int heads = shape.batch * shape.value_heads;
    if (2 * heads <= device.processors)
        return has_clusters() ? choice_of<Tiling<State, 8, 4, 8, 1, true, 8>>()
                              : choice_of<Tiling<State, 4, 8, 8, 1, true, 2, true>>();
    if (heads <= 2 * device.processors) return choice_of<Tiling<State, 1, 8, 8, 2, true, 2>>();
    if (!has_clusters()) return choice_of<Tiling<State, 1, 8, 16, 2, false, 2>>();
    if constexpr (sizeof(State) == 4)
        return choice_of<Tiling<State, 4, 8, 16, 2, false, 4>>();
    else
        return shape.width == 1 ? choice_of<Tiling<State, 1, 4, 16, 2, false, 4>>()
                                : choice_of<Tiling<State, 4, 4, 16, 4, false, 6>>();
}

bool suits(const gdn_decode_shape &shape) {
    return shape.tokens == 0 && shape.width <= MOST_TOKENS;
}

dcd_code plan(const device_info *device, const op_shape *all, op_plan *plan, dcd_error *error) {
    const gdn_decode_shape &shape = all->gdn_decode;
    if (!suits(shape)) return portable_gdn_decode.plan(device, all, plan, error);
    const Choice choice = shape.state_dtype == DCD_F32   ? choose<float>(*device, shape)
                          : shape.state_dtype == DCD_F16 ? choose<__half>(*device, shape)
                                                         : choose<bf16>(*device, shape);
    store_choice(plan, choice);
    TRY(prepare_kernel(choice.kernel, device, error, NEEDS_L1));
    TRY(plan_batch(device, shape.batch, plan, error));
    if (choice.mails) // so small a batch has no verdict
        plan->workspace_bytes = sizeof(Mailbox) * shape.batch * shape.value_heads * shape.width;
    return DCD_OK;
}

dcd_code launch(const op_plan *plan, const op_args *all, const op_context *context,
                dcd_error *error) {
    const gdn_decode_args &args = all->gdn_decode;
    const gdn_decode_shape &shape = args.shape;
    if (!suits(shape)) return portable_gdn_decode.launch(plan, all, context, error);
    Decode call;
    TRY(start_decode(args, context, context->workspace, &call, error));
    call.mailboxes = static_cast<Mailbox *>(context->workspace);
    const Choice choice = load_choice<Choice>(plan);
    const dim3 grid(shape.value_heads / shape.key_heads * choice.split, shape.key_heads,
                    shape.batch);
    const unsigned cluster = choice.mails ? 1 : choice.split;
    return launch_kernel(choice.kernel, {grid, choice.threads, 0, cluster, true}, context->stream,
                         error, call);
}

} // namespace
} // namespace gdn::slots

VENDOR_KERNEL(gdn_decode, gdn::slots::plan, gdn::slots::launch);
