// The second half of experts for a few tokens: the down projections and their weighted sum.
//
// It is one long product. A block takes a tile of the outputs, and walks over that tile's chunks
// for every group (picks.cuh), eight at a time. A slot has a box of weights for each group in it,
// and the other ring has the first half's outputs that go with each box. A group's tokens are the
// columns of mma, and a warp adds each column to its own sums of that token, in shared memory.
//
// Where whole tiles would leave SMs idle, each block takes an equal run of all tiles' slots
// instead.
//
// The first half lets this kernel start only once the picks are there. So it lists the groups and
// fills its ring of weights while that half's last blocks still work.
#ifndef DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH
#define DECODED_KERNELS_CUDA_EXPERTS_DOWN_CUH

#include "kernels/cuda/gemv/few.cuh"
#include "kernels/cuda/parts/copies.cuh"

namespace gemv::down {

// A slot has up to eight boxes, and one warp would take longer over them than the memory does.
constexpr int CREW = 2, THREADS = threads_with(CREW);

struct Cut {
    int box_shift; // a box has 2^box_shift chunks, and a row a whole number of boxes
    int row_boxes;
    int step_groups, step_boxes;         // how far a slot reaches
    int group_shift, seats, most_groups; // a group has at most `seats` tokens
    // The first half's outputs are [group][box][seat][values], in the order of w's format. A slot
    // of their ring is a run of those boxes.
    int x_pitch, x_box_bytes;
    int split_slots; // blocks share tiles that have so many slots or more; 0: never
    RingShape w_ring, x_ring;
    int seats_at, alphas_at, sums_at, shared_bytes, blocks;
};

struct Job {
    Feed w;
    Cut cut;
    const char *hidden;
    int tokens, tiles;
    Outputs y;
    Picks picks;
    float4 *partials; // [block][its first tile or a later one][thread]
    int *arrivals;    // [block][warp], which the first half has cleared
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
template <int GROUPS> DEVICE void list_groups(const Job &job, Picked &picked, char *shared) {
    Seats<GROUPS> *seats = reinterpret_cast<Seats<GROUPS> *>(shared + job.cut.seats_at);
    Lister lister(job.picks, job.cut.group_shift, picked, shared + job.cut.sums_at);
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

// Walks over the block's tiles, or its pieces of them. Every warp has its own.
class Piece {
  public:
    int tile = blockIdx.x, first = 0, slots; // the last two count slots

    // Where tiles are shared, every run has `each` slots, and the first `extra` have one more.
    DEVICE Piece(const Job &job, int groups)
        : job(job),
          of_tile(
              max(divide_up<uint32_t>(groups * job.cut.row_boxes << job.cut.box_shift, MATH_WARPS),
                  1)) {
        slots = of_tile;
        if (!job.cut.split_slots || of_tile < job.cut.split_slots) return;
        const uint32_t all = job.tiles * of_tile;
        each = all / gridDim.x, extra = all % gridDim.x;
        left = each + (blockIdx.x < extra);
        tile = left ? start_of(blockIdx.x) / of_tile : job.tiles;
        first = start_of(blockIdx.x) - tile * of_tile;
        slots = min(of_tile - first, left);
    }

    DEVICE bool done() const { return tile >= job.tiles; }
    DEVICE bool whole() const { return slots == of_tile; }
    DEVICE void advance() {
        if (!left) return void(tile += gridDim.x);
        left -= slots, first = 0;
        slots = min(of_tile, left), tile = left ? tile + 1 : job.tiles;
    }

    // Before it advances.
    DEVICE bool may_share() const { return left; }
    DEVICE int last_tile() const { return tile + (first + left - 1) / of_tile; }

    // The first and the last block that have some of a tile, and whether one has an earlier tile
    // too.
    DEVICE int2 sharers(int of) const {
        return {owner(of * of_tile), owner((of + 1) * of_tile - 1)};
    }
    DEVICE bool began_before(int block, int of) const { return start_of(block) < of * of_tile; }

  private:
    DEVICE int owner(uint32_t slot) const {
        return slot < extra * (each + 1) ? slot / (each + 1) : (slot - extra) / each;
    }
    DEVICE uint32_t start_of(uint32_t block) const { return block * each + min(block, extra); }

    const Job &job;
    uint32_t of_tile, each = 0, extra = 0, left = 0;
};

// Follows one box of a slot, from slot to slot of a piece.
struct Cursor {
    int group, box;

    DEVICE Cursor(const Cut &cut, const Piece &piece, int box_of_slot) {
        const uint32_t number = (piece.first * MATH_WARPS >> cut.box_shift) + box_of_slot;
        group = number / cut.row_boxes, box = number % cut.row_boxes;
    }
    DEVICE void advance(const Cut &cut) {
        box += cut.step_boxes, group += cut.step_groups;
        if (box >= cut.row_boxes) box -= cut.row_boxes, group++;
    }
};

template <class Filler>
DEVICE void feed_weights(const Job &job, const Picked &picked, Filler filler) {
    const int count = picked.count;
#pragma unroll 1
    for (Piece piece(job, count); !piece.done(); piece.advance()) {
        Cursor at(job.cut, piece, filler.team.number);
#pragma unroll 1
        for (int left = piece.slots; left > 0; left--, at.advance(job.cut))
            filler.fill({at.group < count ? picked.matrices[at.group] : -1, piece.tile * TILE_ROWS,
                         at.box << job.cut.box_shift});
    }
}

// The boxes go with those of the weights, and have the same teams.
DEVICE void feed_tokens(const Job &job, const Picked &picked, Slots ring) {
    const Cut &cut = job.cut;
    const int count = picked.count;
    const Team<CREW> team(job.w.box_shift);
    if (HAS_BULK_COPIES && team.lane) return;
    Piece piece(job, count);
    wait_for_previous_grid();
#pragma unroll 1
    for (; !piece.done(); piece.advance()) {
        Cursor at(cut, piece, team.number);
#pragma unroll 1
        for (int left = piece.slots; left > 0; left--, at.advance(cut), ring.advance()) {
            const char *from =
                job.hidden + int64_t{at.group * cut.row_boxes + at.box} * cut.x_box_bytes;
            const int bytes =
                at.group < count ? __popcll(picked.takers[at.group]) * cut.x_pitch : 0;
            const uint32_t to = ring.next_empty() + team.number * cut.x_box_bytes;
            if constexpr (!HAS_BULK_COPIES) {
#pragma unroll 2
                for (int i = team.lane * PIECE_BYTES; i < bytes; i += team.lanes * PIECE_BYTES)
                    async_copy<PIECE_BYTES>(to + i, from + i);
                ring.full().await_async_copies(), ring.full().arrive();
            } else {
                ring.full().arrive_expecting(bytes);
                if (bytes) bulk_copy(__cvta_shared_to_generic(to), from, bytes, ring.full());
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
        alphas = kept(start + job.cut.alphas_at + g * sizeof(float2));
        shares = kept(start + job.cut.seats_at + t * sizeof(float2));
        tokens = kept(start + job.cut.seats_at + offsetof(Seats<GROUPS>, tokens) + 2 * t);
        own_seat = kept(start + job.cut.seats_at + offsetof(Seats<GROUPS>, tokens) + g);
        sums =
            kept(start + job.cut.sums_at + warp * job.tokens * sizeof(Rows) + g * sizeof(float2));
    }

    // A warp with no cell in a slot multiplies whatever lies there, for nobody.
    DEVICE void multiply(const Piece &piece) {
        const int count = picked.count;
        Cursor at(job.cut, piece, box_of_slot);
#pragma unroll 1
        for (int left = piece.slots; left > 0; left--, at.advance(job.cut))
            multiply_box(min(at.group, count));
    }

  private:
    DEVICE void multiply_box(int group) {
        // One branch, seldom taken, is much quicker than two.
        const bool w_full = w_ring.is_full(), x_full = x_ring.is_full();
        if (!w_full | !x_full) w_ring.next_full(), x_ring.next_full();
        const W weights(w_ring.address(), w_place);
        // Empty seats keep what they held, which spares most of the loads' passes.
        bool taken[GROUPS];
#pragma unroll
        for (int i = 0; i < GROUPS; i++)
            taken[i] =
                load_shared_1(own_seat + group * sizeof(Seats<GROUPS>) + i * OCTET) != NOBODY;
#pragma unroll
        for (int i = 0; i < GROUPS * W::OCTETS; i++)
            load_shared_16_if(taken[i % GROUPS], x[i % GROUPS][i / GROUPS],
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

    const Job &job;
    const Picked &picked;
    Slots w_ring, x_ring;
    int chunk, box_of_slot;
    typename W::Place w_place;
    uint32_t x_places[GROUPS], alphas, shares, tokens, own_seat, sums;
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

// A thread finishes rows g and g + 8 of a tile, for two tokens.
class Finisher {
  public:
    DEVICE Finisher(const Job &job, int tile) : job(job), row(tile * TILE_ROWS + threadIdx.x % 8) {
        outlet.aim(job.y, 0, token(), row, job.tokens - token());
    }
    static DEVICE int token() { return threadIdx.x / 8 * 2; }

    DEVICE void load_residual() { outlet.load_residual(job.y, 0, token(), row); }
    DEVICE void store(float4 sum, float gain) const {
        outlet.store(job.y, sum, {gain, gain}, {1, 1, 0, 0});
    }

  private:
    const Job &job;
    int row;
    Outlet outlet;
};

DEVICE float4 *partial(const Job &job, int block, bool later) {
    return job.partials + (2 * block + later) * MATH_THREADS + threadIdx.x;
}

// A run's first and last tile may be shared, and the warp that comes last adds up their parts in
// order. That takes three trips to the L2, so it is left to the end, and lanes 0 and 1 make them
// for both tiles at once.
DEVICE void finish_shared_tiles(const Job &job, const Piece &start, float gain) {
    const int lane = threadIdx.x % WARP_SIZE, own = lane ? start.last_tile() : start.tile;
    __threadfence();
    const int2 sharers = start.sharers(own);
    __syncwarp();
    const int others = lane < 1 + (own != start.tile) ? sharers.y - sharers.x : 0;
    int *arrivals = job.arrivals + sharers.x * MATH_WARPS + threadIdx.x / WARP_SIZE;
    uint32_t ours = __ballot_sync(ALL_LANES, others && atomicAdd(arrivals, 1) == others);
    if (ours) __threadfence();
#pragma unroll 1
    for (; ours; ours &= ours - 1) {
        const int from = __ffs(ours) - 1, tile = lane_read(own, from);
        const int first = lane_read(sharers.x, from), last = lane_read(sharers.y, from);
        Finisher finisher(job, tile);
        finisher.load_residual();
        float4 sum = __ldcg(partial(job, first, start.began_before(first, tile)));
#pragma unroll 2
        for (int block = first + 1; block <= last; block++)
            sum = sums::plus(sum, __ldcg(partial(job, block, false)));
        finisher.store(sum, gain);
    }
}

template <Format FORMAT, int GROUPS>
__global__ void __launch_bounds__(THREADS, 1) sum_experts(const __grid_constant__ Job job) {
    using W = Quarter<__nv_bfloat16, FORMAT>;
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    Control &control = *reinterpret_cast<Control *>(shared);
    const int warp = warp_number<CREW>();
    start_next_grid();
    if (warp == few::W_WARP) {
        job.w.prefetch_maps(), prepare_ring<CREW>(control.w_barriers, job.w.arrivals(CREW));
        named_barrier_any(few::ROUTED_BARRIER, THREADS, false);
        return with_filler<Axes::CHUNKS, CREW>(
            job.w, Slots(job.cut.w_ring, control.w_barriers, shared), evict_first_policy(),
            [&](auto filler) { feed_weights(job, control.picked, filler); });
    }
    if (warp == few::X_WARP) {
        prepare_ring<CREW>(control.x_barriers,
                           HAS_BULK_COPIES ? 1 << job.w.box_shift : CREW * WARP_SIZE);
        named_barrier_any(few::ROUTED_BARRIER, THREADS, false);
        return feed_tokens(job, control.picked, Slots(job.cut.x_ring, control.x_barriers, shared));
    }

    list_groups<GROUPS>(job, control.picked, shared);
    Multiplier<W, GROUPS> multiplier(job, control, shared, warp);
    Rows *sums = reinterpret_cast<Rows *>(shared + job.cut.sums_at);
    const int g = threadIdx.x % 8, token = Finisher::token(), last_token = job.tokens - 1;
    const bool finishes = warp * OCTET <= last_token;
    const Piece start(job, control.picked.count);
    bool first = true;
#pragma unroll 1
    for (Piece piece = start; !piece.done(); piece.advance(), first = false) {
        Finisher finisher(job, piece.tile);
        if (first || job.y.alpha.stride[1])
            load_alphas(job, control.picked, piece.tile,
                        reinterpret_cast<Rows *>(shared + job.cut.alphas_at));
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        for (int i = threadIdx.x % WARP_SIZE; i < job.tokens * 4; i += WARP_SIZE)
            reinterpret_cast<float4 *>(sums + warp * job.tokens)[i] = {};
        __syncwarp();
        wait_for_previous_grid();
        finisher.load_residual();
        multiplier.multiply(piece);
        named_barrier_sync(few::MATH_BARRIER, MATH_THREADS);
        if (!finishes) continue;
        const float2 even = total(job, sums, min(token, last_token), g),
                     odd = total(job, sums, min(token + 1, last_token), g);
        const float4 sum = {even.x, odd.x, even.y, odd.y};
        if (piece.whole())
            finisher.store(sum, W::GAIN);
        else
            __stcg(partial(job, blockIdx.x, !first), sum);
    }
    if (finishes && start.may_share()) finish_shared_tiles(job, start, W::GAIN);
    wait_for_previous_grid();
}

} // namespace gemv::down

#endif
