// The rings of the kernels that multiply by weights, and the copies that fill them.
//
//   chunk   128 bytes of a row of weights: 256 NVFP4 values, 128 of e4m3, or 64 of 16 bits
//   tile    16 rows: two runs of 8. In a gated matrix they are 8 gate rows and their 8 up rows
//   cell    one chunk of one tile: what one warp multiplies at a time
//   slot    8 cells, one for each arithmetic warp, with their scales
//
// A tensor reaches its box in a slot by one tensor copy if its alignment allows, and otherwise is
// gathered by the ring's crew. Both leave the same bytes, with zeros past the end of a row, so the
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
// behind the memory, so each has a twin, two warps further on, which makes half of its copies. A
// kernel may ask for twins on every chip, as a crew of N = 2.
constexpr int CREW = HAS_BULK_COPIES ? 1 : 2;
constexpr int threads_with(int crew) { return MATH_THREADS + 2 * crew * WARP_SIZE; }
constexpr int THREADS = threads_with(CREW);
inline int block_threads() { return threads_with(cuda_chip.bulk_copies ? 1 : 2); }
template <int N = CREW> DEVICE bool is_twin() {
    return N > 1 && threadIdx.x >= MATH_THREADS + 2 * WARP_SIZE;
}
// A twin has its partner's number. The shuffle tells the compiler that the warp agrees on it.
template <int N = CREW> DEVICE int warp_number() {
    return lane_read(int(threadIdx.x / WARP_SIZE) - 2 * is_twin<N>(), 0);
}

// The lanes of a crew that add one of a slot's 2^shift boxes.
template <int N = CREW> struct Team {
    int lanes, number, lane;

    DEVICE explicit Team(int shift) : lanes(N * WARP_SIZE >> shift) {
        const uint32_t of_crew = is_twin<N>() * WARP_SIZE + threadIdx.x % WARP_SIZE;
        number = (of_crew << shift) / (N * WARP_SIZE), lane = of_crew & (lanes - 1);
    }
};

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
    int row_shift;    // a row's number is shifted so far before it meets `row_stride`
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
    // rows has a map of its own, with fewer chunks. A map that counts chunks cannot end a row
    // inside one, so such a tail has yet another.
    CUtensorMap end_map, tail_map;
    Plane values, more;
    int end_chunk;             // of that box; negative if there is none
    int end_bytes, tail_bytes; // in its slot
    bool gathered;             // threads copy what has no map
    bool in_cells;             // a slot has eight of them
    int box_shift;             // it has 2^box_shift boxes that are added at once, each by a team

    DEVICE int arrivals(int crew = CREW) const {
        return (HAS_BULK_COPIES << box_shift) + gathered * crew * WARP_SIZE;
    }
    DEVICE void prefetch_maps() const {
        if (values.route == Route::TENSOR_MAP) prefetch_tensor_map(&values_map);
        if (more.route == Route::TENSOR_MAP) prefetch_tensor_map(&more_map);
        if (end_bytes) prefetch_tensor_map(&end_map);
        if (tail_bytes) prefetch_tensor_map(&tail_map);
    }
};

struct alignas(sizeof(RingBarriers<MAX_SLOTS>)) Barriers : RingBarriers<MAX_SLOTS> {};

// By one warp, with a barrier after it.
template <int N = CREW> DEVICE void prepare_ring(Barriers &barriers, int arrivals_to_fill) {
    const int lane = threadIdx.x % WARP_SIZE;
    if (lane < MAX_SLOTS && !is_twin<N>()) {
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

DEVICE const char *row_address(const Plane &plane, int matrix, uint32_t row) {
    const uint32_t in_band = row % 32 * 16 + row % BLOCKED_ROWS / 32 * 4;
    return plane.data + matrix * plane.matrix_stride + (row >> plane.row_shift) * plane.row_stride +
           (plane.blocked ? in_band : 0);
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
template <int N>
DEVICE void gather_plane(Team<N> team, const Plane &plane, Corner corner, uint32_t slot,
                         int number) {
    const Box box = plane.box;
    const int row_shift = __ffs(box.row_bytes()) - 1, chunk_shift = __ffs(box.chunk_bytes) - 1;
    const int word_stride = plane.blocked ? BLOCKED_TILE_BYTES : 4;
    const int first_half = plane.gated ? box.rows / 2 : box.rows;
    const uint32_t start = uint32_t(corner.chunk) * plane.chunk_stride;
    const int present = min(plane.row_bytes - start, uint32_t(box.row_bytes()));
#pragma unroll 1
    for (int i = team.lane * PIECE_BYTES; i < box.bytes(); i += team.lanes * PIECE_BYTES) {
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

// ---- The usual planes ----
//
// gather_plane takes several times longer than the memory does. These have few branches, and are
// false for a plane that they cannot take.

DEVICE bool has_whole_pieces(const Plane &plane) {
    return plane.route == Route::PIECES && plane.row_bytes % PIECE_BYTES == 0;
}

// Tokens, which are few and long. A lane keeps its column while it goes down the rows.
struct TokenGatherer {
    static constexpr int USUAL_ROWS = 8;

    DEVICE TokenGatherer(const Feed &, Team<>) {}

    DEVICE static bool gather_values(const Plane &plane, Corner corner, uint32_t slot, int number) {
        if (!has_whole_pieces(plane)) return false;
        const Box box = plane.box;
        const uint32_t start = uint32_t(corner.chunk) * plane.chunk_stride;
        const uintptr_t from = reinterpret_cast<uintptr_t>(plane.data) +
                               corner.matrix * plane.matrix_stride + corner.row * plane.row_stride +
                               start;
        const int bytes = min(plane.row_bytes - start, uint32_t(box.row_bytes()));
        const int end = (bytes + box.chunk_bytes - 1) & -box.chunk_bytes;
        const int rows = min(box.rows, plane.rows - corner.row);
        const int chunk_shift = __ffs(box.chunk_bytes) - 1;
        const Team<> crew(0);
        if (box.rows == 1) {
#pragma unroll 4
            for (int byte = crew.lane * PIECE_BYTES; byte < end; byte += crew.lanes * PIECE_BYTES)
                async_copy_or_zeros(slot + box.permuted(number * plane.box_bytes + byte),
                                    from + byte, byte < bytes && rows > 0);
            return true;
        }
        if (!HAS_BULK_COPIES && box.rows <= USUAL_ROWS) {
            // A whole crew's step is a period of the swizzle, so a lane's places move together.
            constexpr int STEP = CREW * WARP_SIZE * PIECE_BYTES;
            static_assert(HAS_BULK_COPIES || STEP % BOX_ALIGN == 0);
            const int own = crew.lane * PIECE_BYTES;
            uint32_t to[USUAL_ROWS];
#pragma unroll
            for (int row = 0; row < USUAL_ROWS; row++)
                to[row] =
                    slot + box.offset(own >> chunk_shift, row, own & (box.chunk_bytes - 1), number);
#pragma unroll 1
            for (int past = 0; own + past < end; past += STEP)
#pragma unroll
                for (int row = 0; row < USUAL_ROWS; row++)
                    if (row < rows)
                        async_copy_or_zeros(to[row] + past * box.rows,
                                            from + own + row * plane.row_stride + past,
                                            own + past < bytes);
            return true;
        }
#pragma unroll 1
        for (int byte = crew.lane * PIECE_BYTES; byte < end; byte += crew.lanes * PIECE_BYTES)
#pragma unroll 4
            for (int row = 0; row < rows; row++)
                async_copy_or_zeros(slot + box.offset(byte >> chunk_shift, row,
                                                      byte & (box.chunk_bytes - 1), number),
                                    from + row * plane.row_stride + byte, byte < bytes);
        return true;
    }
    DEVICE static bool gather_more(const Plane &plane, Corner corner, uint32_t slot, int number) {
        return gather_values(plane, corner, slot, number);
    }
};

// Weights and their scales, with CELL_LANES lanes to each cell of a slot.
template <int N> class CellGatherer {
  public:
    DEVICE CellGatherer(const Feed &feed, Team<N> team) : suits(feed.in_cells) {
        const int cell = team.lane / CELL_LANES, chunks = feed.values.box.chunks;
        chunk = cell & (chunks - 1);
        first_row = (cell >> (__ffs(chunks) - 1)) * (feed.values.gated ? RUN : TILE_ROWS);
    }

    // A lane takes a piece of every row. With tensor copies, these planes have a map.
    DEVICE bool gather_values(const Plane &plane, Corner corner, uint32_t slot, int number) const {
        if (HAS_BULK_COPIES || !suits || !has_whole_pieces(plane)) return false;
        const uint32_t start = uint32_t(corner.chunk + chunk) * LINE_BYTES,
                       byte = own() * PIECE_BYTES;
        if (start >= plane.row_bytes) return true;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const Run run = locate(plane, corner, half);
            const uintptr_t from = reinterpret_cast<uintptr_t>(plane.data) +
                                   corner.matrix * plane.matrix_stride +
                                   run.row * plane.row_stride + (start + byte);
            const uint32_t to = slot + number * plane.box_bytes +
                                (chunk * plane.box.rows + run.box_row) * LINE_BYTES + byte;
            const int rows = start + byte < plane.row_bytes ? run.left : 0;
#pragma unroll
            for (int i = 0; i < RUN; i++)
                async_copy_or_zeros((to ^ i * PIECE_BYTES) + i * LINE_BYTES,
                                    from + i * plane.row_stride, i < rows);
        }
        return true;
    }

    // A lane takes all of a few rows' scales: a piece with NVFP4, or else a word.
    DEVICE bool gather_more(const Plane &plane, Corner corner, uint32_t slot, int number) const {
        if (!suits || plane.route == Route::BYTES || plane.row_bytes % 4) return false;
        const uint32_t start = uint32_t(corner.chunk + chunk) * plane.chunk_stride;
        if (start >= plane.row_bytes) return true;
        const int bytes = min(plane.row_bytes - start, uint32_t{PIECE_BYTES});
        const auto for_each_row = [&](int word_stride, auto copy) {
#pragma unroll
            for (int i = 0; i < TILE_ROWS; i += CELL_LANES) {
                const Run run = locate(plane, corner, i / RUN);
                const int row = i % RUN + own();
                copy(slot +
                         plane.box.offset(0, run.box_row + row, chunk * plane.chunk_stride, number),
                     reinterpret_cast<uintptr_t>(row_address(plane, corner.matrix, run.row + row)) +
                         uint64_t{start / 4} * word_stride,
                     row < run.left ? bytes : 0);
            }
        };
        if (!HAS_BULK_COPIES && has_whole_pieces(plane)) {
            for_each_row(4, [](uint32_t to, uintptr_t from, int bytes) {
                async_copy_or_zeros(to, from, bytes);
            });
        } else if (plane.chunk_stride == 4) {
            for_each_row(4, [](uint32_t to, uintptr_t from, int bytes) {
                async_copy_word_or_zeros(to, from, bytes);
            });
        } else {
            const int stride = plane.blocked ? BLOCKED_TILE_BYTES : 4;
            for_each_row(stride, [&](uint32_t to, uintptr_t from, int bytes) {
#pragma unroll
                for (int word = 0; word < 4; word++)
                    async_copy_word_or_zeros(to + 4 * word, from + word * stride, 4 * word < bytes);
            });
        }
        return true;
    }

  private:
    static constexpr int RUN = TILE_ROWS / 2, CELL_LANES = N * WARP_SIZE / MATH_WARPS;

    // Half of the lane's tile.
    struct Run {
        int box_row;
        uint32_t row;
        int left; // of the tensor's rows, from there on
    };

    static DEVICE int own() { return threadIdx.x % CELL_LANES; }

    DEVICE Run locate(const Plane &plane, Corner corner, int half) const {
        const uint32_t row = uint32_t(corner.row) + first_row;
        const int left = plane.rows - corner.row - first_row;
        if (!half) return {first_row, row, left};
        return {first_row + (plane.gated ? plane.box.rows / 2 : RUN),
                row + (plane.gated ? plane.rows : RUN), left - (plane.gated ? 0 : RUN)};
    }

    bool suits;
    int chunk, first_row; // within the box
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

// Fills a ring. Where nothing is gathered one thread of a team does, since a lone warp needs some
// five cycles for each instruction and a slot has room for about a hundred.
template <Axes AXES, bool GATHERS, int N = CREW> struct Filler {
    static constexpr bool TOKENS = AXES == Axes::LINES;
    const Feed &feed;
    Slots &ring;
    uint64_t policy;
    Team<N> team{N > 1 ? feed.box_shift : 0};
    std::conditional_t<TOKENS, TokenGatherer, CellGatherer<N>> gatherer{feed, team};
    int mapped_bytes = 0; // of the open slot

    DEVICE bool leads() const { return !GATHERS || team.lane == 0; }
    DEVICE bool maps() const { return HAS_BULK_COPIES && leads(); }

    // An empty slot gets its boxes, and is then closed. Their bytes may arrive before that counts
    // them. All boxes of 16-bit tokens share one of their norm's weights.
    DEVICE void add(Corner corner, uint32_t slot, int number) {
        constexpr Axes MORE = TOKENS ? Axes::LINES : Axes::BYTES;
        const Plane &values = feed.values, &more = feed.more;
        const Corner of_more = TOKENS ? Corner{0, 0, corner.chunk} : corner;
        const bool has_more = !TOKENS || !number;
        if (maps() && (!GATHERS || values.route == Route::TENSOR_MAP))
            map_values(corner, slot + number * values.box_bytes);
        if (maps() && has_more && more.route == Route::TENSOR_MAP) {
            map_plane<MORE>(more, feed.more_map, of_more,
                            slot + more.box.at + number * more.box_bytes, ring.full(), policy);
            mapped_bytes += more.box_bytes;
        }
        if (!GATHERS) return;
        const bool values_left = values.route > Route::TENSOR_MAP &&
                                 !gatherer.gather_values(values, corner, slot, number);
        const bool more_left = has_more && more.route > Route::TENSOR_MAP &&
                               !gatherer.gather_more(more, of_more, slot, number);
#pragma unroll 1
        for (int i = !values_left; i <= more_left; i++)
            gather_plane(team, i ? more : values, i ? of_more : corner, slot, number);
    }
    DEVICE void map_values(Corner corner, uint32_t to) {
        const Plane &values = feed.values;
        const bool ends = AXES != Axes::BYTES && corner.chunk == feed.end_chunk;
        const int bytes = ends ? feed.end_bytes : values.box_bytes;
        if (AXES == Axes::BYTES || bytes)
            map_plane<AXES>(values, ends ? feed.end_map : feed.values_map, corner, to, ring.full(),
                            policy);
        mapped_bytes += bytes;
        if (!ends || !feed.tail_bytes) return;
        map_plane<AXES>(values, feed.tail_map, {corner.matrix, corner.row, 0}, to + bytes,
                        ring.full(), policy);
        mapped_bytes += feed.tail_bytes;
    }
    DEVICE void close() {
        if (maps()) ring.full().arrive_expecting(mapped_bytes);
        mapped_bytes = 0;
        if constexpr (GATHERS) ring.full().await_async_copies(), ring.full().arrive();
        ring.advance();
    }

    // Each team gives its box. With a negative matrix the box keeps what it held.
    DEVICE void fill(Corner corner) {
        const uint32_t slot = ring.next_empty();
        if (corner.matrix >= 0) add(corner, slot, N > 1 ? team.number : 0);
        if (GATHERS) __syncwarp();
        close();
    }
};

// Calls use(filler) in the threads of the ring's warp that have work.
template <Axes AXES, int N = CREW, class Use>
DEVICE void with_filler(const Feed &feed, Slots ring, uint64_t policy, Use use) {
    if (!HAS_BULK_COPIES || feed.gathered) {
        use(Filler<AXES, true, N>{feed, ring, policy});
        wait_for_async_copies();
    } else if (N > 1 ? Team<N>(feed.box_shift).lane == 0 : elect_one()) {
        use(Filler<AXES, false, N>{feed, ring, policy});
    }
}

} // namespace gemv

#endif
