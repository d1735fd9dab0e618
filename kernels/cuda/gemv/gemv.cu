// nvfp4_gemv and gemv on the host. A plan cuts the call up and shares out an SM's memory, from the
// shape alone. A launch picks each tensor's way into shared memory from its address and strides.
#include "kernels/cuda/gemv/kernel.cuh"
#include "kernels/gpu/ops.h"
#include "kernels/gpu/platform.cuh"

#include <algorithm>

namespace gemv {
namespace {

using Kernel = void (*)(Params);
using EncodeMap = decltype(&cuTensorMapEncodeTiled);

struct Choice {
    Kernel kernel;
    EncodeMap encode_map;
    Tiling tiling;
    struct {
        Box values, scales;
        RingShape ring;
    } sides[SIDES];
    int blocks, shared_bytes;
};

template <class T> T ceil_div(T a, T b) { return (a - 1) / b + 1; }
int round_up(int bytes, int unit) { return (bytes + unit - 1) / unit * unit; }

uint32_t value_bytes(dcd_dtype dtype, uint32_t values) {
    return dtype == DCD_E2M1 ? values / 2 : values * 2;
}

// ---- The plan ----

template <class W, class X> Kernel kernel_for_tokens(int n) {
    return n <= OCTET ? kernel<W, X, 1> : kernel<W, X, 2>;
}

template <class Half> Kernel kernel_for_weights(const gemv_shape &shape) {
    return shape.w_dtype == DCD_E2M1 ? kernel_for_tokens<Nvfp4<Half>, Interleaved<Half>>(shape.n)
                                     : kernel_for_tokens<Dense<Half>, Dense<Half>>(shape.n);
}

Kernel choose_kernel(const gemv_shape &shape) {
    if (shape.x_dtype == DCD_E2M1) return kernel_for_tokens<Nvfp4<__half>, Nvfp4<__half>>(shape.n);
    return shape.x_dtype == DCD_F16 ? kernel_for_weights<__half>(shape)
                                    : kernel_for_weights<__nv_bfloat16>(shape);
}

int chunk_values(const gemv_shape &shape) {
    return shape.w_dtype == DCD_E2M1 ? Nvfp4<__half>::CHUNK : Dense<__half>::CHUNK;
}

// This fixes the order of the sums, so it may look at nothing but K and the weights' type.
void split_row(const gemv_shape &shape, Tiling &tiling) {
    tiling.chunks = ceil_div(shape.k, chunk_values(shape));
    tiling.parts = 1;
    while (tiling.parts < std::min(tiling.chunks, MATH_WARPS)) tiling.parts *= 2;
    tiling.steps = ceil_div(tiling.chunks, tiling.parts);
    tiling.strip_rows = MATH_WARPS / tiling.parts * TILE_ROWS;
}

// Equal runs of strips, at most one to an SM. Returns the number of blocks.
int deal_strips(const gemv_shape &shape, int processors, Tiling &tiling) {
    tiling.strips = ceil_div(shape.m, tiling.strip_rows);
    const int64_t all = int64_t(tiling.strips) * shape.l;
    int64_t run = ceil_div<int64_t>(all, processors);
    if (shape.routed) run = std::min(run, int64_t(tiling.strips) * (MAX_BLOCK_MATRICES - 1));
    tiling.block_strips = int(run);
    return int(ceil_div(all, run));
}

void shape_slot(dcd_dtype dtype, int rows, int chunk, int parts, Choice &choice, Side side) {
    auto &[values, scales, ring] = choice.sides[side];
    values = {rows, parts, int(value_bytes(dtype, chunk)), 0};
    scales = {dtype == DCD_E2M1 ? rows : 0, 1, parts * chunk / GEMV_GROUP,
              round_up(values.bytes(), BOX_ALIGN)};
    ring.slot_bytes = scales.at + round_up(scales.bytes(), BOX_ALIGN);
}

// Shared memory holds the weights' ring, x's ring, the sums and Control.
void share_memory(const gemv_shape &shape, int budget, Choice &choice) {
    Tiling &tiling = choice.tiling;
    RingShape &w = choice.sides[WEIGHTS].ring, &x = choice.sides[ACTIVATIONS].ring;
    const int strip_sums = MATH_WARPS * TILE_ROWS * round_up(shape.n, 2) * int(sizeof(float));

    // With fewer slots in flight the first one comes sooner, which pays in a short call.
    w.slots = shape.n <= 2 && int64_t(tiling.block_strips) * tiling.steps <= 8 ? 3 : 4;
    int left = budget - int(sizeof(Control)) - w.slots * w.slot_bytes - x.slot_bytes;
    int most = std::min(MAX_PANEL_ROWS / tiling.strip_rows, std::max(1, left / strip_sums));
    const int run = std::min(tiling.block_strips, tiling.strips);
    tiling.panel_strips = ceil_div(run, ceil_div(run, most));
    left -= tiling.panel_strips * strip_sums;
    x.slots = left >= x.slot_bytes ? 2 : 1;

    w.at = 0;
    x.at = w.slots * w.slot_bytes;
    tiling.sums_at = x.at + x.slots * x.slot_bytes;
    tiling.control_at = tiling.sums_at + tiling.panel_strips * strip_sums;
    choice.shared_bytes = tiling.control_at + int(sizeof(Control));
    // A block that starts early must not share an SM with another.
    choice.shared_bytes = std::max(choice.shared_bytes, budget / 2 + BOX_ALIGN);
}

dcd_code plan(const device_info *device, const op_shape *op, op_plan *plan, dcd_error *error) {
    const gemv_shape &form = op->gemv;
    if (gemv_is_fused(&form) || form.n > GEMV_MAX_TOKENS || form.w_dtype == DCD_E4M3 ||
        (form.w_dtype == DCD_F16 && form.x_dtype != DCD_F16))
        return fail(error, DCD_UNSUPPORTED, "there is no CUDA kernel for this form of GEMV");
    const gemv_shape &shape = op->gemv;
    Choice choice = {};
    choice.kernel = choose_kernel(shape);
    TRY(prepare_kernel(choice.kernel, device, error));
    TRY(cuda_driver_function("cuTensorMapEncodeTiled",
                             reinterpret_cast<void **>(&choice.encode_map), error));

    Tiling &tiling = choice.tiling;
    split_row(shape, tiling);
    choice.blocks = deal_strips(shape, device->processors, tiling);
    const int chunk = chunk_values(shape);
    shape_slot(shape.w_dtype, tiling.strip_rows, chunk, tiling.parts, choice, WEIGHTS);
    shape_slot(shape.x_dtype, shape.n, chunk, tiling.parts, choice, ACTIVATIONS);
    share_memory(shape, device->shared_bytes, choice);

    plan->workspace_bytes = 0;
    store_choice(plan, choice);
    return DCD_OK;
}

// ---- The launch ----

// With the widest copies that the plane's alignment allows threads to make.
Plane describe_plane(const operand &tensor, int rows, uint32_t row_bytes, bool blocked, Box box) {
    Plane plane = {tensor.data, tensor.stride[0], tensor.stride[1], row_bytes, rows, blocked};
    if (blocked) plane.row_stride = int64_t(ceil_div(row_bytes, 4u)) * BLOCKED_TILE_BYTES;
    const uint64_t bits = uintptr_t(plane.data) | plane.matrix_stride | plane.row_stride;
    plane.route = bits % 4                        ? Route::BYTES
                  : bits % PIECE_BYTES || blocked ? Route::WORDS
                                                  : Route::PIECES;
    plane.box = box;
    return plane;
}

CUtensorMapSwizzle swizzle_for(int line_bytes) {
    return line_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
           : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
           : line_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                              : CU_TENSOR_MAP_SWIZZLE_NONE;
}

// Routes the plane by a tensor map if there can be one. A map of values counts whole chunks, so it
// cannot end a row inside one; a map of scales counts bytes.
void try_map(Plane &plane, bool values, int matrices, EncodeMap encode, CUtensorMap &map) {
    const Box &box = plane.box;
    if (plane.route != Route::PIECES || (plane.rows > 1 && plane.row_stride == 0)) return;
    if (values && plane.row_bytes % box.chunk_bytes) return;

    const uint32_t line = std::min(box.chunk_bytes, LINE_BYTES), lines = box.chunk_bytes / line;
    const cuuint64_t sizes[] = {values ? line : plane.row_bytes, lines, cuuint64_t(plane.rows),
                                values ? plane.row_bytes / box.chunk_bytes : 1,
                                cuuint64_t(plane.matrix_stride ? matrices : 1)};
    const auto stride = [](int64_t bytes) { return cuuint64_t(bytes ? bytes : PIECE_BYTES); };
    const cuuint64_t strides[] = {line, stride(plane.row_stride), stride(box.chunk_bytes),
                                  stride(plane.matrix_stride)};
    const cuuint32_t extents[] = {line, lines, cuuint32_t(box.rows), cuuint32_t(box.chunks), 1};
    const cuuint32_t every[] = {1, 1, 1, 1, 1};
    if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, COUNT_OF(sizes), const_cast<char *>(plane.data),
               sizes, strides, extents, every, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(line),
               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS)
        plane.route = Route::TENSOR_MAP;
}

void describe_feed(const Choice &choice, const gemv_args &args, Side side, Params &params) {
    const gemv_shape &shape = args.shape;
    const bool weights = side == WEIGHTS;
    const dcd_dtype dtype = weights ? shape.w_dtype : shape.x_dtype;
    const int matrices = weights ? shape.experts : shape.l, rows = weights ? shape.m : shape.n;
    Feed &feed = params.feeds[side];

    feed.ring = choice.sides[side].ring;
    feed.values = describe_plane(weights ? args.w : args.x, rows, value_bytes(dtype, shape.k),
                                 false, choice.sides[side].values);
    try_map(feed.values, true, matrices, choice.encode_map, params.maps[side].values);
    if (dtype == DCD_E2M1) {
        feed.scales =
            describe_plane(weights ? args.w_scale : args.x_scale, rows, shape.k / GEMV_GROUP,
                           shape.blocked, choice.sides[side].scales);
        try_map(feed.scales, false, matrices, choice.encode_map, params.maps[side].scales);
    }
    for (const Plane *plane : {&feed.values, &feed.scales}) {
        if (plane->route == Route::TENSOR_MAP) feed.mapped_bytes += plane->box.bytes();
        feed.gathered |= plane->route > Route::TENSOR_MAP;
    }
}

dcd_code launch(const op_plan *plan, const op_args *op, const op_context *context,
                dcd_error *error) {
    const gemv_args &args = op->gemv;
    const Choice choice = load_choice<Choice>(plan);
    Params params = {};
    describe_feed(choice, args, WEIGHTS, params);
    describe_feed(choice, args, ACTIVATIONS, params);
    params.tiling = choice.tiling;
    params.m = args.shape.m;
    params.n = args.shape.n;
    params.l = args.shape.l;
    params.experts = args.shape.experts;
    params.alpha = args.alpha;
    params.bias = args.bias;
    params.expert_ids = args.expert_ids;
    params.out = args.out;
    params.fault = context->fault;

    LaunchShape grid = {dim3(choice.blocks), dim3(BLOCK_THREADS), size_t(choice.shared_bytes)};
    grid.dependent = true;
    return launch_kernel(choice.kernel, grid, context->stream, error, params);
}

} // namespace
} // namespace gemv

VENDOR_KERNEL(gemv, gemv::plan, gemv::launch);
