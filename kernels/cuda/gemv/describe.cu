// Describes a product's tensors to the rings that carry them, with a tensor map where there can be
// one.
#include "kernels/cuda/gemv/describe.cuh"

#include <algorithm>
#include <atomic>

namespace gemv {
namespace {

using EncodeMap = decltype(&cuTensorMapEncodeTiled);
std::atomic<EncodeMap> encode_map;

SlotShape place_boxes(Box values, Box more, int boxes) {
    more.at = round_up(boxes * values.bytes(), BOX_ALIGN);
    return {values, more, more.at + round_up(boxes * more.bytes(), BOX_ALIGN), boxes};
}

// With the widest copies that the plane's alignment allows threads to make.
Plane describe_plane(const operand &tensor, Box box, int chunk_stride, uint32_t row_bytes, int rows,
                     bool blocked = false) {
    Plane plane = {tensor.data, tensor.stride[0], tensor.stride[1], row_bytes, chunk_stride, rows};
    if (blocked)
        plane.row_stride = int64_t{divide_up(row_bytes, 4u)} * BLOCKED_TILE_BYTES,
        plane.row_shift = __builtin_ctz(BLOCKED_ROWS);
    const uint64_t bits =
        uintptr_t(plane.data) | plane.matrix_stride | plane.row_stride | chunk_stride;
    plane.route = !tensor.data                    ? Route::ABSENT
                  : bits % 4                      ? Route::BYTES
                  : bits % PIECE_BYTES || blocked ? Route::WORDS
                                                  : Route::PIECES;
    plane.blocked = blocked;
    plane.box = box;
    plane.box_bytes = box.bytes();
    plane.matrix_mask = plane.matrix_stride ? -1 : 0;
    return plane;
}

CUtensorMapSwizzle swizzle_for(int line_bytes) {
    return line_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
           : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
           : line_bytes == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                              : CU_TENSOR_MAP_SWIZZLE_NONE;
}

// A map that counts chunks needs rows of whole ones, or of a part of one: some lines, or less than
// a line.
bool try_map(const Plane &plane, const Box &box, Axes kind, int matrices, CUtensorMap &map) {
    const bool in_bytes = kind == Axes::BYTES,
               repeats_a_row = plane.row_stride == 0 && (plane.rows > 1 || plane.gated);
    if (!cuda_chip.bulk_copies || plane.route != Route::PIECES || repeats_a_row) return false;
    const int line = std::min(box.chunk_bytes, LINE_BYTES), lines = box.chunk_bytes / line;
    const int64_t chunk = std::min<int64_t>(plane.row_bytes, box.chunk_bytes),
                  width = std::min<int64_t>(chunk, line);
    if (in_bytes ? plane.row_bytes > INT32_MAX : plane.row_bytes % chunk || chunk % width)
        return false;

    struct Axis {
        int64_t size, stride;
        int extent;
    };
    const int halves = plane.gated ? 2 : 1;
    const Axis rows = {plane.rows, plane.row_stride, box.rows / halves};
    const Axis axes[] = {{in_bytes ? plane.row_bytes : width, 1, line},
                         kind == Axes::LINES ? Axis{chunk / width, line, lines} : rows,
                         kind == Axes::LINES ? rows
                                             : Axis{halves, plane.rows * plane.row_stride, halves},
                         {in_bytes ? 1 : plane.row_bytes / chunk, box.chunk_bytes, box.chunks},
                         {plane.matrix_stride ? matrices : 1, plane.matrix_stride, 1}};
    cuuint64_t sizes[COUNT_OF(axes)], strides[COUNT_OF(axes)];
    cuuint32_t extents[COUNT_OF(axes)], every[COUNT_OF(axes)];
    for (size_t i = 0; i < COUNT_OF(axes); i++) {
        sizes[i] = axes[i].size;
        strides[i] = axes[i].size > 1 ? axes[i].stride : PIECE_BYTES;
        extents[i] = axes[i].extent;
        every[i] = 1;
    }
    return encode_map.load()(
               &map, CU_TENSOR_MAP_DATA_TYPE_UINT8, COUNT_OF(axes), const_cast<char *>(plane.data),
               sizes, strides + 1, extents, every, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(line),
               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// The maps of the whole boxes, of the last one's whole chunks, and of the tail.
bool try_maps(Axes axes, int matrices, Feed &feed) {
    const Plane &values = feed.values;
    if (axes == Axes::BYTES) return try_map(values, values.box, axes, matrices, feed.values_map);
    const int chunks = int(values.row_bytes / values.box.chunk_bytes);
    Plane whole = values, tail = values;
    tail.row_bytes %= values.box.chunk_bytes;
    whole.row_bytes -= tail.row_bytes;
    tail.data += whole.row_bytes;
    whole.box.chunks = chunks % values.box.chunks;
    tail.box.chunks = tail.row_bytes > 0;
    if (!try_map(chunks ? whole : tail, values.box, axes, matrices, feed.values_map) ||
        (whole.box.chunks && !try_map(whole, whole.box, axes, matrices, feed.end_map)) ||
        (tail.box.chunks && !try_map(tail, tail.box, axes, matrices, feed.tail_map)))
        return false;
    feed.end_bytes = whole.box.bytes(), feed.tail_bytes = tail.box.bytes();
    if (feed.end_bytes || feed.tail_bytes) feed.end_chunk = chunks - whole.box.chunks;
    return true;
}

Feed feed_of(const Plane &values, const Plane &more, Axes axes, int matrices) {
    Feed feed = {{}, {}, {}, {}, values, more, -1};
    if (try_maps(axes, matrices, feed)) feed.values.route = Route::TENSOR_MAP;
    if (try_map(more, more.box, axes == Axes::LINES ? axes : Axes::BYTES, matrices, feed.more_map))
        feed.more.route = Route::TENSOR_MAP;
    feed.gathered = std::max(feed.values.route, feed.more.route) > Route::TENSOR_MAP;
    return feed;
}

} // namespace

SlotShape shape_weights(const Product &p, int rows, int chunks, int boxes) {
    const int scale_bytes = p.format() == Format::NVFP4 ? PIECE_BYTES : int(sizeof(float));
    const Box scales = {p.format() >= Format::E4M3_BLOCKS ? rows : 0, 1,
                        std::max(chunks * scale_bytes, PIECE_BYTES)};
    return place_boxes({rows, chunks, LINE_BYTES}, scales, boxes);
}

// A norm's weights get room for f32.
SlotShape shape_tokens(const Product &p, int chunks, bool apart) {
    const int rows = cuda_chip.wgmma ? p.n : std::min(p.n, OCTET); // see few::X_IN_OCTETS
    if (p.x_dtype == DCD_E2M1) return shape_weights(p, rows, chunks);
    const int values = chunk_values(p.format());
    SlotShape slot = place_boxes({rows, chunks, 2 * values}, {p.normed, chunks, 4 * values}, 1);
    if (apart) slot.values.rows = 1;
    return slot;
}

Feed describe_weights(const Product &p, const SlotShape &slot, int matrices, const operand &w,
                      const operand &scale, bool blocked) {
    const int rows = p.gated ? p.m / 2 : p.m;
    Plane values = describe_plane(w, slot.values, LINE_BYTES,
                                  int64_t{p.k} * LINE_BYTES / chunk_values(p.format()), rows);
    Plane scales =
        p.format() == Format::NVFP4
            ? describe_plane(scale, slot.more, PIECE_BYTES, p.k / GEMV_GROUP, rows, blocked)
            : describe_plane(scale, slot.more, sizeof(float), p.chunks() * sizeof(float), rows);
    if (!blocked) scales.row_shift = p.scale_shift();
    values.gated = scales.gated = p.gated;
    Feed feed = feed_of(values, scales, slot.axes, matrices);
    feed.in_cells = slot.boxes * slot.values.bytes() == MATH_WARPS * TILE_ROWS * LINE_BYTES;
    feed.box_shift = __builtin_ctz(slot.boxes);
    return feed;
}

Feed describe_tokens(const Product &p, const SlotShape &slot, const operand &x, const operand &more,
                     bool blocked) {
    if (p.x_dtype == DCD_E2M1)
        return describe_weights({DCD_E2M1, DCD_E2M1, 1, p.n, p.k}, slot, p.l, x, more, blocked);
    const int values = chunk_values(p.format()), size = more.dtype == DCD_F32 ? 4 : 2;
    const Box weights = {1, slot.more.chunks, size * values, slot.more.at};
    return feed_of(describe_plane(x, slot.values, 2 * values, 2u * p.k, p.n),
                   describe_plane({more.data}, weights, size * values, uint32_t(size) * p.k, 1),
                   Axes::LINES, p.l);
}

RowMaps map_rows(const Plane &plane, int box_rows, bool streams) {
    constexpr cuuint64_t ANY_MATRIX = 1 << 30; // their numbers are checked before
    RowMaps maps = {{}, {}, box_rows, plane.matrix_stride ? -1 : 0};
    const cuuint64_t sizes[] = {plane.row_bytes, cuuint64_t(plane.rows) << plane.gated,
                                plane.matrix_stride ? ANY_MATRIX : 1};
    const cuuint64_t strides[] = {
        cuuint64_t(sizes[1] > 1 ? plane.row_stride : PIECE_BYTES),
        cuuint64_t(plane.matrix_stride ? plane.matrix_stride : PIECE_BYTES)};
    const auto encode = [&](CUtensorMap &map, cuuint32_t rows) {
        const cuuint32_t extents[] = {LINE_BYTES, rows, 1}, every[] = {1, 1, 1};
        return !rows ||
               encode_map.load()(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, COUNT_OF(sizes),
                                 const_cast<char *>(plane.data), sizes, strides, extents, every,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 streams ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                         : CU_TENSOR_MAP_L2_PROMOTION_NONE,
                                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    };
    if (!cuda_chip.bulk_copies || !strides[0] || plane.row_bytes > INT32_MAX ||
        !encode(maps.whole, box_rows) || !encode(maps.end, plane.rows % box_rows))
        maps.box_rows = 0;
    return maps;
}

dcd_code prepare_feeds(dcd_error *error) {
    void *function = nullptr;
    TRY(cuda_driver_function("cuTensorMapEncodeTiled", &function, error));
    encode_map = reinterpret_cast<EncodeMap>(function);
    return DCD_OK;
}

} // namespace gemv
