// copy. The rows of all pairs form one sequence of units, the widest access that the layouts allow,
// so that a few huge rows and a million tiny ones both fill the card.
#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/runs.cuh"

#include <algorithm>

namespace copy_rows {

constexpr uint64_t THREADS = 256, IN_FLIGHT = 2, MAX_BLOCKS = 1 << 20;

template <class Unit> struct Move {
    Unit value;
    Unit *target; // null: skipped
};

DEVICE int row_of(const operand &rows, int pair) {
    return rows.dtype ? load_index(rows, pair) : pair;
}

template <class Unit>
DEVICE Move<Unit> fetch(const copy_args &args, uint64_t unit, uint64_t row_units, uint64_t *fault) {
    const uint64_t pair = unit / row_units;
    if (pair >= static_cast<uint64_t>(args.pairs)) return {};
    const int from = row_of(args.src_rows, pair), to = row_of(args.dst_rows, pair);
    if (to < 0) return {};
    const uint64_t byte = (unit - pair * row_units) * sizeof(Unit);
    if (to >= args.dst_count || from >= args.src_count) {
        if (byte > 0) return {};
        if (to >= args.dst_count)
            report_bad_index(fault, COPY_DST_ROWS, pair, to);
        else
            report_bad_index(fault, COPY_SRC_ROWS, pair, from);
        return {};
    }
    const RunOffsets at = locate(args.row, byte, 1, 1);
    Move<Unit> move = {{},
                       reinterpret_cast<Unit *>(args.dst.data + to * args.dst.stride[0] + at.dst)};
    if (from >= 0)
        move.value =
            *reinterpret_cast<const Unit *>(args.src.data + from * args.src.stride[0] + at.src);
    return move;
}

template <class Unit>
static __global__ void __launch_bounds__(THREADS)
    copy_units(const __grid_constant__ copy_args args, uint64_t row_units, uint64_t *fault) {
    constexpr uint64_t TILE = THREADS * IN_FLIGHT;
    start_next_grid();
    wait_for_previous_grid();
    for (uint64_t tile = blockIdx.x * TILE; tile < row_units * args.pairs;
         tile += gridDim.x * TILE) {
        Move<Unit> moves[IN_FLIGHT];
#pragma unroll
        for (uint64_t i = 0; i < IN_FLIGHT; i++)
            moves[i] = fetch<Unit>(args, tile + i * THREADS + threadIdx.x, row_units, fault);
#pragma unroll
        for (const Move<Unit> &move : moves)
            if (move.target) *move.target = move.value;
    }
}

static auto kernel_for(const copy_shape &shape) {
    switch (shape.unit) {
    case 16:
        return copy_units<uint4>;
    case 8:
        return copy_units<uint64_t>;
    case 4:
        return copy_units<uint32_t>;
    case 2:
        return copy_units<uint16_t>;
    default:
        return copy_units<uint8_t>;
    }
}

static dcd_code plan(const device_info *device, const op_shape *shape, op_plan *plan,
                     dcd_error *error) {
    plan->workspace_bytes = 0;
    return prepare_kernel(kernel_for(shape->copy), device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const copy_args &args = all->copy;
    const uint64_t row_units = args.row.count * args.row.length / args.shape.unit;
    const unsigned blocks =
        std::min(divide_up(row_units * args.pairs, THREADS * IN_FLIGHT), MAX_BLOCKS);
    return launch_kernel(kernel_for(args.shape), {blocks, THREADS, 0, 1, true}, context->stream,
                         error, args, row_units, context->fault);
}

} // namespace copy_rows

PORTABLE_KERNEL(copy, copy_rows::plan, copy_rows::launch);
