// The rings of the GEMV kernel, and the copies that fill them.
//
// A tensor reaches its box by one tensor copy if its alignment allows, and otherwise is gathered by
// the ring's threads. Both leave the same bytes, with zeros past the end of a row, so the
// arithmetic and its result never depend on strides, alignment or the layout of the scales.
#ifndef DECODED_KERNELS_CUDA_GEMV_FEED_CUH
#define DECODED_KERNELS_CUDA_GEMV_FEED_CUH

#include "kernels/cuda/gemv/params.cuh"

namespace gemv {

// One warp's place in a ring.
class Ring {
  public:
    DEVICE Ring(const RingShape &shape, RingBarriers &barriers, uint32_t shared)
        : shape(shape), barriers(barriers), first(shared + shape.at) {}

    DEVICE uint32_t address() const { return first + slot * shape.slot_bytes; }
    DEVICE Mbarrier &full() const { return barriers.full[slot]; }

    DEVICE void wait_until_empty() const { barriers.empty[slot].wait(parity ^ 1); }
    DEVICE void wait_until_full() const { barriers.full[slot].wait(parity); }

    DEVICE void advance() {
        if (++slot < shape.slots) return;
        slot = 0;
        parity ^= 1;
    }

    // The warp's loads from the slot must have ended: the arrival can overtake them, and the next
    // tensor copy with it. Storing something that depends on them does, and so does a proxy fence.
    DEVICE void release() {
        __syncwarp();
        if (threadIdx.x % WARP_SIZE == 0) barriers.empty[slot].arrive();
        advance();
    }

  private:
    const RingShape &shape;
    RingBarriers &barriers;
    uint32_t first;
    int slot = 0, parity = 0;
};

// Where a box starts in its tensor.
struct Corner {
    int matrix, row, step;
};

constexpr int BLOCKED_ROWS = 128;
constexpr int BLOCKED_TILE_BYTES = 512; // holds one word of each of those rows

DEVICE const char *row_address(const Plane &plane, int matrix, int row) {
    const char *start = plane.data + matrix * plane.matrix_stride;
    if (!plane.blocked) return start + row * plane.row_stride;
    return start + row / BLOCKED_ROWS * plane.row_stride + row % 32 * 16 +
           row % BLOCKED_ROWS / 32 * 4;
}

// Copies the first `bytes` of a piece whose words lie `word_stride` apart, and zeroes the rest.
// A short piece goes byte by byte, since an async copy would touch what lies past its end.
DEVICE void gather_piece(uint32_t to, const char *from, int bytes, int word_stride, Route route) {
    if (bytes == PIECE_BYTES && route == Route::PIECES) {
        async_copy<PIECE_BYTES>(to, from);
    } else if (bytes == PIECE_BYTES && route == Route::WORDS) {
#pragma unroll
        for (int word = 0; word < 4; word++)
            async_copy<4>(to + 4 * word, from + word * word_stride);
    } else {
        uint32_t words[4] = {};
#pragma unroll
        for (int i = 0; i < PIECE_BYTES; i++)
            if (i < bytes) words[i / 4] |= uint8_t(from[i / 4 * word_stride + i % 4]) << i % 4 * 8;
        store_shared_16(to, {words[0], words[1], words[2], words[3]});
    }
}

DEVICE void gather_box(const Plane &plane, Corner corner, uint32_t slot, int thread) {
    const Box box = plane.box;
    const int row_shift = __ffs(box.row_bytes()) - 1, chunk_shift = __ffs(box.chunk_bytes) - 1;
    const int word_stride = plane.blocked ? BLOCKED_TILE_BYTES : 4;
    const uint32_t start = uint32_t(corner.step) << row_shift;
    const int present = min(plane.row_bytes - start, uint32_t(box.row_bytes()));
    const int end = min(box.rows, plane.rows - corner.row) << row_shift;
#pragma unroll 1
    for (int i = thread * PIECE_BYTES; i < end; i += FEED_THREADS * PIECE_BYTES) {
        const int row = i >> row_shift, byte = i & (box.row_bytes() - 1);
        const int bytes = min(max(present - byte, 0), PIECE_BYTES);
        const char *from = row_address(plane, corner.matrix, corner.row + row);
        if (bytes) from += int64_t((start + byte) / 4) * word_stride;
        const uint32_t to = box.offset(byte >> chunk_shift, row, byte & (box.chunk_bytes - 1));
        gather_piece(slot + to, from, bytes, word_stride, plane.route);
    }
}

// A map's axes are [matrix, chunk, row, line, byte]. That of the scales has one long chunk.
DEVICE void map_boxes(const Feed &feed, const FeedMaps &maps, Corner corner, const Ring &ring,
                      uint64_t policy) {
    const Plane &values = feed.values, &scales = feed.scales;
    ring.full().arrive_expecting(feed.mapped_bytes);
    if (values.route == Route::TENSOR_MAP)
        tensor_copy(ring.address(), &maps.values,
                    {0, 0, corner.row, corner.step * values.box.chunks,
                     values.matrix_stride ? corner.matrix : 0},
                    ring.full(), policy);
    if (scales.route == Route::TENSOR_MAP)
        tensor_copy(ring.address() + scales.box.at, &maps.scales,
                    {corner.step * scales.box.chunk_bytes, 0, corner.row, 0,
                     scales.matrix_stride ? corner.matrix : 0},
                    ring.full(), policy);
}

DEVICE int arrivals_to_fill(const Feed &feed) { return feed.gathered ? 1 + FEED_THREADS : 1; }

// Called by the ring's first warp, and by the others if anything is gathered.
DEVICE void fill_slot(const Feed &feed, const FeedMaps &maps, Corner corner, Ring &ring, int warp,
                      uint64_t policy) {
    ring.wait_until_empty();
    if (warp == 0 && elect_one()) map_boxes(feed, maps, corner, ring, policy);
    if (feed.gathered) {
#pragma unroll 1
        for (int i = 0; i < 2; i++) {
            const Plane &plane = i ? feed.scales : feed.values;
            if (plane.route > Route::TENSOR_MAP)
                gather_box(plane, corner, ring.address(), threadIdx.x % FEED_THREADS);
        }
        ring.full().await_async_copies();
        ring.full().arrive();
    }
    ring.advance();
}

} // namespace gemv

#endif
