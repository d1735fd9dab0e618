// The rings of the kernels that multiply by weights, and the copies that fill them.
//
//   chunk   128 bytes of a row of weights: 256 NVFP4 values, 128 of e4m3, or 64 of 16 bits
//   tile    16 rows: two runs of 8. In a gated matrix they are 8 gate rows and their 8 up rows
//   cell    one chunk of one tile: what one warp multiplies at a time
//   slot    8 cells, one for each arithmetic warp, with their scales
//
// A tensor reaches its box in a slot by one tensor copy if its alignment allows, and otherwise is
// gathered by the ring's warp. Both leave the same bytes, with zeros past the end of a row, so the
// arithmetic and its result never depend on strides, alignment or the layout of the scales.
#ifndef DECODED_KERNELS_CUDA_GEMV_FEED_CUH
#define DECODED_KERNELS_CUDA_GEMV_FEED_CUH

#include "kernels/cuda/parts/ring.cuh"
#include "kernels/gpu/platform.cuh"

#include <cuda.h>

namespace gemv {

constexpr int MATH_WARPS = 8, MATH_THREADS = MATH_WARPS * WARP_SIZE;
constexpr int TILE_ROWS = 16;
constexpr int PIECE_BYTES = 16; // the unit of the swizzle
constexpr int LINE_BYTES = 128; // the span of the swizzle, and one row of a chunk of weights
constexpr int BOX_ALIGN = 1024; // the period of the swizzle
constexpr int MAX_SLOTS = 8;    // of a ring
// Slots on their way at once while the previous kernel still works. More would slow it down.
constexpr int EARLY_SLOTS = 2;

// Two warps follow the arithmetic ones, and each fills a ring. Without tensor copies one would fall
// behind the memory, so each has a twin, two warps further on, which makes half of its copies.
constexpr int CREW = HAS_BULK_COPIES ? 1 : 2, THREADS = MATH_THREADS + 2 * CREW * WARP_SIZE;
inline int block_threads() { return MATH_THREADS + (cuda_chip.bulk_copies ? 2 : 4) * WARP_SIZE; }
DEVICE bool is_twin() { return CREW > 1 && threadIdx.x >= MATH_THREADS + 2 * WARP_SIZE; }
// A twin has its partner's number. The shuffle tells the compiler that the warp agrees on it.
DEVICE int warp_number() { return lane_read(int(threadIdx.x / WARP_SIZE) - 2 * is_twin(), 0); }

// One tensor's share of a slot, laid out [chunk][row][chunk_bytes]. The pieces of each line are
// permuted as a tensor copy's swizzle does it, so that neighbouring rows use different banks.
struct Box {
    int rows;                // of a gated matrix: the gate's, and then as many up rows
    int chunks, chunk_bytes; // powers of two
    int at;                  // from the start of the slot
    int swizzle = ((chunk_bytes < LINE_BYTES ? chunk_bytes : LINE_BYTES) - 1) &
                  -PIECE_BYTES; // the bits that it changes

    __host__ __device__ int row_bytes() const { return chunks * chunk_bytes; }
    __host__ __device__ int bytes() const { return rows * row_bytes(); }

    // Where a slot has several boxes, they lie one after another.
    DEVICE uint32_t offset(int chunk, int row, int byte, int box = 0) const {
        return permuted(((box * chunks + chunk) * rows + row) * chunk_bytes + byte);
    }
    DEVICE uint32_t permuted(uint32_t plain) const {
        return at + (plain ^ (plain / (LINE_BYTES / PIECE_BYTES) & swizzle));
    }
};

enum class Route : int {
    ABSENT,
    TENSOR_MAP, // one instruction a box
    PIECES,     // threads copy 16 bytes at a time,
    WORDS,      // or 4,
    BYTES,      // or 1
};

// A tensor [matrices, rows, row_bytes], and its way into shared memory.
struct Plane {
    const char *data;
    int64_t matrix_stride;
    int64_t row_stride; // blocked: from one band of 128 rows to the next
    uint32_t row_bytes;
    int chunk_stride; // the bytes of a row that go with one chunk
    int rows;         // of a gated matrix: of one half
    int row_shift;    // so many bits of a row's number do not matter to its block scale
    bool gated, blocked;
    Route route;
    Box box;
    int box_bytes;
    int matrix_mask; // 0 if all matrices are the same
};

struct RingShape {
    int at, slots, slot_bytes;
};

// The weights or the activations. `more` is their scales, or the weights of x's norm.
struct Feed {
    CUtensorMap values_map, more_map;
    // A tensor copy writes zeros more slowly than values. So the box that would pass the end of the
    // rows has a map of its own, with fewer chunks.
    CUtensorMap end_map;
    Plane values, more;
    int end_chunk, end_bytes; // of that box; the first is negative if there is none
    bool gathered;            // threads copy what has no map, or it is `by_chunks`
    bool by_chunks;           // rows end inside a chunk, so the values' map brings one at a time

    DEVICE int arrivals() const { return gathered ? HAS_BULK_COPIES + CREW * WARP_SIZE : 1; }
    DEVICE void prefetch_maps() const {
        if (values.route == Route::TENSOR_MAP) prefetch_tensor_map(&values_map);
        if (more.route == Route::TENSOR_MAP) prefetch_tensor_map(&more_map);
        if (end_chunk >= 0) prefetch_tensor_map(&end_map);
    }
};

struct alignas(sizeof(RingBarriers<MAX_SLOTS>)) Barriers : RingBarriers<MAX_SLOTS> {};

// By one warp, with a barrier after it.
DEVICE void prepare_ring(Barriers &barriers, int arrivals_to_fill) {
    const int lane = threadIdx.x % WARP_SIZE;
    if (lane < MAX_SLOTS && !is_twin()) {
        barriers.full[lane].init(arrivals_to_fill);
        barriers.empty[lane].init(MATH_WARPS);
    }
    fence_mbarrier_init();
}

// The same value, which the compiler now keeps in a register. Left to itself it works addresses
// out again inside a loop, and a lone warp pays for that with dozens of cycles each time.
DEVICE uint32_t kept(uint32_t value) { return lane_read(value, threadIdx.x % WARP_SIZE); }

// One warp's way round a ring.
class Slots {
  public:
    DEVICE Slots(const RingShape &shape, Barriers &barriers, const char *shared)
        : shape(shape), slot(lane_read(shared_address(shared) + shape.at, 0)),
          barrier(lane_read(shared_address(&barriers), 0)) {}

    // Each waits for the next slot, and gives its address.
    DEVICE uint32_t next_empty() const { return empty().wait(parity ^ 1), slot; }
    DEVICE uint32_t next_full() const { return full().wait(parity), slot; }

    // For those who wait in their own way.
    DEVICE bool is_full() const { return full().passed(parity); }
    DEVICE uint32_t address() const { return slot; }

    DEVICE Mbarrier &full() const { return at(barrier); }
    DEVICE Mbarrier &empty() const { return at(barrier + sizeof(Barriers::full)); }

    // Barriers are aligned to their size, so a barrier's address tells its slot's number.
    DEVICE void advance() {
        constexpr uint32_t STEP = sizeof(Mbarrier), ALL = sizeof(Barriers);
        slot += shape.slot_bytes, barrier += STEP;
        if (barrier % ALL != shape.slots * STEP) return;
        slot -= shape.slots * shape.slot_bytes, barrier -= barrier % ALL, parity ^= 1;
    }
    DEVICE void advance_within_lap() { slot += shape.slot_bytes, barrier += sizeof(Mbarrier); }
    // By a converged warp whose loads from the slot have ended: see RingBarriers::release.
    DEVICE void release() { empty().arrive_if(threadIdx.x % WARP_SIZE == 0), advance(); }

    // Before each slot is filled. It counts the first round's slots, and keeps to EARLY_SLOTS in
    // it.
    DEVICE void pace(int &filled) const {
        if (filled >= shape.slots) return;
        if (filled >= EARLY_SLOTS) at(barrier - EARLY_SLOTS * sizeof(Mbarrier)).wait(0);
        filled++;
    }

  private:
    static DEVICE Mbarrier &at(uint32_t address) {
        return *static_cast<Mbarrier *>(__cvta_shared_to_generic(address));
    }

    const RingShape &shape;
    uint32_t slot, barrier;
    int parity = 0;
};

// Where a box starts in its tensor.
struct Corner {
    int matrix, row, chunk;
};

constexpr int BLOCKED_ROWS = 128;
constexpr int BLOCKED_TILE_BYTES = 512; // holds one word of each of those rows

DEVICE const char *row_address(const Plane &plane, int matrix, int row) {
    const char *start = plane.data + matrix * plane.matrix_stride;
    if (!plane.blocked) return start + (row >> plane.row_shift) * plane.row_stride;
    return start + row / BLOCKED_ROWS * plane.row_stride + row % 32 * 16 +
           row % BLOCKED_ROWS / 32 * 4;
}

// Copies the first `bytes` of a piece whose words lie `word_stride` apart, and zeroes the rest.
DEVICE void gather_piece(uint32_t to, const char *from, int bytes, int word_stride, Route route) {
    if (bytes == PIECE_BYTES && route == Route::PIECES) return async_copy<PIECE_BYTES>(to, from);
    if (bytes % 4 == 0 && route != Route::BYTES) {
#pragma unroll
        for (int word = 0; word < 4; word++)
            if (4 * word < bytes)
                async_copy<4>(to + 4 * word, from + word * word_stride);
            else
                store_shared_4(to + 4 * word, 0);
        return;
    }
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < PIECE_BYTES; i++)
        if (i < bytes) words[i / 4] |= uint8_t(from[i / 4 * word_stride + i % 4]) << i % 4 * 8;
    store_shared_16(to, {words[0], words[1], words[2], words[3]});
}

// Rows past the tensor's last keep whatever they held. They reach no output.
DEVICE void gather_plane(const Plane &plane, Corner corner, uint32_t slot, int number) {
    const Box box = plane.box;
    const int row_shift = __ffs(box.row_bytes()) - 1, chunk_shift = __ffs(box.chunk_bytes) - 1;
    const int word_stride = plane.blocked ? BLOCKED_TILE_BYTES : 4;
    const int first_half = plane.gated ? box.rows / 2 : box.rows;
    const uint32_t start = uint32_t(corner.chunk) * plane.chunk_stride;
    const int present = min(plane.row_bytes - start, uint32_t(box.row_bytes()));
#pragma unroll 1
    for (int i = threadIdx.x % WARP_SIZE * PIECE_BYTES; i < box.bytes();
         i += WARP_SIZE * PIECE_BYTES) {
        const int row = i >> row_shift, byte = i & (box.row_bytes() - 1);
        const int within = row < first_half ? row : row - first_half;
        if (within >= plane.rows - corner.row) continue;
        const int bytes = min(max(present - byte, 0), PIECE_BYTES);
        const char *from = row_address(plane, corner.matrix,
                                       corner.row + within + (row < first_half ? 0 : plane.rows));
        if (bytes) from += int64_t((start + byte) / 4) * word_stride;
        const uint32_t to =
            box.offset(byte >> chunk_shift, row, byte & (box.chunk_bytes - 1), number);
        gather_piece(slot + to, from, bytes, word_stride, plane.route);
    }
}

// ---- Without tensor copies ----
//
// There the usual box is gathered too, and gather_plane would take several times longer than the
// memory does. These copy whole pieces, from addresses that a lane has mostly worked out before.

DEVICE bool has_whole_pieces(const Plane &plane) {
    return plane.route == Route::PIECES && plane.row_bytes % PIECE_BYTES == 0 && !plane.row_shift;
}

// The first byte of a box, and how many of its rows and of their bytes are in the tensor.
struct BoxStart {
    uintptr_t address;
    int rows, bytes;

    DEVICE BoxStart(const Plane &plane, Corner corner) : rows(plane.rows - corner.row) {
        const uint32_t start = uint32_t(corner.chunk) * plane.chunk_stride;
        address = reinterpret_cast<uintptr_t>(plane.data) + corner.matrix * plane.matrix_stride +
                  corner.row * plane.row_stride + start;
        bytes = min(plane.row_bytes - start, uint32_t(plane.box.row_bytes()));
    }
};

// Tokens, which are few and long; on any chip if their rows end inside a chunk. A lane keeps its
// column while it goes down the rows.
struct TokenGatherer {
    DEVICE explicit TokenGatherer(const Feed &) {}

    DEVICE static bool gather(const Feed &feed, Corner corner, uint32_t slot, int number) {
        if (!has_whole_pieces(feed.values) ||
            (feed.more.route != Route::ABSENT && feed.more.route != Route::PIECES))
            return false;
        gather_columns(feed.values, corner, slot, number);
        if (feed.more.route == Route::PIECES && number == 0)
            gather_columns(feed.more, {0, 0, corner.chunk}, slot, 0);
        return true;
    }

    DEVICE static void gather_columns(const Plane &plane, Corner corner, uint32_t slot,
                                      int number) {
        const Box box = plane.box;
        const BoxStart start(plane, corner);
        const int rows = min(box.rows, start.rows), chunk_shift = __ffs(box.chunk_bytes) - 1;
#pragma unroll 1
        for (int byte = (is_twin() * WARP_SIZE + threadIdx.x % WARP_SIZE) * PIECE_BYTES;
             byte < box.row_bytes(); byte += CREW * WARP_SIZE * PIECE_BYTES)
#pragma unroll 4
            for (int row = 0; row < rows; row++)
                async_copy_or_zeros(slot + box.offset(byte >> chunk_shift, row,
                                                      byte & (box.chunk_bytes - 1), number),
                                    start.address + row * plane.row_stride + byte,
                                    byte < start.bytes);
    }
};

// Weights, with eight lanes to a line, and their scales.
template <int MOST_CHUNKS> class WeightGatherer {
  public:
    DEVICE explicit WeightGatherer(const Feed &feed) {
        const Plane &values = feed.values, &scales = feed.more;
        const int lane = threadIdx.x % WARP_SIZE;
        suits = has_whole_pieces(values) && values.box.rows % TILE_ROWS == 0;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            lines[i] = locate(values, is_twin() * values.box.rows / 2 + i * 4 + lane / 8,
                              lane % 8 * PIECE_BYTES);
            // A small box is copied more than once, which is quicker than a branch.
            const int byte =
                ((2 * is_twin() + i) * WARP_SIZE + lane) * PIECE_BYTES & (scales.box_bytes - 1);
            const int width = scales.box.row_bytes();
            pieces[i] = locate(scales, byte >> (__ffs(width) - 1), byte & (width - 1));
        }
    }

    DEVICE bool gather(const Feed &feed, Corner corner, uint32_t slot, int number) const {
        const Plane &values = feed.values, &scales = feed.more;
        if (!suits) return false;
        gather_lines<MOST_CHUNKS>(values, BoxStart(values, corner),
                                  slot + number * values.box_bytes);
        if (scales.route == Route::ABSENT) return true;
        if (!has_whole_pieces(scales)) {
            if (is_twin()) gather_plane(scales, corner, slot, number);
            return true;
        }
        const BoxStart start(scales, corner);
        const int byte = threadIdx.x % WARP_SIZE * PIECE_BYTES & (scales.box.row_bytes() - 1);
#pragma unroll
        for (int i = 0; i < 2; i++)
            async_copy_or_zeros(
                slot + scales.box.permuted(pieces[i].to + number * scales.box_bytes),
                start.address + pieces[i].from, byte < start.bytes && pieces[i].row < start.rows);
        return true;
    }

  private:
    struct Copy {
        int64_t from;
        uint32_t to; // before the swizzle
        int row;     // within its half of a gated matrix
    };

    DEVICE static Copy locate(const Plane &plane, int row, int byte) {
        const bool up = plane.gated && row >= plane.box.rows / 2;
        const int within = up ? row - plane.box.rows / 2 : row;
        return {(up ? within + plane.rows : within) * plane.row_stride + byte,
                uint32_t(row * plane.box.chunk_bytes + byte), within};
    }

    // Each round takes eight rows of the warp's half of the box. Rows past the tensor's last get
    // the box's first.
    template <int CHUNKS>
    DEVICE void gather_lines(const Plane &plane, BoxStart start, uint32_t to) const {
        if constexpr (CHUNKS > 1)
            if (plane.box.chunks < CHUNKS) return gather_lines<CHUNKS / 2>(plane, start, to);
        const int bytes = start.bytes - threadIdx.x % 8 * PIECE_BYTES,
                  chunk_step = plane.box.rows * LINE_BYTES;
#pragma unroll 1
        for (int row = 0; row < plane.box.rows / 2; row += 8) {
#pragma unroll
            for (const Copy &line : lines) {
                const int64_t from =
                    row + line.row < start.rows ? line.from + row * plane.row_stride : 0;
                const uint32_t first = to + plane.box.permuted(line.to) + row * LINE_BYTES;
#pragma unroll
                for (int chunk = 0; chunk < CHUNKS; chunk++)
                    async_copy_or_zeros(first + chunk * chunk_step,
                                        start.address + from + chunk * LINE_BYTES,
                                        chunk * LINE_BYTES < bytes);
            }
        }
    }

    bool suits;
    Copy lines[2], pieces[2];
};

// The axes of a plane's tensor map, from the outermost. `half` is of a gated matrix.
enum class Axes {
    CHUNKS, // [matrix, chunk, half, row, byte], for rows of whole chunks
    BYTES,  // [matrix, 1, half, row, byte], for a box whose rows are one line at most
    LINES,  // [matrix, chunk, row, line, byte], for chunks of 16-bit tokens
};

// By one thread.
template <Axes AXES>
DEVICE void map_plane(const Plane &plane, const CUtensorMap &map, Corner corner, uint32_t to,
                      Mbarrier &full, uint64_t policy) {
    tensor_copy(to, &map,
                {AXES == Axes::BYTES ? corner.chunk * plane.chunk_stride : 0,
                 AXES == Axes::LINES ? 0 : corner.row, AXES == Axes::LINES ? corner.row : 0,
                 AXES == Axes::BYTES ? 0 : corner.chunk, corner.matrix & plane.matrix_mask},
                full, policy);
}

// Fills a ring. Where nothing is gathered one thread does, since a lone warp needs some five cycles
// for each instruction and a slot has room for about a hundred.
template <Axes AXES, bool GATHERS> struct Filler {
    static constexpr bool TOKENS = AXES == Axes::LINES;
    const Feed &feed;
    Slots &ring;
    uint64_t policy;
    std::conditional_t<TOKENS, TokenGatherer, WeightGatherer<AXES == Axes::BYTES ? 1 : MATH_WARPS>>
        gatherer{feed};
    int mapped_bytes = 0; // of the open slot

    DEVICE bool leads() const { return !GATHERS || threadIdx.x % WARP_SIZE == 0; }

    // An empty slot gets its boxes, and is then closed. Their bytes may arrive before that counts
    // them. All boxes of 16-bit tokens share one of their norm's weights.
    DEVICE void add(Corner corner, uint32_t slot, int number) {
        if ((!HAS_BULK_COPIES || (GATHERS && TOKENS)) &&
            gatherer.gather(feed, corner, slot, number))
            return;
        constexpr Axes MORE = TOKENS ? Axes::LINES : Axes::BYTES;
        const Plane &values = feed.values, &more = feed.more;
        const Corner of_more = TOKENS ? Corner{0, 0, corner.chunk} : corner;
        const int planes = TOKENS && number ? 1 : 2;
        if (HAS_BULK_COPIES && GATHERS && AXES == Axes::CHUNKS && feed.by_chunks) {
            if (leads()) map_chunks(corner, slot + number * values.box_bytes);
        } else if (HAS_BULK_COPIES &&
                   (!GATHERS || (leads() && values.route == Route::TENSOR_MAP))) {
            const bool ends = AXES != Axes::BYTES && corner.chunk == feed.end_chunk;
            map_plane<AXES>(values, ends ? feed.end_map : feed.values_map, corner,
                            slot + number * values.box_bytes, ring.full(), policy);
            mapped_bytes += ends ? feed.end_bytes : values.box_bytes;
        }
        if (HAS_BULK_COPIES && leads() && more.route == Route::TENSOR_MAP && planes == 2) {
            map_plane<MORE>(more, feed.more_map, of_more,
                            slot + more.box.at + number * more.box_bytes, ring.full(), policy);
            mapped_bytes += more.box_bytes;
        }
#pragma unroll 1
        for (int i = 0; GATHERS && !is_twin() && i < planes; i++)
            if (const Plane &plane = i ? more : values; plane.route > Route::TENSOR_MAP)
                gather_plane(plane, i ? of_more : corner, slot, number);
    }
    DEVICE void map_chunks(Corner corner, uint32_t to) {
        const Plane &values = feed.values;
        const int bytes = values.box.rows * LINE_BYTES;
        const int end = min(corner.chunk + values.box.chunks,
                            int(divide_up<uint32_t>(values.row_bytes, LINE_BYTES)));
#pragma unroll 1
        for (; corner.chunk < end; corner.chunk++, to += bytes, mapped_bytes += bytes)
            map_plane<Axes::BYTES>(values, feed.values_map, corner, to, ring.full(), policy);
    }
    DEVICE void close() {
        if (HAS_BULK_COPIES && leads()) ring.full().arrive_expecting(mapped_bytes);
        mapped_bytes = 0;
        if constexpr (GATHERS) ring.full().await_async_copies(), ring.full().arrive();
        ring.advance();
    }

    // With a negative matrix the slot keeps what it held.
    DEVICE void fill(Corner corner) {
        const uint32_t slot = ring.next_empty();
        if (corner.matrix >= 0) add(corner, slot, 0);
        close();
    }
};

// Calls use(filler) in the threads of the ring's warp that have work.
template <Axes AXES, class Use>
DEVICE void with_filler(const Feed &feed, Slots ring, uint64_t policy, Use use) {
    if (!HAS_BULK_COPIES || feed.gathered) {
        use(Filler<AXES, true>{feed, ring, policy});
        wait_for_async_copies();
    } else if (elect_one()) {
        use(Filler<AXES, false>{feed, ring, policy});
    }
}

} // namespace gemv

#endif
