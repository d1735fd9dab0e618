/* The parts that kernel.h declares for every CPU kernel. */
#include "kernels/cpu/kernel.h"

#include "kernels/cpu/stream.h"

/* Work of this size takes longer than handing it to another thread. */
enum { SHARE_BYTES = 64 << 10, ITEM_OVERHEAD_BYTES = 64 };

dcd_code cpu_plan(op_plan *plan, kernel_function *run, uint64_t workspace_bytes) {
    *plan = (op_plan){.workspace_bytes = workspace_bytes};
    memcpy(plan->choice, (const void *)&run, sizeof run);
    return DCD_OK;
}

static void run_call(const void *payload) {
    const cpu_call *call = payload;
    call->run(call);
}

dcd_code cpu_launch(const op_plan *plan, const op_args *args, const op_context *context,
                    dcd_error *error) {
    cpu_call call = {.args = *args, .workspace = context->workspace, .fault = context->fault};
    memcpy((void *)&call.run, plan->choice, sizeof call.run);
    return cpu_enqueue(context->stream, run_call, &call, sizeof call, error);
}

int64_t grain_for(int64_t item_bytes) {
    return divide_up(SHARE_BYTES, item_bytes + ITEM_OVERHEAD_BYTES);
}

bool report_index(const cpu_call *call, int tensor, int64_t position, int32_t value) {
    __atomic_store_n(call->fault, FAULT_WORD(tensor, position, value), __ATOMIC_RELAXED);
    return false;
}

void read_token_offsets(const cpu_call *call, const operand *source, int tensor, int32_t batch,
                        int32_t tokens, int32_t most, int32_t *offsets) {
    for (int32_t i = 0; i <= batch; i++) {
        const int32_t offset = read_index(source, i, 0);
        const int32_t least = i == 0 ? 0 : offsets[i - 1];
        if (offset < least || offset > tokens || (i > 0 && offset - least > most)) {
            report_index(call, tensor, i, offset);
            memset(offsets, 0, (batch + 1) * sizeof *offsets);
            return;
        }
        offsets[i] = offset;
    }
}

run_offsets locate_run(const run_layout *layout, int64_t run) {
    run_offsets offsets = {0, 0};
    for (int axis = layout->ndim - 1; axis >= 0; axis--) {
        const int64_t coordinate = run % layout->shape[axis];
        run /= layout->shape[axis];
        offsets.src += coordinate * layout->src_stride[axis];
        offsets.dst += coordinate * layout->dst_stride[axis];
    }
    return offsets;
}
