// The shared memory of many.cuh's kernel, and the two warps that fill its rings.
#ifndef DECODED_KERNELS_CUDA_GEMV_MANY_RINGS_CUH
#define DECODED_KERNELS_CUDA_GEMV_MANY_RINGS_CUH

#include "kernels/cuda/gemv/tasks.cuh"
#include "kernels/cuda/parts/copies.cuh"
#include "kernels/cuda/parts/warpgroup.cuh"

namespace gemv::many {

// The narrow kernel spends its time on widening weights, so two of its blocks share an SM. The wide
// one's feeding warpgroup gives its registers away.
constexpr int WIDE_THREADS = MATH_THREADS + GROUP_THREADS;
constexpr int POSTED = 4; // pieces

struct alignas(1024) Control {
    Barriers weights, tokens;
    RingBarriers<POSTED> posts;
    Piece pieces[POSTED];
    uint32_t posted;                 // so far, for which their poster has no register
    Mbarrier rings_free, inbox_full; // with CLUSTERS
};

// With CLUSTERS, an inbox takes the place of the rings: [sender][kept octet][thread].
constexpr int OCTET_SUMS_BYTES = MATH_THREADS * sizeof(float4);

// Values of a row in one slot of the tokens' ring.
__host__ __device__ constexpr int batch_values(Format format, int most_tokens) {
    return most_tokens > NARROW_TOKENS ? SLAB_VALUES : chunk_values(format);
}

// The tensor cores drain after a stretch of so many chunks, since ptxas lets no wgmma cross a
// loop's end. The wide kernel's rings hold whole stretches, so that there is little to work out in
// one.
__host__ __device__ constexpr int stretch_of(Format format, bool wanted) {
    return wanted && format != Format::E4M3_BLOCKS ? 4 * SLAB_VALUES / chunk_values(format) : 1;
}

// ---- The feeding warps ----

// A Filler for weights of which nothing is gathered.
template <Format FORMAT> struct WeightMapper {
    const Job &job;
    Slots ring;
    uint64_t policy;

    DEVICE void fill(Corner corner) {
        constexpr int BAND_ROWS = MATH_WARPS * TILE_ROWS;
        const Plane &values = job.w.values, &scales = job.w.more;
        const bool scaled = FORMAT >= Format::E4M3_BLOCKS;
        const int rows = min(values.rows - corner.row, job.w_maps.box_rows);
        const uint32_t slot = ring.next_empty();
        Mbarrier &full = ring.full();
        full.arrive_expecting((rows << values.gated) * LINE_BYTES + scaled * scales.box_bytes);
        job.w_maps.copy(corner.matrix, corner.row, rows, corner.chunk, slot, full, policy);
        if (values.gated)
            job.w_maps.copy(corner.matrix, values.rows + corner.row, rows, corner.chunk,
                            slot + BAND_ROWS / 2 * LINE_BYTES, full, policy);
        if (scaled)
            map_plane<Axes::BYTES>(scales, job.w.more_map, corner, slot + scales.box.at, full,
                                   policy);
        ring.advance();
    }
};

DEVICE RingPlace post_of(uint32_t number) {
    return {int(number % POSTED), int(number / POSTED % 2)};
}

// One of the threads that call it `posts` the pieces.
template <class Filler>
DEVICE void feed_weights(const Job &job, Control &control, Filler filler, bool posts) {
    if (job.matrices) wait_for_previous_grid();
    Walk walk(job);
#pragma unroll 1
    for (;;) {
        const Piece piece = walk.next();
        if (posts) {
            const RingPlace post = post_of(control.posted++);
            control.posts.wait_until_empty(post);
            control.pieces[post.slot] = piece;
            control.posts.full_at(post).arrive();
        }
        if (piece.tokens.count <= 0) return;
        if (piece.matrix < 0) continue;
        const int row = piece.band * MATH_WARPS * job.y.tile_columns();
        if (!job.early) wait_for_previous_grid();
#pragma unroll 1
        for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk++)
            filler.fill({piece.matrix, row, chunk});
    }
}

// Rows past a group's last keep whatever they held. They reach only their own sums.
template <int BATCH_SLABS>
DEVICE void copy_packed(const Job &job, const Piece &piece, int slab, uint32_t slot,
                        Mbarrier &full) {
    const int bytes = piece.tokens.count * SLAB_ROW_BYTES;
    const char *from =
        job.x.data + slab * job.x.slab_stride + int64_t{piece.tokens.first_row} * SLAB_ROW_BYTES;
    copy_runs<BATCH_SLABS>(static_cast<char *>(__cvta_shared_to_generic(slot)),
                           NARROW_TOKENS * SLAB_ROW_BYTES, from, job.x.slab_stride, bytes, full);
}

DEVICE void copy_unpacked(const Job &job, const Piece &piece, int slab, uint32_t slot,
                          Mbarrier &full) {
    full.arrive_expecting(piece.tokens.count * SLAB_ROW_BYTES);
    job.x_maps.copy(piece.l, piece.tokens.first_token, piece.tokens.count, slab, slot, full,
                    NO_POLICY);
}

template <int BATCH_SLABS, int CHUNK_SLABS>
DEVICE void feed_tokens(const Job &job, Control &control, Slots ring) {
    const bool unpacked = HAS_BULK_COPIES && CHUNK_SLABS == 1 && job.x_maps.box_rows;
    if (unpacked) prefetch_tensor_map(&job.x_maps.whole + (job.n < job.x_maps.box_rows));
#pragma unroll 1
    for (Ring<POSTED> post;; post.advance()) {
        control.posts.wait_until_full(post);
        const Piece piece = control.pieces[post.slot];
        if (!HAS_BULK_COPIES) __syncwarp();
        control.posts.empty[post.slot].arrive_if(HAS_BULK_COPIES || threadIdx.x % WARP_SIZE == 0);
        if (piece.tokens.count <= 0) break;
        if (piece.matrix < 0) continue;
        wait_for_previous_grid();
#pragma unroll 1
        for (int slab = piece.first_chunk * CHUNK_SLABS; slab < piece.end_chunk * CHUNK_SLABS;
             slab += BATCH_SLABS, ring.advance())
            if (unpacked)
                copy_unpacked(job, piece, slab, ring.next_empty(), ring.full());
            else
                copy_packed<BATCH_SLABS>(job, piece, slab, ring.next_empty(), ring.full());
    }
    finish_runs();
}

} // namespace gemv::many

#endif
