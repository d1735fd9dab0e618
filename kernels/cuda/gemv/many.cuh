// The kernel for more than 16 tokens, on wgmma. Weights are its A, widened in registers, and packed
// tokens (packed.cuh) its B.
//
//   group   up to 256 tokens that share a matrix
//   band    8 tiles of that matrix, one for each arithmetic warp. One chunk of it fills a slot
//   task    a band times a group. Its sums stay in registers
//   block   takes tasks in turn with the others. Or, where that would leave SMs idle, it takes an
//           equal run of all tasks' chunks. If a run ends inside a task, each block leaves its sums
//           in the workspace, and the warp that comes last adds them in order
//
// One more warp fills each ring.
#ifndef DECODED_KERNELS_CUDA_GEMV_MANY_CUH
#define DECODED_KERNELS_CUDA_GEMV_MANY_CUH

#include "kernels/cuda/gemv/packed.cuh"
#include "kernels/cuda/gemv/turns.cuh"
#include "kernels/cuda/parts/copies.cuh"
#include "kernels/cuda/parts/tiles.cuh"

namespace gemv::many {

// The most tokens of a group, in the two kernels. The narrow one spends its time on widening
// weights, so two of its blocks share an SM. The wide one's feeding warpgroup gives its registers
// away.
constexpr int NARROW_TOKENS = 32, WIDE_TOKENS = 256;
constexpr int WIDE_THREADS = MATH_THREADS + GROUP_THREADS;

// Rows of the packed tokens.
struct Group {
    int matrix, first_row, count;
};

struct Cut {
    int group_tokens;
    int blocks;
    bool splits; // a run may end inside a task
    RingShape w_ring, x_ring;
    int turn_at, shared_bytes;
};

struct Job {
    Feed w;
    int chunks, tiles, bands;    // of a matrix
    int step_groups, step_bands; // from a block's task to its next
    Packed x;
    Outputs y;
    Packed next; // takes the outputs if they are `arranged`
    Cut cut;
    // Either the groups are listed, and output row i belongs to packed row i,
    const Group *groups;
    const int *group_count;
    // or each of L matrices meets all N tokens, which start at packed row l * l_rows.
    const int *matrices; // checked ids; may be null
    int first_matrix, l, n, l_rows, groups_of_l;

    float4 *partials; // [block][its first task or a later one][warp][accumulator / 4][lane]
    int *arrivals;    // [block][warp], zero before and after
    bool early;       // the weights may be read while the previous kernel runs
    bool bare;        // `out` is f32, and takes the sums times alpha as they are
    bool aligned;     // the rows of `out` and `residual` are
    bool lean;        // LeanOutlet can take the outputs
};

struct alignas(1024) Control {
    Barriers weights, tokens;
};

// Values of a row in one slot of the tokens' ring.
__host__ __device__ constexpr int batch_values(Format format, int most_tokens) {
    return most_tokens > NARROW_TOKENS ? SLAB_VALUES : chunk_values(format);
}

// Walks over the block's tasks, or its pieces of them. Every warp has its own.
class Piece {
  public:
    Group group = {};
    int l = 0, first_token = 0;
    int band, first_chunk = 0, end_chunk;

    DEVICE explicit Piece(const Job &job)
        : job(job), groups(job.groups ? read_once(job.group_count) : job.l * job.groups_of_l) {
        int64_t task = blockIdx.x;
        if (job.cut.splits) {
            const int64_t start = start_of(min(blockIdx.x, blocks()));
            left = start_of(min(blockIdx.x + 1, blocks())) - start;
            task = start / job.chunks;
            first_chunk = start - task * job.chunks;
        }
        number = task / job.bands;
        band = task - int64_t{number} * job.bands;
        look_up(number);
        begin();
    }

    DEVICE bool done() const { return job.cut.splits ? left == 0 : number >= groups; }
    DEVICE bool whole() const { return end_chunk - first_chunk == job.chunks; }

    DEVICE void advance() {
        if (job.cut.splits) left -= end_chunk - first_chunk;
        first_chunk = 0;
        step(number, band);
        begin();
    }

    // The blocks that share this task, and whether the first has an earlier one.
    struct Sharers {
        int first, last;
        bool first_began_earlier;
    };
    DEVICE Sharers sharers() const {
        const uint32_t start = (number * job.bands + band) * job.chunks;
        const auto owner = [&](uint32_t chunk) {
            return int(((chunk + 1) * blocks() - 1) / all_chunks());
        };
        const int first = owner(start);
        return {first, owner(start + job.chunks - 1), start_of(first) < start};
    }

  private:
    // A call that is split has few enough chunks for these products.
    DEVICE uint32_t all_chunks() const { return groups * job.bands * job.chunks; }
    DEVICE uint32_t blocks() const { return min(uint32_t(job.cut.blocks), all_chunks()); }
    DEVICE uint32_t start_of(uint32_t block) const {
        return block * all_chunks() / max(blocks(), 1);
    }

    DEVICE void step(int &of_group, int &of_band) const {
        of_group += job.step_groups, of_band += job.step_bands;
        if (of_band >= job.bands) of_band -= job.bands, of_group++;
    }

    // A task ahead, so that nothing waits for it.
    DEVICE void look_up(int of_group) {
        if (!job.groups || of_group >= groups) return;
        const Group &listed = job.groups[of_group];
        ahead = {read_once(&listed.matrix), read_once(&listed.first_row), read_once(&listed.count)};
    }

    DEVICE void begin() {
        end_chunk = job.cut.splits ? min(job.chunks, first_chunk + left) : job.chunks;
        if (done()) return;
        if (job.groups) {
            group = ahead, first_token = group.first_row;
            int next = number, next_band = band;
            step(next, next_band);
            return look_up(next);
        }
        l = number / job.groups_of_l;
        first_token = (number - l * job.groups_of_l) * job.cut.group_tokens;
        group = {job.matrices ? read_once(job.matrices + l) : job.first_matrix + l,
                 l * job.l_rows + first_token, min(job.cut.group_tokens, job.n - first_token)};
    }

    const Job &job;
    Group ahead = {};
    int groups, number, left = 0;
};

// ---- The feeding warps ----

template <class Filler> DEVICE void feed_weights(const Job &job, Filler filler) {
    if (!job.early) wait_for_previous_grid();
#pragma unroll 1
    for (Piece piece(job); !piece.done(); piece.advance()) {
        if (piece.group.matrix < 0) continue;
        const int row = piece.band * MATH_WARPS * job.y.tile_columns();
#pragma unroll 1
        for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk++)
            filler.fill({piece.group.matrix, row, chunk});
    }
}

// Rows past a group's last keep whatever they held. They reach only their own sums.
template <int BATCH_SLABS, int CHUNK_SLABS> DEVICE void feed_tokens(const Job &job, Slots ring) {
    wait_for_previous_grid();
#pragma unroll 1
    for (Piece piece(job); !piece.done(); piece.advance()) {
        if (piece.group.matrix < 0) continue;
        const int bytes = piece.group.count * SLAB_ROW_BYTES;
        const char *rows = job.x.data + int64_t{piece.group.first_row} * SLAB_ROW_BYTES;
#pragma unroll 1
        for (int slab = piece.first_chunk * CHUNK_SLABS; slab < piece.end_chunk * CHUNK_SLABS;
             slab += BATCH_SLABS, ring.advance()) {
            char *slot = static_cast<char *>(__cvta_shared_to_generic(ring.next_empty()));
            copy_runs<BATCH_SLABS>(slot, job.cut.group_tokens * SLAB_ROW_BYTES,
                                   rows + slab * job.x.slab_stride, job.x.slab_stride, bytes,
                                   ring.full());
        }
    }
    finish_runs();
}

// ---- The arithmetic warps ----

template <class Half, Format FORMAT, int MOST_TOKENS> class Worker {
    using W = Quarter<Half, FORMAT>;
    static constexpr int BATCH_SLABS = batch_values(FORMAT, MOST_TOKENS) / SLAB_VALUES;
    // Block scales change from chunk to chunk, so each chunk has sums of its own first.
    static constexpr bool RESCALED = FORMAT == Format::E4M3_BLOCKS;
    static constexpr int SLAB_OCTETS = Slab::STEPS / 2, SLABS = W::OCTETS / SLAB_OCTETS;
    // The tensor cores drain after a stretch of chunks, since ptxas lets no wgmma cross a loop's
    // end.
    static constexpr int STRETCH =
        HAS_WGMMA && MOST_TOKENS > NARROW_TOKENS && !RESCALED && W::TERMS == 1 ? 4 / SLABS : 1;
    static constexpr int TURNS = MOST_TOKENS / WARP_SIZE, SHARERS_AT_ONCE = TURNS > 1 ? 1 : 2;

  public:
    DEVICE Worker(const Job &job, char *shared, int warp)
        : job(job), w_ring(job.cut.w_ring, reinterpret_cast<Control *>(shared)->weights, shared),
          x_ring(job.cut.x_ring, reinterpret_cast<Control *>(shared)->tokens, shared),
          turn(shared + job.cut.turn_at, warp), warp(warp), w_place(W::place(job.w, 0, warp)) {}

    DEVICE void run() {
        wait_for_previous_grid();
        bool first = true;
#pragma unroll 1
        for (Piece piece(job); !piece.done(); piece.advance(), first = false) {
            const int tile = piece.band * MATH_WARPS + warp, matrix = piece.group.matrix;
            const uint32_t column =
                uint32_t(tile) * job.y.tile_columns() + threadIdx.x % WARP_SIZE / 4;
            float2 alphas = {};
            if (matrix >= 0 && column < uint32_t(job.y.columns))
                alphas.x = job.y.load_alpha(matrix, column);
            if (matrix >= 0 && job.y.has_second_row(column))
                alphas.y = job.y.load_alpha(matrix, job.y.second_row(column));
            const float scale = load_scale(piece, 0);
#pragma unroll
            for (float &sum : sums) sum = 0;
            if (matrix >= 0 && MOST_TOKENS == NARROW_TOKENS && piece.group.count <= OCTET)
                multiply_octet(piece);
            else if (matrix >= 0)
                multiply_as<MOST_TOKENS>(piece);
            if (tile >= job.tiles || !(piece.whole() || gather_sums(piece, first))) continue;
            if (job.bare)
                store_bare(piece, column, alphas);
            else if (job.y.arranged)
                store_arranged(piece, column, alphas, scale);
            else if (MOST_TOKENS == NARROW_TOKENS || !job.lean)
                finish(piece, alphas, scale);
            else if (job.y.gated)
                finish_leanly<true>(piece, alphas);
            else
                finish_leanly<false>(piece, alphas);
        }
    }

  private:
    // Up to eight tokens are quicker by mma.sync.
    DEVICE void multiply_octet(const Piece &piece) {
        if constexpr (MOST_TOKENS == NARROW_TOKENS) {
            const uint32_t lane = threadIdx.x % WARP_SIZE;
            const uint32_t place = lane % 8 * SLAB_ROW_BYTES + (lane / 8 ^ lane % 8) * PIECE_BYTES;
#pragma unroll 1
            for (int chunk = piece.first_chunk; chunk < piece.end_chunk; chunk++) {
                const uint32_t w_slot = w_ring.next_full(), x_slot = x_ring.next_full();
                const W weights(w_slot, w_place);
                uint4 x[1][W::OCTETS];
#pragma unroll
                for (int i = 0; i < W::OCTETS; i++)
                    load_matrices(reinterpret_cast<uint32_t(&)[4]>(x[0][i]),
                                  x_slot + (place ^ i % 2 * 4 * PIECE_BYTES) +
                                      i / 2 * NARROW_TOKENS * SLAB_ROW_BYTES);
                float4 p[1];
                multiply_cell(weights, x, p);
                const float upper = weights.upper.block_scale(),
                            lower = weights.lower.block_scale();
                sums[0] = fmaf(p->x, upper, sums[0]), sums[1] = fmaf(p->y, upper, sums[1]);
                sums[2] = fmaf(p->z, lower, sums[2]), sums[3] = fmaf(p->w, lower, sums[3]);
                fence_async_proxy(); // see RingBarriers::release
                x_ring.release(), w_ring.release();
            }
        }
    }

    // With the narrowest wgmma that holds the group.
    template <int TOKENS> DEVICE void multiply_as(const Piece &piece) {
        if constexpr (TOKENS > 2 * NARROW_TOKENS || TOKENS == NARROW_TOKENS)
            if (piece.group.count <= TOKENS / 2) return multiply_as<TOKENS / 2>(piece);
        float used[TOKENS / 2] = {};
        int left = piece.end_chunk - piece.first_chunk;
#pragma unroll 1
        for (; STRETCH > 1 && left >= STRETCH; left -= STRETCH)
            multiply_chunks<STRETCH>(used, true);
#pragma unroll 1
        for (; left > 0; left--) {
            if constexpr (RESCALED) {
                float own[TOKENS / 2];
                const float2 scales = multiply_chunks<1>(own, false);
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++)
                    used[i] = fmaf(own[i], i & 2 ? scales.y : scales.x, used[i]);
            } else {
                multiply_chunks<1>(used, true);
            }
        }
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++) sums[i] = used[i];
    }

    // A slab's weights are loaded and widened while the slab before is multiplied. Gives the last
    // chunk's block scales.
    template <int CHUNKS, int COUNT> DEVICE float2 multiply_chunks(float (&d)[COUNT], bool add) {
        Slab::AnyB b = {};
        Mbarrier *used = nullptr;
        float2 scales;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk) w_ring.release();
            const W weights(w_ring.next_full(), w_place);
            scales = {weights.upper.block_scale(), weights.lower.block_scale()};
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) {
                uint32_t a[W::TERMS][Slab::STEPS][4];
#pragma unroll
                for (int term = 0; term < W::TERMS; term++)
#pragma unroll
                    for (int i = 0; i < SLAB_OCTETS; i++)
                        weights.widen(slab * SLAB_OCTETS + i, term, a[term][2 * i],
                                      a[term][2 * i + 1]);
                const bool new_slot = slab % BATCH_SLABS == 0, follows = chunk || slab;
                b = new_slot
                        ? static_cast<const Slab *>(__cvta_shared_to_generic(x_ring.next_full()))
                              ->describe_b()
                        : b + NARROW_TOKENS * SLAB_ROW_BYTES / 16;
                pin(a);
                if (!follows) pin(d);
                wgmma_begin();
#pragma unroll
                for (int term = 0; term < W::TERMS; term++)
#pragma unroll
                    for (int step = 0; step < Slab::STEPS; step++)
                        wgmma<Half, Lines::ALONG_K>(d, a[term][step], b + 2 * step,
                                                    add || follows || term || step);
                wgmma_commit();
                if (follows) wgmma_wait<1>();
                if (follows && new_slot) arrive_as_warp(*used);
                if (new_slot) used = &x_ring.empty(), x_ring.advance();
            }
        }
        wgmma_wait<0>();
        pin(d);
        arrive_as_warp(*used);
        w_ring.release();
        return scales;
    }

    DEVICE float4 *partial(int block, bool later) const {
        const int quads = job.cut.group_tokens / OCTET;
        return job.partials + ((2 * block + later) * MATH_WARPS + warp) * quads * WARP_SIZE +
               threadIdx.x % WARP_SIZE;
    }

    // Whether this warp came last, and now has the whole task's sums.
    DEVICE bool gather_sums(const Piece &piece, bool first_piece) {
        const Piece::Sharers sharers = piece.sharers();
        const int count = piece.group.count;
        float4 *mine = partial(blockIdx.x, !first_piece);
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET; i++)
            if (OCTET * i < count)
                __stcg(mine + i * WARP_SIZE,
                       {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
        __threadfence();
        __syncwarp();
        int *arrivals = job.arrivals + sharers.first * MATH_WARPS + warp, earlier = 0;
        if (threadIdx.x % WARP_SIZE == 0) earlier = atomicAdd(arrivals, 1);
        if (lane_read(earlier, 0) < sharers.last - sharers.first) return false;
        *arrivals = 0;
        __threadfence();
#pragma unroll
        for (float &sum : sums) sum = 0;
#pragma unroll SHARERS_AT_ONCE
        for (int block = sharers.first; block <= sharers.last; block++) {
            const float4 *theirs =
                partial(block, block == sharers.first && sharers.first_began_earlier);
#pragma unroll
            for (int i = 0; i < MOST_TOKENS / OCTET; i++) {
                const float4 p = OCTET * i < count ? __ldcg(theirs + i * WARP_SIZE) : float4{};
                sums[4 * i] += p.x, sums[4 * i + 1] += p.y, sums[4 * i + 2] += p.z,
                    sums[4 * i + 3] += p.w;
            }
        }
        return true;
    }

    // Eight lanes fill a sector, so these need no turn.
    DEVICE void store_bare(const Piece &piece, uint32_t column, float2 alphas) const {
        const int token = 2 * (threadIdx.x % 4);
        const int64_t stride = job.y.out.stride[1];
        const float upper = alphas.x * W::GAIN, lower = alphas.y * W::GAIN;
        char *row = token_row(job.y.out, piece.l, piece.first_token + token) +
                    int64_t{column} * sizeof(float);
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET; i++, row += OCTET * stride) {
            if (OCTET * i >= piece.group.count) break;
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                float *to = reinterpret_cast<float *>(row + odd * stride);
                if (OCTET * i + token + odd >= piece.group.count) continue;
                to[0] = sums[4 * i + odd] * upper,
                to[TILE_ROWS / 2] = sums[4 * i + 2 + odd] * lower;
            }
        }
    }

    // SwiGLU, straight from the sums to the packed x of the next product.
    DEVICE void store_arranged(const Piece &piece, uint32_t column, float2 alphas,
                               float scales) const {
        const int token = 2 * (threadIdx.x % 4), left = piece.group.count - token;
        char *const to[] = {job.next.address(piece.first_token + token, column),
                            job.next.address(piece.first_token + token + 1, column)};
#pragma unroll
        for (int first = 0; first < MOST_TOKENS; first += OCTET) {
            if (first >= piece.group.count) break;
            if (first && first % WARP_SIZE == 0) scales = load_scale(piece, first);
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                const float scale = lane_read(scales, first % WARP_SIZE + token + odd) * W::GAIN;
                const float value = swiglu(sums[first / 2 + odd] * alphas.x * scale,
                                           sums[first / 2 + 2 + odd] * alphas.y * scale);
                if (first + odd < left)
                    *reinterpret_cast<uint16_t *>(to[odd] + first * SLAB_ROW_BYTES) =
                        pack_pair<Half>(value, 0);
            }
        }
    }

    // Of the lane's token in a turn.
    DEVICE float load_scale(const Piece &piece, int start) const {
        const int token = start + threadIdx.x % WARP_SIZE;
        if (!job.x.scales || piece.group.matrix < 0 || token >= piece.group.count) return 1;
        return load_once<float>(job.x.scales + piece.group.first_row + token);
    }

    DEVICE void put_turn(int start, float2 alphas) const {
#pragma unroll
        for (int which = 0; which < TURNS; which++)
            if (start == which * TURN_TOKENS) turn.put(sums + TILE_ROWS * which, alphas);
    }

    DEVICE void finish(const Piece &piece, float2 alphas, float next_scale) {
        const int lane = threadIdx.x % WARP_SIZE;
#pragma unroll 1
        for (int start = 0; start < piece.group.count; start += TURN_TOKENS) {
            const float scale = next_scale * W::GAIN;
            next_scale = load_scale(piece, start + TURN_TOKENS);
            put_turn(start, alphas);
            __syncwarp();
            if (start + lane < piece.group.count)
                finish_token(job.y, job.aligned, piece.group.matrix, piece.l,
                             piece.first_token + start + lane, piece.band * MATH_WARPS + warp, turn,
                             scale);
            __syncwarp();
        }
    }

    // The warps of a task that blocks share may each come last in another block.
    template <bool GATED> DEVICE void finish_leanly(const Piece &piece, float2 alphas) {
        const int tile = piece.band * MATH_WARPS + warp;
        const bool together = piece.whole() && (tile | (TURN_WARPS - 1)) < job.tiles;
        const bool scaled = job.x.scales && piece.group.matrix >= 0;
        LeanOutlet<GATED> outlet(job.y, piece.l, piece.first_token, piece.group.count, tile,
                                 scaled ? job.x.scales + piece.group.first_row : nullptr, together);
#pragma unroll 1
        for (int start = 0; start < piece.group.count; start += TURN_TOKENS) {
            put_turn(start, alphas);
            outlet.store(turn, W::GAIN);
        }
    }

    const Job &job;
    Slots w_ring, x_ring;
    Turn turn;
    int warp;
    typename W::Place w_place;
    float sums[MOST_TOKENS / 2];
};

// Without wgmma no warp gives registers away.
__host__ __device__ constexpr int widest_group(Format format, bool wgmma) {
    return WIDE_TOKENS / (format == Format::E4M3_BLOCKS ? 2 : 1) / (wgmma ? 1 : 2);
}

template <class Half, Format FORMAT, bool WIDE>
__global__ void __maxnreg__(WIDE || !HAS_WGMMA ? 168 : 96)
    multiply_many(const __grid_constant__ Job job) {
    constexpr int MOST_TOKENS = WIDE ? widest_group(FORMAT, HAS_WGMMA) : NARROW_TOKENS;
    extern __shared__ __align__(1024) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    start_next_grid();
    const int warp = warp_number();
    if (warp == MATH_WARPS) job.w.prefetch_maps(), prepare_ring(control.weights, job.w.arrivals());
    if (warp == MATH_WARPS + 1) prepare_ring(control.tokens, 1);
    __syncthreads();
    if (warp < MATH_WARPS) {
        if constexpr (WIDE) grow_registers<224>();
        Worker<Half, FORMAT, MOST_TOKENS>(job, shared, warp).run();
    } else {
        if constexpr (WIDE) shrink_registers<56>();
        if (warp == MATH_WARPS) {
            const uint64_t policy =
                job.groups_of_l > 1 ? evict_normal_policy() : evict_first_policy();
            with_filler<Axes::BYTES>(job.w, Slots(job.cut.w_ring, control.weights, shared), policy,
                                     [&](auto filler) { feed_weights(job, filler); });
        } else if (warp == MATH_WARPS + 1 && !is_twin()) {
            const Slots ring(job.cut.x_ring, control.tokens, shared);
            if (copies_runs())
                feed_tokens<batch_values(FORMAT, MOST_TOKENS) / SLAB_VALUES,
                            chunk_values(FORMAT) / SLAB_VALUES>(job, ring);
        }
    }
}

} // namespace gemv::many

#endif
