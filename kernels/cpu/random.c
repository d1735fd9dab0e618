/* random. An item is a piece of one run. */
#include "kernels/cpu/kernel.h"
#include "kernels/draws.h"

enum { PIECE = 2048 };

static void fill_piece(const void *context, int64_t item) {
    const random_args *args = context;
    const dcd_dtype dtype = args->shape.dtype;
    const int64_t pieces = divide_up(args->runs.length, PIECE);
    const int64_t run = item / pieces;
    const int64_t start = item % pieces * PIECE;
    const int each = dtype == DCD_E2M1 ? 2 : 1;
    const int count = each * (int)MIN(PIECE, args->runs.length - start);
    const uint64_t first = each * (run * args->runs.length + start);

    float values[2 * PIECE + 2]; /* from the even number at or before `first` */
    for (int i = 0; i <= count; i += 2) {
        const uint64_t bits = draw_bits(args->seed, (first + i) / 2);
        const float radius = args->deviation * sqrtf(-2 * logf(as_fraction(bits >> 32)));
        const float angle = draw_angle(bits);
        values[i] = args->mean + radius * cosf(angle);
        values[i + 1] = args->mean + radius * sinf(angle);
    }
    char *out = args->out + locate_run(&args->runs, run).dst + start * dcd_dtype_size(dtype);
    if (dtype == DCD_E2M1)
        store_e2m1(out, values, 1, count);
    else if (dtype == DCD_E4M3)
        store_e4m3(out, values + first % 2, 1, count);
    else
        store_row(out, values + first % 2, dtype, count);
}

static void run_random(const cpu_call *call) {
    const random_args *args = &call->args.random;
    parallel_for(args->runs.count * divide_up(args->runs.length, PIECE),
                 grain_for(32 * MIN(PIECE, args->runs.length)), fill_piece, args);
}

static dcd_code plan_random(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_random, 0);
}

CPU_KERNEL(random, plan_random);
