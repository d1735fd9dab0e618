// The kernel for more than 16 tokens, on wgmma. Weights are its A, widened in registers, and tokens
// its B: see packed.cuh. tasks.cuh says how a call is cut up.
//
// Eight warps multiply. A ninth finds the block's pieces, posts them for the others and fills the
// weights' ring. A tenth fills the tokens' ring. Those two are in many_rings.cuh.
#ifndef DECODED_KERNELS_CUDA_GEMV_MANY_CUH
#define DECODED_KERNELS_CUDA_GEMV_MANY_CUH

#include "kernels/cuda/gemv/many_rings.cuh"
#include "kernels/cuda/gemv/turns.cuh"
#include "kernels/cuda/parts/tiles.cuh"

namespace gemv::many {

// An arithmetic warp.
template <class Half, Format FORMAT, int MOST_TOKENS> class Worker {
    using W = Quarter<Half, FORMAT>;
    static constexpr int BATCH_SLABS = batch_values(FORMAT, MOST_TOKENS) / SLAB_VALUES;
    // Block scales change from chunk to chunk, so each chunk has sums of its own first.
    static constexpr bool RESCALED = FORMAT == Format::E4M3_BLOCKS;
    static constexpr int SLAB_OCTETS = Slab::STEPS / 2, SLABS = W::OCTETS / SLAB_OCTETS;
    static constexpr int STRETCH =
        stretch_of(FORMAT, W::TERMS == 1 && HAS_WGMMA && MOST_TOKENS > NARROW_TOKENS);
    // Whether there are registers to hold the Multipliers while a piece is multiplied.
    static constexpr bool LOADS_AHEAD = HAS_WGMMA || MOST_TOKENS == NARROW_TOKENS;
    static constexpr int TURNS = MOST_TOKENS / WARP_SIZE, SHARERS_AT_ONCE = TURNS > 1 ? 1 : 2;

  public:
    DEVICE Worker(const Job &job, Control &control, char *shared)
        : job(job), control(control), w_ring(job.cut.w_ring, control.weights, shared),
          x_ring(job.cut.x_ring, control.tokens, shared), w_place(place_weights()) {}

    DEVICE void run() {
        wait_for_previous_grid();
#pragma unroll 1
        for (uint32_t number = 0;; number++) {
            const RingPlace post = post_of(number);
            control.posts.wait_until_full(post);
            const Piece &piece = control.pieces[post.slot];
            const int matrix = piece.matrix, count = lane_read(piece.tokens.count, 0);
            if (count <= 0) return;
            const int chunks = lane_read(matrix < 0 ? 0 : piece.end_chunk - piece.first_chunk, 0);
            Multipliers factors = {};
            if (LOADS_AHEAD) factors = load_multipliers(piece);
#pragma unroll
            for (float &sum : sums) sum = 0;
            if (MOST_TOKENS == NARROW_TOKENS && count <= OCTET)
                multiply_octet(chunks);
            else
                multiply_as<MOST_TOKENS>(count, chunks);
            if constexpr (HAS_WGMMA)
                if (job.cut.sharing == Sharing::CLUSTERS) exchange_sums(piece);
            if (!LOADS_AHEAD) factors = load_multipliers(piece);
            if (piece.kept.count > 0) store(piece, factors.alpha, factors.scales);
            control.posts.release(post);
        }
    }

  private:
    // The thread's share of what multiplies the sums.
    struct Multipliers {
        float alpha;
        float2 scales; // as LeanOutlet wants them, or of the lane's token
    };
    DEVICE Multipliers load_multipliers(const Piece &piece) const {
        const int token = threadIdx.x & ((job.lean ? GROUP_THREADS : WARP_SIZE) - 1);
        return {load_alpha(piece),
                {load_scale(piece, token),
                 MOST_TOKENS > GROUP_THREADS ? load_scale(piece, token + GROUP_THREADS) : 1}};
    }

    DEVICE void store(const Piece &piece, float alpha, float2 scales) {
        const int g = threadIdx.x % WARP_SIZE / 4;
        const float2 alphas = {lane_read(alpha, g), lane_read(alpha, g + TILE_ROWS / 2)};
        if (job.lean)
            return job.y.gated ? finish_leanly<true>(piece, alphas, scales)
                               : finish_leanly<false>(piece, alphas, scales);
        if (tile_of(piece) >= job.tiles || (is_shared(piece) && !gather_sums(piece))) return;
        if (job.bare)
            store_bare(piece, alphas);
        else if (job.y.arranged)
            store_arranged(piece, alphas, scales.x);
        else
            finish(piece, alphas, scales.x);
    }

    static DEVICE int warp() { return threadIdx.x / WARP_SIZE; }
    DEVICE int tile_of(const Piece &piece) const { return piece.band * MATH_WARPS + warp(); }
    static DEVICE bool is_shared(const Piece &piece) {
        return piece.sharers.first != piece.sharers.last;
    }
    DEVICE uint32_t column_of(const Piece &piece) const {
        return uint32_t(tile_of(piece)) * job.y.tile_columns() + threadIdx.x % WARP_SIZE / 4;
    }
    // The warpgroup's.
    DEVICE char *turns() const {
        return reinterpret_cast<char *>(&control) + job.cut.turn_at +
               warp() / TURN_WARPS * TURN_BYTES;
    }
    DEVICE Turn turn() const { return Turn(turns()); }

    // 16-bit weights meet x in its own order, so load_matrices brings them.
    DEVICE typename W::Place place_weights() const {
        if constexpr (!has_own_order(FORMAT)) return W::place(job.w, 0, warp());
        const int lane = threadIdx.x % WARP_SIZE;
        const int row = job.w.values.gated ? (lane / 8 % 2 * MATH_WARPS + warp()) * 8 + lane % 8
                                           : warp() * TILE_ROWS + lane % TILE_ROWS;
        return {{job.w.values.box.offset(0, row, lane / TILE_ROWS * PIECE_BYTES)}};
    }
    DEVICE W load_weights(uint32_t slot) const {
        if constexpr (has_own_order(FORMAT)) {
            uint32_t a[Slab::STEPS][4];
#pragma unroll
            for (int step = 0; step < Slab::STEPS; step++)
                load_matrices(a[step], slot + (w_place.upper.values ^ 2 * step * PIECE_BYTES));
            const auto row = [&](int h) {
                return typename W::One(uint4{a[0][h], a[0][h + 2], a[1][h], a[1][h + 2]},
                                       uint4{a[2][h], a[2][h + 2], a[3][h], a[3][h + 2]});
            };
            return {row(0), row(1)};
        } else {
            // The gap is the same in all lanes, so it takes none of their registers.
            const uint32_t gap = (job.y.gated ? MATH_WARPS : 1) * TILE_ROWS / 2 * LINE_BYTES;
            return {typename W::One(slot, w_place.upper),
                    typename W::One(slot + gap,
                                    RowPlace{w_place.upper.values, w_place.lower.scales - gap})};
        }
    }

    // The warp has waited for its wgmma as one, or loads from the slot itself.
    static DEVICE void release_tokens(Mbarrier &empty) {
        if (!HAS_WGMMA) __syncwarp();
        empty.arrive_if(threadIdx.x % WARP_SIZE == 0);
    }

    DEVICE Slab::AnyB describe_tokens() const {
        return static_cast<const Slab *>(__cvta_shared_to_generic(x_ring.address()))->describe_b();
    }

    // Up to eight tokens are quicker by mma.sync.
    DEVICE void multiply_octet(int chunks) {
        if constexpr (MOST_TOKENS == NARROW_TOKENS) {
            const uint32_t lane = threadIdx.x % WARP_SIZE;
            const uint32_t place = lane % 8 * SLAB_ROW_BYTES + (lane / 8 ^ lane % 8) * PIECE_BYTES;
#pragma unroll 1
            for (; chunks > 0; chunks--) {
                const uint32_t w_slot = w_ring.next_full(), x_slot = x_ring.next_full();
                const W weights = load_weights(w_slot);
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
    template <int TOKENS> DEVICE void multiply_as(int count, int left) {
        if constexpr (TOKENS > 2 * NARROW_TOKENS || TOKENS == NARROW_TOKENS)
            if (count <= TOKENS / 2) return multiply_as<TOKENS / 2>(count, left);
        float used[TOKENS / 2] = {};
#pragma unroll 1
        while (left > 0) {
#pragma unroll 1
            for (; STRETCH > 1 && begins_stretch() && left >= STRETCH; left -= STRETCH)
                multiply_chunks<STRETCH>(used, true);
            if (STRETCH > 1 && left == 0) break;
            if constexpr (RESCALED) {
                float own[TOKENS / 2];
                const float2 scales = multiply_chunks<1>(own, false);
#pragma unroll
                for (int i = 0; i < TOKENS / 2; i++)
                    used[i] = fmaf(own[i], i & 2 ? scales.y : scales.x, used[i]);
            } else {
                multiply_chunks<1>(used, true);
            }
            left--;
        }
#pragma unroll
        for (int i = 0; i < TOKENS / 2; i++) sums[i] = used[i];
    }

    // Barriers are aligned, so a barrier's address tells its slot's number.
    DEVICE bool begins_stretch() const {
        return shared_address(&w_ring.full()) / sizeof(Mbarrier) % STRETCH == 0;
    }

    // A slab's weights are loaded and widened while the slab before is multiplied. Gives the last
    // chunk's block scales.
    template <int CHUNKS, int COUNT> DEVICE float2 multiply_chunks(float (&d)[COUNT], bool add) {
        Slab::AnyB b = describe_tokens();
        Mbarrier *used = nullptr;
        float2 scales;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            if (chunk)
                w_ring.empty().arrive_if(threadIdx.x % WARP_SIZE == 0), w_ring.advance_within_lap();
            const W weights = load_weights(w_ring.next_full());
            scales = {weights.upper.block_scale(), weights.lower.block_scale()};
#pragma unroll
            for (int slab = 0; slab < SLABS; slab++) {
                const bool new_slot = slab % BATCH_SLABS == 0, follows = chunk || slab;
                uint32_t a[W::TERMS][Slab::STEPS][4];
#pragma unroll
                for (int term = 0; term < W::TERMS; term++)
#pragma unroll
                    for (int i = 0; i < SLAB_OCTETS; i++)
                        weights.widen(slab * SLAB_OCTETS + i, term, a[term][2 * i],
                                      a[term][2 * i + 1]);
                if (new_slot) x_ring.next_full();
                pin(a);
                if (!follows) pin(d);
                wgmma_begin();
#pragma unroll
                for (int step = 0; step < Slab::STEPS; step++)
#pragma unroll
                    for (int term = 0; term < W::TERMS; term++)
                        wgmma<Half, Lines::ALONG_K>(d, a[term][step], b + 2 * step,
                                                    add || follows || term || step);
                wgmma_commit();
                Mbarrier *const before = used;
                if (new_slot) used = &x_ring.empty();
                if (chunk + 1 == CHUNKS && slab + 1 == SLABS)
                    x_ring.advance();
                else
                    b = next_slab(b);
                if (follows) wgmma_wait<1>();
                if (follows && new_slot) release_tokens(*before);
            }
        }
        wgmma_wait<0>();
        pin(d);
        release_tokens(*used);
        w_ring.release();
        return scales;
    }

    // Of the same stretch.
    DEVICE Slab::AnyB next_slab(Slab::AnyB b) {
        if (BATCH_SLABS > 1) return b + NARROW_TOKENS * SLAB_ROW_BYTES / 16;
        if (!HAS_WGMMA) return x_ring.advance(), describe_tokens();
        return x_ring.advance_within_lap(), b + uint32_t(job.cut.x_ring.slot_bytes) / 16;
    }

    // Each block of the cluster gets all sums of the tokens that it keeps, and adds them in order.
    DEVICE void exchange_sums(const Piece &piece) {
        const int blocks = job.cut.cluster, rank = blockIdx.x % blocks,
                  lane = threadIdx.x % WARP_SIZE;
        const int count = piece.tokens.count, each = kept_octets(count, blocks);
        const int kept = divide_up(max(piece.kept.count, 0), OCTET);
        __syncwarp();
        if (lane < blocks) arrive_in_block(address_in_block(&control.rings_free, lane));
        if (threadIdx.x == 0)
            control.inbox_full.arrive_expecting((blocks - 1) * kept * OCTET_SUMS_BYTES);
        float4 *inbox = reinterpret_cast<float4 *>(&control + 1) + threadIdx.x;
        control.rings_free.wait(0);
        int owner = 0, octet = 0;
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET; i++) {
            if (OCTET * i >= count) break;
            float4 *const to = inbox + (rank * each + octet) * MATH_THREADS;
            const float4 quad = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
            if (owner == rank)
                *to = quad;
            else
                store_async(address_in_block(to, owner), quad,
                            address_in_block(&control.inbox_full, owner));
            if (++octet == each) octet = 0, owner++;
        }
        control.inbox_full.wait(0);
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET / 2; i++) {
            if (i >= kept) break;
            float4 total = inbox[i * MATH_THREADS];
#pragma unroll 1
            for (int block = 1; block < blocks; block++)
                total = sums::plus(total, inbox[(block * each + i) * MATH_THREADS]);
            sums[4 * i] = total.x, sums[4 * i + 1] = total.y;
            sums[4 * i + 2] = total.z, sums[4 * i + 3] = total.w;
        }
    }

    DEVICE float4 *partial(int place) const {
        const int quads = job.cut.group_tokens / OCTET;
        return job.partials + (place * MATH_WARPS + warp()) * quads * WARP_SIZE +
               threadIdx.x % WARP_SIZE;
    }

    // Each block leaves its sums in the workspace. Tells whether this warp came last, and has then
    // added them up in order.
    DEVICE bool gather_sums(const Piece &piece) {
        const Sharers sharers = piece.sharers;
        const int count = piece.kept.count;
        float4 *mine = partial(sharers.own_place);
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET; i++) {
            if (OCTET * i >= count) break;
            __stcg(mine + i * WARP_SIZE,
                   {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]});
        }
        __threadfence();
        __syncwarp();
        int *arrivals = job.arrivals + sharers.first * MATH_WARPS + warp(), earlier = 0;
        if (threadIdx.x % WARP_SIZE == 0) earlier = atomicAdd(arrivals, 1);
        if (lane_read(earlier, 0) < sharers.last - sharers.first) return false;
        *arrivals = 0;
        __threadfence();
#pragma unroll
        for (float &sum : sums) sum = 0;
#pragma unroll SHARERS_AT_ONCE
        for (int block = sharers.first; block <= sharers.last; block++) {
            const float4 *theirs =
                partial(block == sharers.first ? sharers.first_place : 2 * block);
#pragma unroll
            for (int i = 0; i < MOST_TOKENS / OCTET; i++) {
                if (i % 11 == 0 && OCTET * i >= count) break; // more loads at once would spill
                const float4 p = OCTET * i < count ? __ldcg(theirs + i * WARP_SIZE) : float4{};
                sums[4 * i] += p.x, sums[4 * i + 1] += p.y, sums[4 * i + 2] += p.z,
                    sums[4 * i + 3] += p.w;
            }
        }
        return true;
    }

    // Eight lanes fill a sector, so these need no turn.
    DEVICE void store_bare(const Piece &piece, float2 alphas) const {
        const uint32_t column = column_of(piece);
        const int token = 2 * (threadIdx.x % 4), count = piece.kept.count;
        const int64_t stride = job.y.out.stride[1];
        const float upper = alphas.x * W::GAIN, lower = alphas.y * W::GAIN;
        char *row = token_row(job.y.out, piece.l, piece.kept.first_token + token) +
                    int64_t{column} * sizeof(float);
#pragma unroll
        for (int i = 0; i < MOST_TOKENS / OCTET; i++, row += OCTET * stride) {
            if (OCTET * i >= count) break;
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                float *to = reinterpret_cast<float *>(row + odd * stride);
                if (OCTET * i + token + odd >= count) continue;
                to[0] = sums[4 * i + odd] * upper,
                to[TILE_ROWS / 2] = sums[4 * i + 2 + odd] * lower;
            }
        }
    }

    // SwiGLU, straight from the sums to the packed x of the next product.
    DEVICE void store_arranged(const Piece &piece, float2 alphas, float scales) const {
        const uint32_t column = column_of(piece);
        const int token = 2 * (threadIdx.x % 4), count = piece.kept.count, left = count - token;
        char *const to[] = {job.next.address(piece.kept.first_token + token, column),
                            job.next.address(piece.kept.first_token + token + 1, column)};
#pragma unroll
        for (int first = 0; first < MOST_TOKENS; first += OCTET) {
            if (first >= count) break;
            if (first && first % WARP_SIZE == 0)
                scales = load_scale(piece, first + threadIdx.x % WARP_SIZE);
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

    // Lane i has that of row i of the warp's tile.
    DEVICE float load_alpha(const Piece &piece) const {
        const uint32_t column = uint32_t(tile_of(piece)) * job.y.tile_columns() + threadIdx.x % 8;
        const bool second = threadIdx.x & 8;
        if (piece.matrix < 0 ||
            !(second ? job.y.has_second_row(column) : column < uint32_t(job.y.columns)))
            return 0;
        return job.y.load_alpha(piece.matrix, second ? job.y.second_row(column) : column);
    }

    DEVICE float load_scale(const Piece &piece, int token) const {
        if (!job.x.scales || piece.matrix < 0 || token >= piece.kept.count) return 1;
        return load_once<float>(job.x.scales + piece.kept.first_row + token);
    }

    DEVICE void put_turn(int start, float2 alphas) const {
        pin(alphas.x), pin(alphas.y); // or all products would be made before the first turn
#pragma unroll
        for (int which = 0; which < TURNS; which++)
            if (start == which * TURN_TOKENS) turn().put(sums + TILE_ROWS * which, alphas);
    }

    DEVICE void finish(const Piece &piece, float2 alphas, float next_scale) {
        const int lane = threadIdx.x % WARP_SIZE;
#pragma unroll 1
        for (int start = 0; start < piece.kept.count; start += TURN_TOKENS) {
            const float scale = next_scale * W::GAIN;
            next_scale = load_scale(piece, start + TURN_TOKENS + lane);
            put_turn(start, alphas);
            __syncwarp();
            if (start + lane < piece.kept.count)
                finish_token(job.y, job.aligned, piece.matrix, piece.l,
                             piece.kept.first_token + start + lane, tile_of(piece), turn(), scale);
            __syncwarp();
        }
    }

    template <bool GATED>
    DEVICE void finish_leanly(const Piece &piece, float2 alphas, float2 scales) {
        LeanOutlet<GATED, MOST_TOKENS>(job.y, turns(), piece.l, piece.kept.first_token,
                                       piece.kept.count, tile_of(piece))
            .store(sums, {alphas.x * W::GAIN, alphas.y * W::GAIN}, job.x.scales, scales);
    }

    const Job &job;
    Control &control;
    Slots w_ring, x_ring;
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
    if (warp == MATH_WARPS) {
        if (job.w_maps.box_rows) prefetch_tensor_map(&job.w_maps.whole);
        if (job.w.more.route == Route::TENSOR_MAP) prefetch_tensor_map(&job.w.more_map);
        prepare_ring(control.weights, job.w.arrivals());
    }
    if (warp == MATH_WARPS + 1) prepare_ring(control.tokens, 1);
    if (threadIdx.x == 0) {
        control.posts.init(1, MATH_WARPS + 1), control.posted = 0;
        control.rings_free.init(MATH_WARPS * job.cut.cluster), control.inbox_full.init(1);
        fence_mbarrier_init();
    }
    __syncthreads();
    if constexpr (HAS_WGMMA)
        if (job.cut.cluster > 1) cluster_arrive_relaxed(), cluster_wait();
    if (warp < MATH_WARPS) {
        if constexpr (WIDE) grow_registers<224>();
        Worker<Half, FORMAT, MOST_TOKENS>(job, control, shared).run();
    } else {
        if constexpr (WIDE) shrink_registers<56>();
        if (warp == MATH_WARPS) {
            const uint64_t policy = job.once ? evict_first_policy() : NO_POLICY;
            const Slots ring(job.cut.w_ring, control.weights, shared);
            if (!HAS_BULK_COPIES || job.w.gathered)
                with_filler<Axes::BYTES>(job.w, ring, policy, [&](auto filler) {
                    feed_weights(job, control, filler, threadIdx.x == MATH_THREADS);
                });
            else if (elect_one())
                feed_weights(job, control, WeightMapper<FORMAT>{job, ring, policy}, true);
        } else if (warp == MATH_WARPS + 1 && !is_twin()) {
            const Slots ring(job.cut.x_ring, control.tokens, shared);
            if (copies_runs())
                feed_tokens<batch_values(FORMAT, MOST_TOKENS) / SLAB_VALUES,
                            chunk_values(FORMAT) / SLAB_VALUES>(job, control, ring);
        }
    }
}

} // namespace gemv::many

#endif
