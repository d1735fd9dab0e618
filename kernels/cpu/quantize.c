/* quantize_fp8: one pass finds the largest magnitude and a second converts. An item is a piece of
 * one contiguous run. */
#include "kernels/cpu/kernel.h"
#include "proto/formats.h"

#include <stdatomic.h>

enum { PIECE = 4096, X_BYTES = 2 };

typedef struct quantize_job {
    const quantize_fp8_args *args;
    int64_t pieces;            /* of a run */
    _Atomic uint32_t *largest; /* f32 bits, which order as magnitudes do */
    float scale;
} quantize_job;

typedef struct piece {
    float values[PIECE];
    int count;
    char *out;
} piece;

static void load_piece(const quantize_job *job, int64_t item, piece *loaded) {
    const quantize_fp8_args *args = job->args;
    const run_offsets run = locate_run(&args->runs, item / job->pieces);
    const int64_t first = item % job->pieces * PIECE;
    loaded->count = (int)MIN(PIECE, args->runs.length - first);
    loaded->out = args->out + run.dst + first;
    load_row(loaded->values, args->x + run.src + first * X_BYTES, args->shape.x_dtype,
             loaded->count);
}

static void measure_piece(const void *context, int64_t item) {
    const quantize_job *job = context;
    piece x;
    load_piece(job, item, &x);
    const uint32_t largest = float_to_bits(largest_magnitude(x.values, x.count));
    uint32_t seen = atomic_load(job->largest);
    while (largest > seen && !atomic_compare_exchange_weak(job->largest, &seen, largest)) continue;
}

static void convert_piece(const void *context, int64_t item) {
    const quantize_job *job = context;
    piece x;
    load_piece(job, item, &x);
    store_e4m3(x.out, x.values, job->scale, x.count);
}

static void run_quantize(const cpu_call *call) {
    const quantize_fp8_args *args = &call->args.quantize_fp8;
    _Atomic uint32_t largest = 0;
    quantize_job job = {args, divide_up(args->runs.length, PIECE), &largest, 0};
    const int64_t items = args->runs.count * job.pieces;
    const int64_t grain = grain_for(MIN(PIECE, args->runs.length) * X_BYTES);
    parallel_for(items, grain, measure_piece, &job);
    job.scale = fp8_scale(bits_to_float(largest));
    *args->scale = job.scale;
    parallel_for(items, grain, convert_piece, &job);
}

static dcd_code plan_quantize(const device_info *device, const op_shape *shape, op_plan *plan,
                              dcd_error *error) {
    (void)device, (void)shape, (void)error;
    return cpu_plan(plan, run_quantize, 0);
}

CPU_KERNEL(quantize_fp8, plan_quantize);
