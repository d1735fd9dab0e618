// The second half of experts for 1 to 16 tokens: the down projections and their weighted sum.
//
// It is one long product. A block takes a tile of the outputs, and walks over that tile's chunks
// in every distinct expert, eight at a time. A slot has a box of weights for each expert in it, and
// the other ring has the first half's outputs for the tokens that took those experts. A token that
// did not take an expert ignores its product.
//
// The first half lets this kernel start only once the picks are there. So it lists the experts and
// fills its ring of weights while that half still works.
#ifndef DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH
#define DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH

#include "kernels/cuda/gemv/few.cuh"
#include "kernels/cuda/parts/copies.cuh"

namespace gemv::down {

struct Cut {
    int box_shift; // a box has 2^box_shift chunks, and a row a whole number of boxes
    int row_boxes;
    int step_experts, step_boxes; // how far a slot reaches
    RingShape w_ring, x_ring;     // a slot of the latter is [token][cell][chunk of x]
    int x_pitch;                  // from token to token
    int shares_at, alphas_at, sums_at, shared_bytes, blocks;
    bool follows; // it starts beside the first half
};

struct Job {
    Feed w;
    Cut cut;
    operand hidden; // [distinct expert, token, F], with a token's rows side by side, and in the
                    // order of w's format
    int octets;     // F / 8
    int tokens, tiles;
    Outputs y;
    Picks picks;
};

struct alignas(BOX_ALIGN) Control {
    Barriers w_barriers, x_barriers;
    Picked picked;
    uint32_t takers[FEW_PICKS]; // of each distinct expert: bit n for token n
};

// Fills in the takers, and the shares: [distinct expert][token] weights. Called by all threads. One
// token's picks count as distinct, as they do in the first half.
template <int GROUPS> DEVICE void list_experts(const Job &job, Control &control, float *shares) {
    const Picks &picks = job.picks;
    Picked &picked = control.picked;
    const int pick = threadIdx.x, token = pick / max(picks.width, 1),
              column = pick - token * picks.width;
    const int expert = pick < picks.count ? picks.checked_expert(pick) : -1;
    const float weight = pick < picks.count ? picks.weight(token, column) : 0;
    if (job.tokens == 1) {
        if (pick < picks.count)
            picked.matrices[pick] = expert, control.takers[pick] = expert >= 0,
            shares[pick * OCTET] = weight;
        if (pick == 0) picked.count = picks.count;
        return __syncthreads();
    }
    picked.clear();
    if (pick < FEW_PICKS) control.takers[pick] = 0;
    __syncthreads();
    picked.mark(expert);
    __syncthreads();
    const int number = picked.list(expert);
    float &share = shares[number * GROUPS * OCTET + token];
    const bool again = expert >= 0 && (atomicOr(&control.takers[number], 1u << token) >> token & 1);
    if (expert >= 0) share = weight;
    if (!__syncthreads_or(again)) return;
    // A token has taken an expert twice. Its picks are added up again, in order.
    if (expert >= 0) share = 0;
    for (int turn = 0; turn < picks.width; turn++) {
        __syncthreads();
        if (expert >= 0 && column == turn) share += weight;
    }
    __syncthreads();
}

// Walks over one of the boxes of every slot.
struct Walk {
    int number, box; // the distinct expert, and the box within its row

    DEVICE Walk(const Cut &cut, int box_of_slot)
        : number(box_of_slot / cut.row_boxes), box(box_of_slot % cut.row_boxes) {}

    DEVICE void advance(const Cut &cut) {
        box += cut.step_boxes, number += cut.step_experts;
        if (box >= cut.row_boxes) box -= cut.row_boxes, number++;
    }
    DEVICE uint32_t takers(const Control &control) const {
        return number < control.picked.count ? control.takers[number] : 0;
    }
};

DEVICE int steps_of(const Job &job, const Control &control) {
    return divide_up(control.picked.count * job.cut.row_boxes << job.cut.box_shift, MATH_WARPS);
}

template <class Filler>
DEVICE void feed_weights(const Job &job, const Control &control, Filler filler) {
    const Cut &cut = job.cut;
    const int boxes = MATH_WARPS >> cut.box_shift, count = control.picked.count;
    int filled = job.cut.follows ? 0 : MAX_SLOTS;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        int number = 0, box = 0, matrix = control.picked.matrices[0];
#pragma unroll 1
        while (number < count) {
            filler.ring.pace(filled);
            const uint32_t slot = filler.ring.next_empty();
            int added = 0;
#pragma unroll 1
            for (int i = 0; i < boxes && number < count; i++) {
                const int next = control.picked.matrices[min(number + 1, FEW_PICKS - 1)];
                if (matrix >= 0)
                    filler.add({matrix, tile * TILE_ROWS, box << cut.box_shift}, slot, i), added++;
                if (++box == cut.row_boxes) box = 0, number++, matrix = next;
            }
            filler.close(added);
        }
    }
}

// Lane i sees to token i, which needs its part of a slot only if it took one of those experts.
DEVICE void feed_tokens(const Job &job, const Control &control, Slots ring, int chunk_bytes) {
    const Cut &cut = job.cut;
    const int lane = threadIdx.x % WARP_SIZE, slot_bytes = MATH_WARPS * chunk_bytes;
    const int64_t row_bytes = control.picked.count * job.hidden.stride[0];
    const char *row = token_row(job.hidden, 0, lane);
    const Walk start(cut, lane % (MATH_WARPS >> cut.box_shift));
    wait_for_previous_grid();
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        Walk walk = start;
#pragma unroll 1
        for (int64_t at = 0; at < row_bytes; at += slot_bytes, walk.advance(cut), ring.advance()) {
            const uint32_t takers = __reduce_or_sync(ALL_LANES, walk.takers(control));
            const int bytes = min(row_bytes - at, int64_t{slot_bytes});
            char *slot = static_cast<char *>(__cvta_shared_to_generic(ring.next_empty()));
            copy_lanes_runs(takers, slot + lane * cut.x_pitch, row + at, bytes, ring.full());
        }
    }
    finish_runs();
}

template <class W, int GROUPS> class Multiplier {
  public:
    static constexpr int X_CHUNK_BYTES = 4 * W::OCTETS * PIECE_BYTES;

    DEVICE Multiplier(const Job &job, Control &control, char *shared, int warp)
        : job(job), control(control), w_ring(job.cut.w_ring, control.w_barriers, shared),
          x_ring(job.cut.x_ring, control.x_barriers, shared),
          chunk(warp & ((1 << job.cut.box_shift) - 1)), start(job.cut, warp >> job.cut.box_shift),
          w_place(W::place(job.w, chunk, 0, warp >> job.cut.box_shift)) {
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            x_places[group] = kept(min(group * OCTET + g, job.tokens - 1) * job.cut.x_pitch +
                                   warp * X_CHUNK_BYTES + t * PIECE_BYTES);
        alphas = kept(shared_address(shared) + job.cut.alphas_at + g * sizeof(float2));
        shares = kept(shared_address(shared) + job.cut.shares_at + t * sizeof(float2));
    }

    // A warp with no cell in a slot multiplies whatever lies there, for no taker.
    DEVICE void multiply_tile(int steps, uint32_t entry) {
        float4 totals[GROUPS] = {};
        Walk walk = start;
        const int last = control.picked.count - 1;
#pragma unroll 1
        for (; steps > 0; steps--, walk.advance(job.cut)) {
            const int number = min(walk.number, last);
            const uint32_t takers =
                walk.number > last ? 0 : control.takers[number] >> 2 * (threadIdx.x % 4);
            const uint2 alpha = load_shared_8(alphas + number * TILE_ROWS * sizeof(float));
            uint2 share[GROUPS];
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                share[group] =
                    load_shared_8(shares + (number * GROUPS + group) * OCTET * sizeof(float));
            const uint32_t w_slot = w_ring.next_full(), x_slot = x_ring.next_full();
            const W weights(w_slot, w_place);
            uint4 x[GROUPS][W::OCTETS];
#pragma unroll
            for (int i = 0; i < GROUPS * W::OCTETS; i++)
                x[i % GROUPS][i / GROUPS] =
                    load_shared_16(x_slot + x_places[i % GROUPS] + i / GROUPS * 4 * PIECE_BYTES);
            if (job.octets % (4 * W::OCTETS)) clear_end(x, (walk.box << job.cut.box_shift) + chunk);

            float4 products[GROUPS];
            multiply_cell(weights, x, products);
            const float upper = __uint_as_float(alpha.x) * weights.upper.block_scale();
            const float lower = __uint_as_float(alpha.y) * weights.lower.block_scale();
#pragma unroll
            for (int group = 0; group < GROUPS; group++) {
                const float even = __uint_as_float(share[group].x),
                            odd = __uint_as_float(share[group].y);
                const float4 &p = products[group];
                float4 &s = totals[group];
                const bool first = takers >> OCTET * group & 1,
                           second = takers >> OCTET * group & 2;
                s = {first ? fmaf(p.x, upper * even, s.x) : s.x,
                     second ? fmaf(p.y, upper * odd, s.y) : s.y,
                     first ? fmaf(p.z, lower * even, s.z) : s.z,
                     second ? fmaf(p.w, lower * odd, s.w) : s.w};
                store_shared_16_if(true, entry + group * 4 * sums::PAIR_BYTES, s);
            }
            // Those stores depend on all the loads from the slots.
            x_ring.release(), w_ring.release();
        }
    }

  private:
    // The first half writes nothing past the end of a row.
    DEVICE void clear_end(uint4 (&x)[GROUPS][W::OCTETS], int chunk_of_row) const {
        const int octets = job.octets - (4 * chunk_of_row + int(threadIdx.x % 4)) * W::OCTETS;
#pragma unroll
        for (int i = 0; i < GROUPS * W::OCTETS; i++)
            if (i / GROUPS >= octets) x[i % GROUPS][i / GROUPS] = {};
    }

    const Job &job;
    const Control &control;
    Slots w_ring, x_ring;
    int chunk;
    Walk start;
    typename W::Place w_place;
    uint32_t x_places[GROUPS], alphas, shares;
};

// [distinct expert][g][rows g and g + 8]
DEVICE void load_alphas(const Job &job, const Picked &picked, int tile, float *alphas) {
#pragma unroll 4
    for (int i = threadIdx.x; i < picked.count * TILE_ROWS; i += MATH_THREADS) {
        const int matrix = picked.matrices[i / TILE_ROWS];
        if (matrix >= 0)
            alphas[i] = job.y.load_alpha(matrix, tile * TILE_ROWS + i % 2 * 8 + i / 2 % 8);
    }
}

template <Format FORMAT, int GROUPS, bool ROOMY = false>
__global__ void __launch_bounds__(THREADS, few::blocks_of_sm(GROUPS, ROOMY))
    sum_experts(const __grid_constant__ Job job) {
    using W = Quarter<__nv_bfloat16, FORMAT>;
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    const int warp = warp_number();
    start_next_grid();
    if (warp == few::W_WARP)
        job.w.prefetch_maps(), prepare_ring(control.w_barriers, job.w.arrivals());
    if (warp == few::X_WARP) prepare_ring(control.x_barriers, 1);
    list_experts<GROUPS>(job, control, reinterpret_cast<float *>(shared + job.cut.shares_at));
    if (warp == few::W_WARP)
        return with_filler<Axes::CHUNKS>(job.w, Slots(job.cut.w_ring, control.w_barriers, shared),
                                         evict_first_policy(),
                                         [&](auto filler) { feed_weights(job, control, filler); });
    if (warp == few::X_WARP && is_twin()) return;
    if (warp == few::X_WARP)
        return feed_tokens(job, control, Slots(job.cut.x_ring, control.x_barriers, shared),
                           Multiplier<W, GROUPS>::X_CHUNK_BYTES);

    Multiplier<W, GROUPS> multiplier(job, control, shared, warp);
    const int row = threadIdx.x % TILE_ROWS, pair = threadIdx.x / TILE_ROWS;
    const bool finishes = 2 * pair < job.tokens, both = 2 * pair + 1 < job.tokens;
    const int steps = steps_of(job, control);
    const uint32_t mine = shared_address(shared) + job.cut.sums_at +
                          sums::entry(threadIdx.x % 4, warp, threadIdx.x % WARP_SIZE / 4);
    const uint32_t first =
        shared_address(shared) + job.cut.sums_at + sums::entry(pair, 0, row % 8) + (row & 8);
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        Outlet outlet;
        outlet.aim(job.y, 0, 2 * pair, tile * TILE_ROWS + row);
        load_alphas(job, control.picked, tile,
                    reinterpret_cast<float *>(shared + job.cut.alphas_at));
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        wait_for_previous_grid();
        if (finishes) outlet.load_residual(job.y, 0, 2 * pair, tile * TILE_ROWS + row, both);
        multiplier.multiply_tile(steps, kept(mine));
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        if (finishes)
            outlet.store(
                job.y,
                outlet.weigh(0, sums::total(first, steps ? MATH_WARPS : 0), {W::GAIN, W::GAIN}),
                both);
    }
    wait_for_previous_grid();
}

} // namespace gemv::down

#endif
