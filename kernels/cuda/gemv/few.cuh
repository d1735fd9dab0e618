// The kernel for a few tokens: one pass over the weights, on every SM. panel.cuh draws its work.
//
//   warp    8 do the arithmetic, each on one cell of every slot. A warp keeps its chunk of x in
//           registers while the panel's strips go by. One more warp fills each ring.
//   lane    4 g + t holds quarter t of the chunk, of rows g and g + 8 and of token g of every 8.
//           Weights are the rows of mma.m16n8k16 and tokens its columns.
//
// A warp adds each chunk's product to its own sums in shared memory, and at the end of a panel the
// parts are added in order. That order follows from the weights' shape and type alone, so a token's
// bits do not depend on N or on its place among the tokens, unless the plan allows any order.
#ifndef DECODED_KERNELS_CUDA_GEMV_FEW_CUH
#define DECODED_KERNELS_CUDA_GEMV_FEW_CUH

#include "kernels/cuda/gemv/panel.cuh"

namespace gemv::few {

constexpr int W_WARP = MATH_WARPS, X_WARP = W_WARP + 1;
constexpr int MATH_BARRIER = 1, ROUTED_BARRIER = 2;

DEVICE void await_inputs(const Job &job) {
    if (!job.independent) wait_for_previous_grid();
}

// By the arithmetic threads.
DEVICE void list_groups(const Job &job, Picked &picked, char *shared) {
    Lister lister(job.picks, job.group_shift, picked, shared + job.cut.sums_at);
    named_barrier_sync(MATH_BARRIER, MATH_THREADS);
    wait_for_previous_grid();
    lister.read(), lister.mark();
    named_barrier_sync(MATH_BARRIER, MATH_THREADS);
    lister.list();
}

// By all threads.
template <Form FORM>
DEVICE void await_ids(const Job &job, const Panel<FORM> &panel, Picked &picked) {
    const int pick = panel.l + threadIdx.x, *id = job.picks.address(pick);
    pin(id);
    wait_for_previous_grid();
    if (threadIdx.x < panel.matrices())
        picked.matrices[threadIdx.x] = job.picks.checked_expert(pick, id);
    __syncwarp();
    named_barrier_sync(ROUTED_BARRIER, THREADS);
}

// By the arithmetic threads. The next kernel reads whole chunks of the outputs, and counts
// arrivals.
DEVICE void clear_for_next(const Job &job, const Picked &picked) {
    if (threadIdx.x < MATH_WARPS) job.arrivals[blockIdx.x * MATH_WARPS + threadIdx.x] = 0;
    const uint32_t lane = threadIdx.x % WARP_SIZE, octet = job.y.columns / OCTET + lane;
    if (lane >= job.padding_octets) return;
    const uint64_t at = uint64_t{Order(job.y.next).place_of(octet)} * PIECE_BYTES +
                        uint64_t{octet * OCTET >> job.box_shift} * job.box_gap;
#pragma unroll 1
    for (int l = blockIdx.x; l < picked.count; l += gridDim.x)
#pragma unroll 1
        for (int token = threadIdx.x / WARP_SIZE; token < __popcll(picked.takers[l]);
             token += MATH_WARPS)
            *reinterpret_cast<uint4 *>(token_row(job.y.out, l, token) + at) = {};
}

DEVICE bool keeps_x(const Job &job) { return job.shared_x && job.cut.steps == 1; }

// Chips without wgmma may lack the room for 16 tokens, so there each 8 take a slot of x's ring.
constexpr bool X_IN_OCTETS = !HAS_WGMMA;

// ---- The feeding warps ----

template <class Panel, class Filler>
DEVICE void feed_weights(const Job &job, Panel panel, Filler filler) {
    const Cut &cut = job.cut;
    const int strip_rows = job.y.tile_columns() << cut.tile_shift();
    int filled = MAY_START_EARLY && job.early ? 0 : MAX_SLOTS;
    if (!job.early) await_inputs(job);
#pragma unroll 1
    for (; !panel.done(); panel.advance())
#pragma unroll 1
        for (int chunk = panel.first_chunk(); chunk < panel.end_chunk(); chunk += job.cut.parts()) {
            int l = panel.l, strip = panel.strip, matrix = panel.matrix(l);
#pragma unroll 1
            for (int left = panel.strips; left > 0; left--, strip++) {
                if (strip == cut.strips) strip = 0, matrix = panel.matrix(++l);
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

template <class Panel, class Filler>
DEVICE void feed_tokens(const Job &job, Panel panel, Filler filler) {
    const Cut &cut = job.cut;
    await_inputs(job);
    if (job.holds_next) start_next_grid();
#pragma unroll 1
    for (; !panel.done(); panel.advance()) {
#pragma unroll 1
        for (int chunk = panel.first_chunk(); chunk < panel.end_chunk(); chunk += job.cut.parts()) {
            if (X_IN_OCTETS && cut.slice > OCTET)
                filler.fill({panel.l, panel.first_token() + OCTET, chunk});
            const uint32_t slot = filler.ring.next_empty();
            auto boxes = panel.boxes();
#pragma unroll 1
            for (int number = 0; boxes; boxes &= boxes - 1, number++)
                filler.add({panel.l, panel.first_token() + __ffsll(boxes) - 1, chunk}, slot,
                           number);
            filler.close();
        }
        if (keeps_x(job)) return;
    }
}

// ---- The arithmetic warps ----

template <class Half, Format FORMAT, bool NVFP4_X, int GROUPS, Form FORM> class Multiplier {
    using W = Quarter<Half, FORMAT>;
    static constexpr int OCTETS = W::OCTETS, SLOT_GROUPS = X_IN_OCTETS ? 1 : GROUPS;

  public:
    static constexpr float GAIN = W::GAIN * (NVFP4_X ? NVFP4_GAIN : 1);
    // Whether registers are left for a Finisher while it multiplies.
    static constexpr bool HAS_ROOM =
        FORM == Form::SHARING && HAS_WGMMA ? !NVFP4_X : HAS_WGMMA || GROUPS * OCTETS <= 8;

    DEVICE Multiplier(const Job &job, Control &control, int warp)
        : job(job), control(control),
          w_ring(job.cut.w_ring, control.w_barriers, reinterpret_cast<char *>(&control)),
          x_ring(job.cut.x_ring, control.x_barriers, reinterpret_cast<char *>(&control)),
          warp(warp), part(warp & (job.cut.parts() - 1)),
          w_place(W::place(job.w, part, warp >> job.cut.part_shift)) {
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int group = 0; group < SLOT_GROUPS; group++) {
            const int token = min(group * OCTET + g, job.cut.slice - 1);
            if constexpr (NVFP4_X)
                x_places[group] = Row<Half, FORMAT>::place(job.x, part, token);
            else if constexpr (FORM == Form::LISTED)
                x_places[group] = {
                    job.x.values.box.offset(part, 0, t * OCTETS * PIECE_BYTES, token)};
            else
                x_places[group] = {job.x.values.box.offset(part, token, t * OCTETS * PIECE_BYTES)};
            x_places[group].values = kept(x_places[group].values);
        }
        norm_place = job.x.more.box.offset(part, 0, t * OCTETS * PIECE_BYTES);
        first_entry = kept(shared_address(&control) + job.cut.sums_at + sums::entry(t, warp, g));
    }

    DEVICE void multiply_panel(const Panel<FORM> &panel, bool has_x) {
        float squares[GROUPS] = {};
        const int strips = panel.strips, strip_sums = panel.strip_sums();
        const uint32_t end = keep(first_entry + strips * strip_sums);
        const int chunks = panel.end_chunk() - panel.first_chunk();
        const int tokens = FORM == Form::LISTED ? panel.tokens() : job.cut.slice,
                  tokens_from_mine = keep(tokens - 2 * (threadIdx.x % 4));
        int chunk = part;
#pragma unroll 1
        for (; chunk < chunks; chunk += job.cut.parts()) {
            if (!has_x) take_x(squares);
            uint32_t entry = first_entry;
            bool releases_x = !has_x && threadIdx.x % WARP_SIZE == 0;
#pragma unroll 1
            do {
                multiply_strip(W(w_ring.next_full(), w_place), entry, chunk < job.cut.parts(),
                               tokens_from_mine);
                w_ring.release();
                x_ring.empty().arrive_if(releases_x);
                releases_x = false;
            } while ((entry += strip_sums) != end);
            if (!has_x) x_ring.advance();
        }
        if (chunk - part < chunks) skip_step(strips, has_x);
        if (NVFP4_X || !job.norm.dtype || has_x) return;
        const int g = threadIdx.x % WARP_SIZE / 4, t = threadIdx.x % 4;
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
            if (t == g / 2)
                control.squares[4 * group + t][warp][g % 2] = warp == part ? squares[group] : 0;
    }

  private:
    static DEVICE uint32_t keep(uint32_t value) {
        return FORM == Form::SHARING || !HAS_ROOM ? value : kept(value);
    }

    // The last step may have no chunk for this warp.
    DEVICE void skip_step(int strips, bool has_x) {
#pragma unroll
        for (int i = 0; i < GROUPS / SLOT_GROUPS; i++)
            if (!has_x) x_ring.next_full(), __syncwarp(), x_ring.release();
#pragma unroll 1
        for (int strip = 0; strip < strips; strip++)
            w_ring.next_full(), __syncwarp(), w_ring.release();
    }

    DEVICE void take_x(float (&squares)[GROUPS]) {
#pragma unroll
        for (int first = GROUPS - SLOT_GROUPS; first >= 0; first -= SLOT_GROUPS) {
            const uint32_t slot = x_ring.next_full();
#pragma unroll
            for (int group = first; group < first + SLOT_GROUPS; group++)
                if constexpr (NVFP4_X) {
                    const Row<Half, FORMAT> row(slot, x_places[group - first]);
#pragma unroll
                    for (int i = 0; i < OCTETS; i++) x[group][i] = row.widen(i);
                } else {
#pragma unroll
                    for (int i = 0; i < OCTETS; i++)
                        x[group][i] = load_shared_16((slot + x_places[group - first].values) ^
                                                     i * PIECE_BYTES);
                }
            if (!NVFP4_X && job.norm.dtype) normalize(slot, first, squares);
            if (first) fence_async_proxy(), __syncwarp(), x_ring.release();
            if constexpr (FORMAT == Format::NVFP4 && !NVFP4_X && SHIFTS_E2M1<Half>)
#pragma unroll
                for (int i = first * OCTETS; i < (first + SLOT_GROUPS) * OCTETS; i++)
                    x[i / OCTETS][i % OCTETS] = pair_as_e2m1(x[i / OCTETS][i % OCTETS]);
        }
    }

    // The groups of one slot.
    DEVICE void normalize(uint32_t slot, int first, float (&squares)[GROUPS]) {
        const auto for_each_group = [&](auto use) {
#pragma unroll
            for (int group = first; group < first + SLOT_GROUPS; group++) use(group);
        };
        const auto add_squares = [&](int group) {
            squares[group] += sum_of_squares<Half>(x[group]);
        };
        if (job.norm.in_pairs) {
            for_each_group(add_squares);
#pragma unroll
            for (int i = 0; i < OCTETS; i++) {
                const uint4 weights = load_shared_16(slot + (norm_place ^ i * PIECE_BYTES));
                for_each_group([&](int group) {
                    x[group][i] = job.norm.weigh_pairs<Half>(x[group][i], weights);
                });
            }
        } else {
            for_each_group(add_squares);
            const int pieces = job.norm.dtype == DCD_F32 ? 2 : 1;
#pragma unroll
            for (int i = 0; i < OCTETS; i++) {
                const uint32_t at = job.x.more.box.offset(
                    part, 0, (threadIdx.x % 4 * OCTETS + i) * pieces * PIECE_BYTES);
                const uint4 low = load_shared_16(slot + at),
                            high = load_shared_16(slot + (at ^ PIECE_BYTES));
                for_each_group(
                    [&](int group) { x[group][i] = job.norm.weigh<Half>(x[group][i], low, high); });
            }
        }
    }

    // The store depends on all the loads from both rings, whose slots may then be released.
    DEVICE void multiply_strip(const W &weights, uint32_t entry, bool first, int tokens_from_mine) {
        constexpr int GROUP_BYTES = 4 * sums::PAIR_BYTES;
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
    RowPlace x_places[SLOT_GROUPS];
    uint32_t norm_place, first_entry;
    uint4 x[GROUPS][OCTETS];
};

// At the end of a panel a thread finishes rows g and g + 8 for a pair of tokens, in every few
// tiles.
template <Form FORM> class Finisher {
    using Panel = few::Panel<FORM>;

  public:
    DEVICE Finisher(const Job &job, Control &control, const Panel &panel)
        : job(job), control(control), panel(panel), tile(threadIdx.x / 8 >> panel.pair_shift()) {
        if (tile < tiles() && 2 * pair() < panel.tokens()) aim();
    }

    // A thread fetches those of two rows, for whoever finishes them.
    DEVICE void load_factors() {
        const bool fetches = threadIdx.x / 8 < tiles();
        factors_to =
            kept(fetches ? address(job.cut.factors_at) + threadIdx.x * sizeof(Factors) : 0);
        if (!fetches || !(job.y.alpha.data || job.y.bias.data)) return;
        const Place at = locate(threadIdx.x / 8);
        const int matrix = panel.matrix(at.l);
        if (matrix >= 0 && at.column < job.y.columns)
            factors = gemv::load_factors(job.y, matrix, at.column);
    }
    // With a barrier between this and `finish`.
    DEVICE void share_factors() const { store_shared_16_if(factors_to, factors_to, factors); }

    DEVICE void load_residual() {
        outlet.load_residual(job.y, place.l, first_token(), place.column);
    }

    DEVICE void finish(float gain) {
        if constexpr (Panel::PAIRS)
            if (panel.is_paired()) cluster_wait();
        if (!entry) return;
        const float2 scales = job.norm.dtype ? inverse_rms(pair(), gain) : float2{gain, gain};
#pragma unroll 1
        for (int letter = threadIdx.x;; letter += MATH_THREADS) {
            float4 total = sums::total(entry, parts);
            const float4 own = sums::load(address(job.cut.factors_at) +
                                          (tile * 8 + threadIdx.x % 8) * sizeof(Factors));
            if constexpr (Panel::PAIRS)
                if (panel.is_paired()) exchange(total, letter);
            outlet.store(job.y, total, parts ? scales : float2{}, own);
            tile += PANEL_TILES >> panel.pair_shift();
            if (tile >= tiles()) return;
            aim(), load_residual();
        }
    }

  private:
    struct Place {
        int l;
        uint32_t column;
    };

    DEVICE uint32_t address(int at) const { return shared_address(&control) + at; }
    DEVICE int tiles() const { return panel.strips << job.cut.tile_shift(); }
    DEVICE int pair() const { return threadIdx.x / 8 & ((1 << panel.pair_shift()) - 1); }
    DEVICE int first_token() const { return panel.first_token() + 2 * pair(); }

    DEVICE Place locate(int of_panel) const {
        const int shift = job.cut.tile_shift();
        const int2 at = panel.locate(of_panel >> shift);
        const uint32_t of_matrix = (uint32_t(at.y) << shift) + (of_panel & ((1 << shift) - 1));
        return {at.x, of_matrix * job.y.tile_columns() + threadIdx.x % 8};
    }

    DEVICE void aim() {
        place = locate(tile);
        entry = address(job.cut.sums_at) + (tile >> job.cut.tile_shift()) * panel.strip_sums() +
                sums::entry(pair(), (tile << job.cut.part_shift) % MATH_WARPS, threadIdx.x % 8);
        parts =
            Panel::LISTED || panel.matrix(place.l) >= 0 ? min(job.cut.parts(), job.cut.chunks) : 0;
        const bool stores = place.column < uint32_t(job.y.columns) && !panel.sends();
        outlet.aim(job.y, place.l, first_token(), place.column,
                   stores ? panel.tokens() - 2 * pair() : 0,
                   Panel::LISTED ? uint64_t{place.column >> job.box_shift} * job.box_gap : 0);
    }

    DEVICE void exchange(float4 &total, int letter) const {
        const float4 *inbox =
            reinterpret_cast<const float4 *>(reinterpret_cast<char *>(&control) + job.cut.inbox_at);
        if (panel.sends())
            return store_async(address_in_block(inbox + letter, 0), total,
                               address_in_block(&control.inbox_full, 0));
        control.inbox_full.wait(0);
        total = sums::plus(total, inbox[letter]);
    }

    DEVICE float2 inverse_rms(int pair, float gain) const {
        const float4 *twos = reinterpret_cast<const float4 *>(control.squares[pair]);
        const float4 a = twos[0], b = twos[1], c = twos[2], d = twos[3];
        return {
            gain * job.norm.inverse_rms(((a.x + a.z) + (b.x + b.z)) + ((c.x + c.z) + (d.x + d.z))),
            gain * job.norm.inverse_rms(((a.y + a.w) + (b.y + b.w)) + ((c.y + c.w) + (d.y + d.w)))};
    }

    const Job &job;
    Control &control;
    const Panel &panel;
    int tile;
    Place place = {};
    uint32_t entry = 0, factors_to = 0; // each 0 if the thread has no such work
    int parts = 0;                      // none if its outputs are zeros
    Factors factors = {1, 1, 0, 0};
    Outlet outlet;
};

template <class Multiplier, Form FORM>
DEVICE void multiply_block(const Job &job, Multiplier multiplier, Panel<FORM> panel,
                           Control &control) {
#pragma unroll 1
    for (bool first = true; !panel.done(); first = false) {
        const auto finish = [&](Finisher<FORM> &finisher) {
            named_barrier_sync(MATH_BARRIER, MATH_THREADS);
            finisher.finish(Multiplier::GAIN);
        };
        Finisher<FORM> finisher(job, control, panel);
        if (first && !job.early) await_inputs(job);
        finisher.load_factors();
        if (first && job.early) await_inputs(job);
        Multiplier::HAS_ROOM ? finisher.load_residual() : finisher.share_factors();
        multiplier.multiply_panel(panel, FORM != Form::LISTED && !first && keeps_x(job));
        if constexpr (Multiplier::HAS_ROOM) {
            finisher.share_factors(), finish(finisher);
        } else {
            Finisher<FORM> afresh(job, control, panel);
            afresh.load_residual(), finish(afresh);
        }
        panel.advance();
        if (!panel.done()) named_barrier_sync(MATH_BARRIER, MATH_THREADS);
    }
}

// Of a pair of blocks, which has one panel. A letter is what a thread finishes at a time.
DEVICE void open_inbox(int strips, int tokens, Mbarrier &full) {
    if (threadIdx.x == 0) {
        full.init(1);
        full.arrive_expecting(strips * TILE_ROWS / 2 * divide_up(tokens, 2) * sizeof(float4));
        fence_mbarrier_init();
    }
    __syncwarp();
    cluster_arrive_relaxed();
}

// GROUPS is a slice's tokens / 8, rounded up.
template <class Half, Format FORMAT, bool NVFP4_X, int GROUPS, Form FORM>
__global__ void __launch_bounds__(THREADS, FORM == Form::SHARING && HAS_WGMMA ? 2 : 1)
    multiply_few(const __grid_constant__ Job job) {
    constexpr bool LISTED = FORM == Form::LISTED;
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    Picked &picked = control.picked();
    const int warp = warp_number();
    if (!job.holds_next) start_next_grid();
    if (warp == W_WARP) job.w.prefetch_maps(), prepare_ring(control.w_barriers, job.w.arrivals());
    if (warp == X_WARP) job.x.prefetch_maps(), prepare_ring(control.x_barriers, job.x.arrivals());
    if (LISTED && warp == X_WARP && job.norm.dtype) prefetch_rows(job.x.more);
    if (LISTED && warp < MATH_WARPS) list_groups(job, picked, shared);
    if (LISTED) __syncthreads();
    const Panel<FORM> panel(job, picked);
    if constexpr (!LISTED) {
        __syncthreads();
        if (panel.done()) return wait_for_previous_grid();
        if constexpr (Panel<FORM>::PAIRS)
            if (panel.is_paired()) open_inbox(panel.strips, panel.tokens(), control.inbox_full);
        if (job.routing == Routing::IDS) await_ids(job, panel, picked);
    }
    if (warp < MATH_WARPS) {
        if (warp == MATH_WARPS - 1 && job.shared_x && !job.early && job.cut.steps > 2)
            prefetch_rows(job.x.values);
        if (LISTED) clear_for_next(job, picked);
        multiply_block(job, Multiplier<Half, FORMAT, NVFP4_X, GROUPS, FORM>(job, control, warp),
                       panel, control);
        return wait_for_previous_grid(); // so that the kernels of a stream end in order
    }
    if (warp == W_WARP)
        return with_filler<Axes::CHUNKS>(job.w, Slots(job.cut.w_ring, control.w_barriers, shared),
                                         evict_first_policy(),
                                         [&](auto filler) { feed_weights(job, panel, filler); });
    if (!LISTED && job.norm.dtype) prefetch_rows(job.x.more);
    with_filler<NVFP4_X ? Axes::CHUNKS : Axes::LINES>(
        job.x, Slots(job.cut.x_ring, control.x_barriers, shared), NO_POLICY,
        [&](auto filler) { feed_tokens(job, panel, filler); });
}

} // namespace gemv::few

#endif
