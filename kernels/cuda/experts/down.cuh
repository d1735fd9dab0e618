// The second half of experts for a few tokens: the down projections and their weighted sum.
//
// It is one long product. A block takes a tile of the outputs, and walks over that tile's chunks
// for every group (picks.cuh), eight at a time. A slot has a box of weights for each group in it,
// and the other ring has the first half's outputs that go with each box. A group's tokens are the
// columns of mma, and a warp adds each column to its own sums of that token, in shared memory.
//
// The first half lets this kernel start only once the picks are there. So it lists the groups and
// fills its ring of weights while that half's last blocks still work.
#ifndef DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH
#define DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH

#include "kernels/cuda/gemv/few.cuh"
#include "kernels/cuda/parts/copies.cuh"

namespace gemv::down {

struct Cut {
    int box_shift; // a box has 2^box_shift chunks, and a row a whole number of boxes
    int row_boxes;
    int step_groups, step_boxes;         // how far a slot reaches
    int group_shift, seats, most_groups; // a group has at most `seats` tokens
    // The first half's outputs are [group][box][seat][values], in the order of w's format. A slot
    // of their ring is a run of those boxes.
    int x_pitch, x_box_bytes;
    RingShape w_ring, x_ring;
    int seats_at, alphas_at, sums_at, shared_bytes, blocks;
};

struct Job {
    Feed w;
    Cut cut;
    const char *hidden;
    int octets; // F / 8
    int tokens, tiles;
    Outputs y;
    Picks picks;
};

struct Control {
    Picked picked;
    Barriers w_barriers, x_barriers;
};

// Who sits in a group's columns. The group after the last is empty.
constexpr uint8_t NOBODY = 0xff;
template <int GROUPS> struct alignas(8) Seats {
    float shares[GROUPS * OCTET];
    uint8_t tokens[GROUPS * OCTET];
};

// One value for each row of a tile.
struct alignas(16) Rows {
    float2 pairs[TILE_ROWS / 2]; // rows g and g + 8
};

// By the arithmetic threads. The others meet them at the last barrier.
template <int GROUPS>
DEVICE void list_groups(const Job &job, Picked &picked, Seats<GROUPS> *seats) {
    Lister lister(job.picks, job.cut.group_shift, picked);
    float weights[THREAD_PICKS];
#pragma unroll
    for (int i = 0; i < THREAD_PICKS; i++)
        weights[i] = lister.mine[i].present
                         ? job.picks.weight(lister.mine[i].token, lister.mine[i].column)
                         : 0;
    lister.read();
    for (int group = threadIdx.x; group <= job.cut.most_groups; group += MATH_THREADS)
        memset(__builtin_assume_aligned(seats[group].tokens, 8), NOBODY, sizeof seats->tokens);
    named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
    lister.mark();
    named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
    lister.list();
    const auto for_each_seat = [&](auto use) {
#pragma unroll
        for (int i = 0; i < THREAD_PICKS; i++)
            if (const Lister::Pick &pick = lister.mine[i]; pick.expert >= 0)
                use(pick, seats[pick.group].shares[pick.seat], weights[i]);
    };
    bool repeats = false;
    for_each_seat([&](const Lister::Pick &pick, float &share, float weight) {
        repeats |= pick.repeats;
        if (!pick.repeats) share = weight, seats[pick.group].tokens[pick.seat] = pick.token;
    });
    if (!named_barrier_any(few::ROUTED_BARRIER, THREADS, repeats)) return;
    // A token has taken an expert twice. Its picks are added up again, in order.
    for_each_seat([](const Lister::Pick &pick, float &share, float) {
        if (!pick.repeats) share = 0;
    });
    for (int turn = 0; turn < job.picks.width; turn++) {
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        for_each_seat([&](const Lister::Pick &pick, float &share, float weight) {
            if (pick.column == turn) share += weight;
        });
    }
}

template <class Filler>
DEVICE void feed_weights(const Job &job, const Picked &picked, Filler filler) {
    const Cut &cut = job.cut;
    const int boxes = MATH_WARPS >> cut.box_shift, count = picked.count;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        int group = 0, box = 0, matrix = picked.matrices[0];
#pragma unroll 1
        while (group < count) {
            const uint32_t slot = filler.ring.next_empty();
#pragma unroll 1
            for (int added = 0; added < boxes && group < count; added++) {
                const int next = picked.matrices[min(group + 1, FEW_PICKS - 1)];
                filler.add({matrix, tile * TILE_ROWS, box << cut.box_shift}, slot, added);
                if (++box == cut.row_boxes) box = 0, group++, matrix = next;
            }
            filler.close();
        }
    }
}

// Each box is one arrival. Those past the last group get a piece of the first.
DEVICE void feed_tokens(const Job &job, const Picked &picked, Slots ring) {
    const Cut &cut = job.cut;
    const int boxes = MATH_WARPS >> cut.box_shift, count = picked.count;
    wait_for_previous_grid();
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        int group = 0, box = 0;
        const char *from = job.hidden;
#pragma unroll 1
        for (; group < count; ring.advance()) {
            char *to = static_cast<char *>(__cvta_shared_to_generic(ring.next_empty()));
#pragma unroll 1
            for (int i = 0; i < boxes; i++, to += cut.x_box_bytes, from += cut.x_box_bytes) {
                const bool present = group < count;
                copy_runs<1>(to, 0, present ? from : job.hidden, 0,
                             present ? __popc(picked.takers[group]) * cut.x_pitch : PIECE_BYTES,
                             ring.full());
                if (++box == cut.row_boxes) box = 0, group++;
            }
        }
    }
    finish_runs();
}

template <class W, int GROUPS> class Multiplier {
  public:
    static constexpr int X_CHUNK_BYTES = 4 * W::OCTETS * PIECE_BYTES;

    DEVICE Multiplier(const Job &job, Control &control, char *shared, int warp)
        : job(job), picked(control.picked), w_ring(job.cut.w_ring, control.w_barriers, shared),
          x_ring(job.cut.x_ring, control.x_barriers, shared),
          chunk(warp & ((1 << job.cut.box_shift) - 1)), box_of_slot(warp >> job.cut.box_shift),
          w_place(W::place(job.w, chunk, 0, box_of_slot)) {
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
        const uint32_t start = shared_address(shared);
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            x_places[group] = kept(box_of_slot * job.cut.x_box_bytes +
                                   min(group * OCTET + g, job.cut.seats - 1) * job.cut.x_pitch +
                                   chunk * X_CHUNK_BYTES + t * PIECE_BYTES);
        ragged = kept(job.octets % (4 * W::OCTETS));
        alphas = kept(start + job.cut.alphas_at + g * sizeof(float2));
        shares = kept(start + job.cut.seats_at + t * sizeof(float2));
        tokens = kept(start + job.cut.seats_at + offsetof(Seats<GROUPS>, tokens) + 2 * t);
        sums =
            kept(start + job.cut.sums_at + warp * job.tokens * sizeof(Rows) + g * sizeof(float2));
    }

    // A warp with no cell in a slot multiplies whatever lies there, for nobody.
    DEVICE void multiply_tile() {
        const Cut &cut = job.cut;
        const int count = picked.count;
        int group = box_of_slot / cut.row_boxes, box = box_of_slot % cut.row_boxes;
#pragma unroll 1
        for (int left = count * cut.row_boxes << cut.box_shift; left > 0; left -= MATH_WARPS) {
            multiply_box(min(group, count), box);
            box += cut.step_boxes, group += cut.step_groups;
            if (box >= cut.row_boxes) box -= cut.row_boxes, group++;
        }
    }

  private:
    DEVICE void multiply_box(int group, int box) {
        // One branch, seldom taken, is much quicker than three.
        const bool w_full = w_ring.is_full(), x_full = x_ring.is_full();
        if (!w_full | !x_full | bool(ragged)) {
            w_ring.next_full(), x_ring.next_full();
            if (ragged) clear_end(x_ring.address(), (box << job.cut.box_shift) + chunk);
        }
        const W weights(w_ring.address(), w_place);
        // Empty seats keep what they held, which spares most of the loads' passes.
        const int seats =
            __popc(picked.takers[min(group, FEW_PICKS - 1)]) - threadIdx.x % WARP_SIZE / 4;
#pragma unroll
        for (int i = 0; i < GROUPS * W::OCTETS; i++)
            load_shared_16_if(i % GROUPS * OCTET < seats, x[i % GROUPS][i / GROUPS],
                              x_ring.address() + x_places[i % GROUPS] +
                                  i / GROUPS * 4 * PIECE_BYTES);

        const uint2 alpha = load_shared_8(alphas + group * sizeof(Rows));
        uint2 share[GROUPS], earlier[GROUPS][2];
        uint32_t token[GROUPS][2];
#pragma unroll
        for (int i = 0; i < GROUPS; i++) {
            const int at = group * sizeof(Seats<GROUPS>);
            share[i] = load_shared_8(shares + at + i * OCTET * sizeof(float));
            const uint32_t two = load_shared_2(tokens + at + i * OCTET);
            token[i][0] = two & 0xff, token[i][1] = two >> 8;
#pragma unroll
            for (int odd = 0; odd < 2; odd++)
                earlier[i][odd] = token[i][odd] == NOBODY
                                      ? uint2{}
                                      : load_shared_8(sums + token[i][odd] * sizeof(Rows));
        }

        float4 products[GROUPS];
        multiply_cell(weights, x, products);
        const float upper = __uint_as_float(alpha.x) * weights.upper.block_scale();
        const float lower = __uint_as_float(alpha.y) * weights.lower.block_scale();
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
#pragma unroll
            for (int odd = 0; odd < 2; odd++) {
                const float4 &p = products[i];
                const float weight = __uint_as_float(odd ? share[i].y : share[i].x);
                const uint2 &s = earlier[i][odd];
                store_shared_8_if(token[i][odd] != NOBODY, sums + token[i][odd] * sizeof(Rows),
                                  {fmaf(odd ? p.y : p.x, upper * weight, __uint_as_float(s.x)),
                                   fmaf(odd ? p.w : p.z, lower * weight, __uint_as_float(s.y))});
            }
        // Those stores depend on all the loads from the slots.
        __syncwarp();
        x_ring.release(), w_ring.release();
    }

    // The first half writes nothing past the end of a row.
    DEVICE void clear_end(uint32_t slot, int chunk_of_row) const {
        const int octets = job.octets - (4 * chunk_of_row + int(threadIdx.x % 4)) * W::OCTETS;
#pragma unroll 1
        for (int i = max(octets, 0); i < W::OCTETS; i++)
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                if (group * OCTET + threadIdx.x % WARP_SIZE / 4 < job.cut.seats)
                    store_shared_16(slot + x_places[group] + i * 4 * PIECE_BYTES, {});
        fence_async_proxy();
        __syncwarp();
    }

    const Job &job;
    const Picked &picked;
    Slots w_ring, x_ring;
    int chunk, box_of_slot;
    typename W::Place w_place;
    uint32_t x_places[GROUPS], ragged, alphas, shares, tokens, sums;
    uint4 x[GROUPS][W::OCTETS] = {};
};

// A thread takes a group, so that all of its loads are under way at once.
DEVICE void load_alphas(const Job &job, const Picked &picked, int tile, Rows *alphas) {
#pragma unroll 1
    for (int group = threadIdx.x; group < picked.count; group += MATH_THREADS) {
        const int matrix = picked.matrices[group];
        Rows rows;
#pragma unroll
        for (int g = 0; g < TILE_ROWS / 2; g++)
            rows.pairs[g] = {job.y.load_alpha(matrix, tile * TILE_ROWS + g),
                             job.y.load_alpha(matrix, tile * TILE_ROWS + g + TILE_ROWS / 2)};
        alphas[group] = rows;
    }
}

// Rows g and g + 8 of one token, over the warps' sums, which are [warp][token].
DEVICE float2 total(const Job &job, const Rows *sums, int token, int g) {
    float2 sum = {};
#pragma unroll
    for (int warp = 0; warp < MATH_WARPS; warp++) {
        const float2 term = sums[warp * job.tokens + token].pairs[g];
        sum = {sum.x + term.x, sum.y + term.y};
    }
    return sum;
}

template <Format FORMAT, int GROUPS>
__global__ void __launch_bounds__(THREADS, 1) sum_experts(const __grid_constant__ Job job) {
    using W = Quarter<__nv_bfloat16, FORMAT>;
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    const int warp = warp_number();
    start_next_grid();
    if (warp == few::W_WARP) {
        job.w.prefetch_maps(), prepare_ring(control.w_barriers, job.w.arrivals());
        named_barrier_any(few::ROUTED_BARRIER, THREADS, false);
        return with_filler<Axes::CHUNKS>(
            job.w, Slots(job.cut.w_ring, control.w_barriers, shared), evict_first_policy(),
            [&](auto filler) { feed_weights(job, control.picked, filler); });
    }
    if (warp == few::X_WARP) {
        prepare_ring(control.x_barriers, MATH_WARPS >> job.cut.box_shift);
        named_barrier_any(few::ROUTED_BARRIER, THREADS, false);
        const Slots ring(job.cut.x_ring, control.x_barriers, shared);
        if (!is_twin() && copies_runs()) feed_tokens(job, control.picked, ring);
        return;
    }

    list_groups(job, control.picked, reinterpret_cast<Seats<GROUPS> *>(shared + job.cut.seats_at));
    Multiplier<W, GROUPS> multiplier(job, control, shared, warp);
    Rows *sums = reinterpret_cast<Rows *>(shared + job.cut.sums_at);
    const int g = threadIdx.x % 8, token = threadIdx.x / 8 * 2;
    const bool finishes = token < job.tokens, both = token + 1 < job.tokens;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < job.tiles; tile += gridDim.x) {
        Outlet outlet;
        outlet.aim(job.y, 0, token, tile * TILE_ROWS + g, job.tokens - token);
        load_alphas(job, control.picked, tile,
                    reinterpret_cast<Rows *>(shared + job.cut.alphas_at));
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        for (int i = threadIdx.x % WARP_SIZE; i < job.tokens * 4; i += WARP_SIZE)
            reinterpret_cast<float4 *>(sums + warp * job.tokens)[i] = {};
        __syncwarp();
        wait_for_previous_grid();
        outlet.load_residual(job.y, 0, token, tile * TILE_ROWS + g);
        multiplier.multiply_tile();
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        if (!finishes) continue;
        const float2 even = total(job, sums, token, g), odd = total(job, sums, token + both, g);
        outlet.store(job.y, {even.x, odd.x, even.y, odd.y}, {W::GAIN, W::GAIN}, {1, 1, 0, 0});
    }
    wait_for_previous_grid();
}

} // namespace gemv::down

#endif
