/* rope: an item is one token. */
#include "kernels/cpu/rope.h"

/* In f32, an angle near 2^18 would be a hundredth of a radian off. */
void find_turns(const rotation_args *rotation, int64_t token, token_turns *found) {
    found->rotation = rotation;
    for (int i = 0; i < rotation->pairs; i++) {
        const double angle = rotation->positions[token] * (double)rotation->frequencies[i];
        found->cos[i] = (float)cos(angle) * rotation->scale;
        found->sin[i] = (float)sin(angle) * rotation->scale;
    }
}

void turn_head(const token_turns *turns, float *values) {
    const rotation_args *rotation = turns->rotation;
    const ptrdiff_t step = rotation->interleaved ? 2 : 1;
    const ptrdiff_t apart = rotation->interleaved ? 1 : rotation->pairs;
    for (int i = 0; i < rotation->pairs; i++, values += step) {
        const float x = values[0], y = values[apart];
        values[0] = x * turns->cos[i] - y * turns->sin[i];
        values[apart] = y * turns->cos[i] + x * turns->sin[i];
    }
}

void turn_heads(const token_turns *turns, const operand *from, const operand *to, int64_t token,
                int heads) {
    const int count = 2 * turns->rotation->pairs;
    float values[2 * ROPE_MAX_PAIRS];
    for (int head = 0; head < heads; head++) {
        load_row(values, address(from, token, head), from->dtype, count);
        turn_head(turns, values);
        store_row(address(to, token, head), values, to->dtype, count);
    }
}

void norm_head(float *values, int count, const operand *weight, float offset, float eps) {
    if (!present(weight)) return;
    float weights[MLA_VALUE];
    load_row(weights, weight->data, weight->dtype, count);
    const float factor = 1 / sqrtf(row_dot(values, values, count) / (float)count + eps);
    for (int i = 0; i < count; i++) values[i] *= factor * (offset + weights[i]);
}

static void turn_token(const void *context, int64_t token) {
    const rope_args *args = context;
    token_turns turns;
    find_turns(&args->rotation, token, &turns);
    turn_heads(&turns, &args->x, &args->x, token, args->heads);
}

static void run_rope(const cpu_call *call) {
    const rope_args *args = &call->args.rope;
    parallel_for(args->tokens, grain_for(8L * args->heads * args->rotation.pairs), turn_token,
                 args);
}

static dcd_code plan_rope(const device_info *device, const op_shape *shape, op_plan *plan,
                          dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_rope, 0);
}

CPU_KERNEL(rope, plan_rope);
