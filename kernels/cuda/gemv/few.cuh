// The kernel for 1 to 16 tokens: one pass over the weights, on every SM. panel.cuh draws its work.
//
//   warp    8 do the arithmetic, each on one cell of every slot. A warp keeps its chunk of x in
//           registers while the panel's strips go by. One more warp fills each ring.
//   lane    4 g + t holds quarter t of the chunk, of rows g and g + 8 and of tokens g and g + 8.
//           Weights are the rows of mma.m16n8k16 and tokens its columns.
//
// A warp adds each chunk's product to its own sums in shared memory, and at the end of a panel the
// parts are added in order. That order follows from K and the weights' type alone, so a token's
// bits do not depend on N, M, L or its place among the tokens.
#ifndef DECODED_KERNELS_CUDA_GEMV_FEW_CUH
#define DECODED_KERNELS_CUDA_GEMV_FEW_CUH

#include "kernels/cuda/gemv/panel.cuh"

namespace gemv::few {

constexpr int W_WARP = MATH_WARPS, X_WARP = W_WARP + 1;
constexpr int MATH_BARRIER = 1, ROUTED_BARRIER = 2;

// Two blocks fit an SM, so that a kernel can fill its ring while the one before it still works. But
// NVFP4 is widened faster by a `roomy` block, which has the registers to itself.
constexpr int blocks_of_sm(int groups, bool roomy) {
    return HAS_WGMMA && groups == 1 && !roomy ? 2 : 1;
}

DEVICE void await_inputs(const Job &job) {
    if (!job.independent) wait_for_previous_grid();
}

// Returns once every warp knows the block's matrices. An arithmetic thread reads and checks one id.
DEVICE void await_routing(const Job &job, Panel &panel, Picked &picked) {
    const bool listed = job.routing == Routing::PICKS;
    const bool reads = threadIdx.x < (listed ? job.picks.count : panel.matrices(job));
    const int pick = (listed ? 0 : panel.l) + threadIdx.x;
    const int *id = job.picks.address(pick);
    pin(id);
    wait_for_previous_grid();
    const int expert = reads ? job.picks.checked_expert(pick, id) : -1;
    if (listed) {
        picked.mark(expert);
        named_barrier_sync(ROUTED_BARRIER, THREADS);
        picked.list(expert);
    } else if (reads) {
        picked.matrices[threadIdx.x] = expert;
    }
    named_barrier_sync(ROUTED_BARRIER, THREADS);
    if (!listed) return;
    const uint32_t all = picked.count * job.cut.strips;
    panel = Panel(job, picked.count, all / job.cut.blocks, all % job.cut.blocks);
}

DEVICE bool keeps_x(const Job &job) { return job.shared_x && job.cut.steps == 1; }

// Chips without wgmma may lack the room for 16 tokens, so there each 8 take a slot of x's ring.
// The first 8 come last, with the norm's weights.
constexpr bool X_IN_OCTETS = !HAS_WGMMA;

// ---- The feeding warps ----

template <class Filler>
DEVICE void feed_weights(const Job &job, Panel panel, const Picked &picked, Filler filler) {
    const Cut &cut = job.cut;
    const int strip_rows = job.y.tile_columns() << cut.tile_shift();
    int filled = job.early ? 0 : MAX_SLOTS;
    if (!job.early) await_inputs(job);
#pragma unroll 1
    for (; !panel.done(); panel.advance(job))
#pragma unroll 1
        for (int chunk = 0; chunk < cut.chunks; chunk += MATH_WARPS) {
            int l = panel.l, strip = panel.strip, matrix = panel.matrix(job, picked, l);
#pragma unroll 1
            for (int left = panel.strips; left > 0; left--, strip++) {
                if (strip == cut.strips) strip = 0, matrix = panel.matrix(job, picked, ++l);
                filler.ring.pace(filled);
                filler.fill({matrix, strip * strip_rows, chunk});
            }
        }
}

// Every block will read all of the plane, so each brings a few of its lines to the L2 at once.
DEVICE void prefetch_rows(const Plane &plane) {
    const uint32_t line = threadIdx.x % WARP_SIZE * gridDim.x + blockIdx.x;
    const uint32_t row = line % plane.rows, byte = line / plane.rows * LINE_BYTES;
    if (byte < plane.row_bytes) prefetch_l2(plane.data + row * plane.row_stride + byte);
}

template <class Filler> DEVICE void feed_tokens(const Job &job, Panel panel, Filler filler) {
    await_inputs(job);
    if (job.holds_next) start_next_grid();
#pragma unroll 1
    for (; !panel.done(); panel.advance(job)) {
#pragma unroll 1
        for (int chunk = 0; chunk < job.cut.chunks; chunk += MATH_WARPS) {
            if (X_IN_OCTETS && job.n > OCTET) filler.fill({panel.l, OCTET, chunk});
            filler.add({panel.l, 0, chunk}, filler.ring.next_empty(), 0);
            filler.close(1);
        }
        if (keeps_x(job)) return;
    }
}

// ---- The arithmetic warps ----

template <class Half, Format FORMAT, bool NVFP4_X, int GROUPS> class Multiplier {
    using W = Quarter<Half, FORMAT>;
    static constexpr int OCTETS = W::OCTETS;

  public:
    static constexpr float GAIN = W::GAIN * (NVFP4_X ? NVFP4_GAIN : 1);

    DEVICE Multiplier(const Job &job, Control &control, int warp)
        : job(job), control(control),
          w_ring(job.cut.w_ring, control.w_barriers, reinterpret_cast<char *>(&control)),
          x_ring(job.cut.x_ring, control.x_barriers, reinterpret_cast<char *>(&control)),
          warp(warp), part(warp & ((1 << job.cut.part_shift) - 1)),
          w_place(W::place(job.w, part, warp >> job.cut.part_shift)) {
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const int token = min(group * OCTET + g, job.n - 1) - (X_IN_OCTETS ? group * OCTET : 0);
            if constexpr (NVFP4_X)
                x_places[group] = Row<Half, FORMAT>::place(job.x, part, token);
            else
                x_places[group] = {job.x.values.box.offset(part, token, t * OCTETS * PIECE_BYTES)};
            x_places[group].values = kept(x_places[group].values);
        }
        norm_place = job.x.more.box.offset(part, 0, t * OCTETS * PIECE_BYTES);
        first_entry = kept(shared_address(&control) + job.cut.sums_at + sums::entry(t, warp, g));
    }

    DEVICE void multiply_panel(int strips, bool has_x) {
        float squares[GROUPS] = {};
        const uint32_t end = first_entry + strips * job.cut.strip_sums;
        int chunk = part;
#pragma unroll 1
        for (; chunk < job.cut.chunks; chunk += MATH_WARPS) {
            if (!has_x) take_x(squares);
            uint32_t entry = first_entry;
            bool releases_x = !has_x && threadIdx.x % WARP_SIZE == 0;
#pragma unroll 1
            do {
                multiply_strip(W(w_ring.next_full(), w_place), entry, chunk < MATH_WARPS);
                w_ring.release();
                x_ring.empty().arrive_if(releases_x);
                releases_x = false;
            } while ((entry += job.cut.strip_sums) != end);
            if (!has_x) x_ring.advance();
        }
        if (chunk - part < job.cut.chunks) skip_step(strips, has_x);
        if (NVFP4_X || !job.norm.dtype || has_x) return;
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            if (t == g / 2)
                control.squares[4 * group + t][warp][g % 2] = warp == part ? squares[group] : 0;
    }

  private:
    // The last step may have no chunk for this warp.
    DEVICE void skip_step(int strips, bool has_x) {
#pragma unroll
        for (int i = 0; i < (X_IN_OCTETS ? GROUPS : 1); i++)
            if (!has_x) x_ring.next_full(), __syncwarp(), x_ring.release();
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++)
            w_ring.next_full(), __syncwarp(), w_ring.release();
    }

    DEVICE void take_x(float (&squares)[GROUPS]) {
        uint32_t slot = x_ring.next_full();
#pragma unroll
        for (int turn = 0; turn < GROUPS; turn++) {
            const int group = X_IN_OCTETS ? GROUPS - 1 - turn : turn;
            if (X_IN_OCTETS && turn)
                fence_async_proxy(), __syncwarp(), x_ring.release(), slot = x_ring.next_full();
            if constexpr (NVFP4_X) {
                const Row<Half, FORMAT> row(slot, x_places[group]);
#pragma unroll
                for (int i = 0; i < OCTETS; i++) x[group][i] = row.widen(i);
            } else {
#pragma unroll
                for (int i = 0; i < OCTETS; i++)
                    x[group][i] = load_shared_16((slot + x_places[group].values) ^ i * PIECE_BYTES);
            }
        }
        if (!NVFP4_X && job.norm.dtype) normalize(slot, squares);
        if constexpr (FORMAT == Format::NVFP4 && !NVFP4_X)
#pragma unroll
            for (int i = 0; i < GROUPS * OCTETS; i++)
                x[i / OCTETS][i % OCTETS] = pair_as_e2m1(x[i / OCTETS][i % OCTETS]);
    }

    DEVICE void normalize(uint32_t slot, float (&squares)[GROUPS]) {
        const auto add_squares = [&] {
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                squares[group] += sum_of_squares<Half>(x[group]);
        };
        if (job.norm.in_pairs) {
            add_squares();
#pragma unroll
            for (int i = 0; i < OCTETS; i++) {
                const uint4 weights = load_shared_16(slot + (norm_place ^ i * PIECE_BYTES));
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    x[group][i] = job.norm.weigh_pairs<Half>(x[group][i], weights);
            }
        } else {
            add_squares();
            const int pieces = job.norm.dtype == DCD_F32 ? 2 : 1;
#pragma unroll
            for (int i = 0; i < OCTETS; i++) {
                const uint32_t at = job.x.more.box.offset(
                    part, 0, (threadIdx.x % 4 * OCTETS + i) * pieces * PIECE_BYTES);
                const uint4 low = load_shared_16(slot + at),
                            high = load_shared_16(slot + (at ^ PIECE_BYTES));
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    x[group][i] = job.norm.weigh<Half>(x[group][i], low, high);
            }
        }
    }

    // The store depends on all the loads from both rings, whose slots may then be released.
    DEVICE void multiply_strip(const W &weights, uint32_t entry, bool first) {
        constexpr int GROUP_BYTES = 4 * sums::PAIR_BYTES;
        const int tokens_from_mine = job.n - 2 * (threadIdx.x % 4);
        float4 earlier[GROUPS] = {}, products[GROUPS];
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            if (!first && group * OCTET < tokens_from_mine)
                earlier[group] = sums::load(entry + group * GROUP_BYTES);
        multiply_cell(weights, x, products);
        const float upper = weights.upper.block_scale(), lower = weights.lower.block_scale();
#pragma unroll
        for (int group = 0; group < GROUPS; group++) {
            const float4 &s = earlier[group], &p = products[group];
            store_shared_16_if(group * OCTET < tokens_from_mine, entry + group * GROUP_BYTES,
                               {fmaf(p.x, upper, s.x), fmaf(p.y, upper, s.y), fmaf(p.z, lower, s.z),
                                fmaf(p.w, lower, s.w)});
        }
    }

    const Job &job;
    Control &control;
    Slots w_ring, x_ring;
    int warp, part;
    typename W::Place w_place;
    RowPlace x_places[GROUPS];
    uint32_t norm_place, first_entry;
    uint4 x[GROUPS][OCTETS];
};

// At the end of a panel a thread finishes one of its columns, for every few pairs of tokens.
class Finisher {
  public:
    DEVICE Finisher(const Job &job, const Control &control, const Panel &panel)
        : job(job), control(control) {
        const int shift = job.y.gated ? 3 : 4, strip_shift = shift + job.cut.tile_shift();
        const int number = threadIdx.x & ((1 << job.cut.column_shift) - 1);
        const int strip = number >> strip_shift, within = number - (strip << strip_shift);
        if (strip >= panel.strips || 2 * first_pair() >= job.n) return;
        const int2 at = panel.locate(job, strip);
        l = at.x, column = (uint32_t(at.y) << strip_shift) + within;
        if (column >= uint32_t(job.y.columns)) return;
        entry = shared_address(&control) + job.cut.sums_at + strip * job.cut.strip_sums +
                sums::entry(first_pair(), within >> shift << job.cut.part_shift, within % 8) +
                (job.y.gated ? 0 : within & 8);
        outlet.aim(job.y, l, 2 * first_pair(), column);
    }

    DEVICE void load_weights(const Panel &panel) {
        if (!entry) return;
        const int matrix = panel.matrix(job, control.picked, l);
        if (matrix >= 0) outlet.load_weights(job.y, matrix, column);
        parts = matrix >= 0 ? min(MATH_WARPS, job.cut.chunks) : 0;
    }

    DEVICE void load_residual() {
        if (entry) load_residual(first_pair());
    }

    DEVICE void finish(float gain) {
        if (!entry) return;
        const int pair_step = MATH_THREADS >> job.cut.column_shift;
#pragma unroll 1
        for (int pair = first_pair();;) {
            const float2 scales =
                job.norm.dtype && parts ? inverse_rms(pair, gain) : float2{gain, gain};
            float2 values = outlet.weigh(0, sums::total(entry, parts), scales);
            if (job.y.gated) {
                const float2 ups =
                    outlet.weigh(1, sums::total(entry + sizeof(float2), parts), scales);
                values = {swiglu(values.x, ups.x), swiglu(values.y, ups.y)};
            }
            outlet.store(job.y, values, 2 * pair + 1 < job.n);
            if (2 * (pair + pair_step) >= job.n) return;
            entry = sums::of_later_pair(entry, pair, pair_step);
            pair += pair_step;
            outlet.skip_tokens(job.y, 2 * pair_step);
            load_residual(pair);
        }
    }

  private:
    DEVICE int first_pair() const { return threadIdx.x >> job.cut.column_shift; }
    DEVICE void load_residual(int pair) {
        outlet.load_residual(job.y, l, 2 * pair, column, 2 * pair + 1 < job.n);
    }

    DEVICE float2 inverse_rms(int pair, float gain) const {
        const float4 *twos = reinterpret_cast<const float4 *>(control.squares[pair]);
        const float4 a = twos[0], b = twos[1], c = twos[2], d = twos[3];
        return {
            gain * job.norm.inverse_rms(((a.x + a.z) + (b.x + b.z)) + ((c.x + c.z) + (d.x + d.z))),
            gain * job.norm.inverse_rms(((a.y + a.w) + (b.y + b.w)) + ((c.y + c.w) + (d.y + d.w)))};
    }

    const Job &job;
    const Control &control;
    uint32_t entry = 0; // 0 if the thread has no output
    uint32_t column = 0;
    int l = 0;
    int parts = 0; // none if its outputs are zeros
    Outlet outlet;
};

template <class Multiplier>
DEVICE void multiply_block(const Job &job, Panel panel, Control &control, int warp) {
    if (warp == MATH_WARPS - 1 && job.shared_x && !job.early && job.cut.steps > 2)
        prefetch_rows(job.x.values);
    Multiplier multiplier(job, control, warp);
    if (job.routing != Routing::NONE) await_routing(job, panel, control.picked);
#pragma unroll 1
    for (bool first = true; !panel.done(); first = false) {
        Finisher finisher(job, control, panel);
        if (first && !job.early) await_inputs(job);
        finisher.load_weights(panel);
        if (first && job.early) await_inputs(job);
        finisher.load_residual();
        multiplier.multiply_panel(panel.strips, !first && keeps_x(job));
        named_barrier_sync(MATH_BARRIER, MATH_THREADS);
        finisher.finish(Multiplier::GAIN);
        panel.advance(job);
        if (!panel.done()) named_barrier_sync(MATH_BARRIER, MATH_THREADS);
    }
}

// GROUPS is N / 8, rounded up.
template <class Half, Format FORMAT, bool NVFP4_X, int GROUPS, bool ROOMY = false>
__global__ void __launch_bounds__(THREADS, blocks_of_sm(GROUPS, ROOMY))
    multiply_few(const __grid_constant__ Job job) {
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    const int warp = warp_number();
    if (!job.holds_next) start_next_grid();
    if (warp == W_WARP) job.w.prefetch_maps(), prepare_ring(control.w_barriers, job.w.arrivals());
    if (warp == X_WARP) job.x.prefetch_maps(), prepare_ring(control.x_barriers, job.x.arrivals());
    control.picked.clear();
    Panel panel(job, job.l, job.each, job.extra);
    __syncthreads();
    if (panel.done() && job.routing != Routing::PICKS) return wait_for_previous_grid();
    if (warp < MATH_WARPS) {
        multiply_block<Multiplier<Half, FORMAT, NVFP4_X, GROUPS>>(job, panel, control, warp);
        return wait_for_previous_grid(); // so that the kernels of a stream end in order
    }
    if (warp == W_WARP) {
        const Slots ring(job.cut.w_ring, control.w_barriers, shared);
        if (job.routing != Routing::NONE) await_routing(job, panel, control.picked);
        return with_filler<Axes::CHUNKS>(job.w, ring, evict_first_policy(), [&](auto filler) {
            feed_weights(job, panel, control.picked, filler);
        });
    }
    const Slots ring(job.cut.x_ring, control.x_barriers, shared);
    if (job.norm.dtype) prefetch_rows(job.x.more);
    if (job.routing != Routing::NONE) await_routing(job, panel, control.picked);
    with_filler<NVFP4_X ? Axes::CHUNKS : Axes::LINES>(
        job.x, ring, evict_normal_policy(), [&](auto filler) { feed_tokens(job, panel, filler); });
}

} // namespace gemv::few

#endif
