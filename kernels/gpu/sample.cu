// sample, in two launches; sample_row.cuh says what chunks and groups are.
//
// A draw is the token whose logit is highest once Gumbel noise is added, so it needs no sorting and
// no running sum. A block for each chunk finds its best, and then a block for each row joins
// them. For a row with filters, the first also note each group's highest logit and score. The
// second then reads again only the groups that can matter:
//
//   top_k   usually leaves so few that the block sorts them. If not, it is a floor under the
//   logits,
//           found by counting. min_p is a floor too.
//   top_p   is put to the best token above the floor: if the tokens above it weigh too much, the
//           floor rises past it. The best that passes is the best of all that would.
#include "kernels/gpu/sample_groups.cuh"

namespace sample {

struct Call : sample_args {
    Notes *notes; // [rows, chunks]
    int chunks;
    uint64_t *fault;
    bool early; // what read_row reads may be read before the previous kernel has ended
};

DEVICE float peak_of(const Group &values) {
    float peak = -INFINITY;
#pragma unroll
    for (float value : values) peak = value > peak ? value : peak;
    return peak;
}

DEVICE Mass chunk_mass(const Group &values, float rate) {
    const float peak = block_max(peak_of(values));
    float sum = 0;
#pragma unroll
    for (float value : values) sum += weight_of(value, peak, rate);
    return {peak, block_sum(sum)};
}

DEVICE void summarise(const Row &row, Group &values, Notes &notes) {
    const int chunk = blockIdx.x;
    const sampling &settings = row.settings;
    Summary summary = {};
    if (settings.flags & SAMPLE_WANTS_TOP)
        notes.raw_peaks[threadIdx.x] = float_to_rank(peak_of(values));
    if (settings.flags & SAMPLE_WANTS_LOGPROB) summary.raw = chunk_mass(values, LOG2_E);
    row.adjust(chunk, values);
    const float peak = peak_of(values);
    const bool scores = settings.temperature > 0 && settings.top_k == 0;
    if (scores) {
#pragma unroll
        for (int i = 0; i < GROUP; i++)
            summary.best = max(summary.best, row.scored(values[i], token_in(chunk, i)));
    } else {
        int first = 0;
#pragma unroll
        for (int i = GROUP - 1; i >= 0; i--) first = values[i] == peak ? i : first;
        summary.best = candidate(peak, token_in(chunk, first));
    }
    if (is_filtered(&settings)) {
        notes.peaks[threadIdx.x] = float_to_rank(peak);
        notes.scores[threadIdx.x] = scores ? summary.best >> 32 : UINT32_MAX - 1;
    }
    if (settings.top_p > 0 && settings.top_k == 0)
        summary.adjusted = chunk_mass(values, LOG2_E / settings.temperature);
    summary.best = block_max(summary.best);
    if (threadIdx.x == 0) notes.summary = summary;
}

// The list holds the top k, and all that equal the k-th.
DEVICE uint64_t best_of_list(const Row &row, const Shortlist &list, int count) {
    __shared__ float weights[THREADS];
    const sampling &settings = row.settings;
    const int thread = threadIdx.x;
    if (count == 0) return 0;
    const uint64_t own = list.sorted[min(thread, count - 1)];
    const bool kept =
        thread < count && own >> 32 >= list.sorted[min(settings.top_k, count) - 1] >> 32;
    const float weight =
        weight_of(score_of(own), score_of(list.sorted[0]), LOG2_E / settings.temperature);
    weights[thread] = weight;
    const float total = block_sum(kept ? weight : 0);
    float above = 0;
    for (int i = 0; kept && i < thread; i++)
        above += list.sorted[i] >> 32 > own >> 32 ? weights[i] : 0;
    const bool passes =
        kept && weight >= settings.min_p && (settings.top_p == 0 || above < settings.top_p * total);
    return block_max(passes ? row.scored(score_of(own), token_of(own)) : 0);
}

// Without top_k, `best` is the best of the whole row.
DEVICE uint64_t best_of_filtered(const Groups<false> &groups, Shortlist &list, uint64_t best) {
    // A round halves the weight above the floor, on average, unless the logits change under it.
    constexpr int MOST_ROUNDS = 200;
    const Row &row = groups.row;
    const sampling &settings = row.settings;
    const float rate = LOG2_E / settings.temperature;
    uint32_t floor = LOWEST_FINITE;
    if (settings.top_k > 0) {
        const uint32_t bound = groups.floor_of_top(settings.top_k);
        const int count = groups.list(bound, list);
        if (count <= THREADS) return best_of_list(row, list, count);
        floor = kth_largest(settings.top_k, [&](auto visit) {
            groups.each(bound, [&](float z, int) { visit(float_to_rank(z)); });
        });
    }

    const float top = rank_to_float(block_max(groups.own_peak()));
    const auto mass_above = [&](uint32_t floor) {
        float sum = 0;
        groups.each(floor, [&](float z, int) { sum += weight_of(z, top, rate); });
        return block_sum(sum);
    };
    float total = 0;
    if (settings.top_p > 0) total = settings.top_k > 0 ? mass_above(floor) : groups.mass(rate).sum;
    if (settings.min_p > 0)
        floor = max(floor, float_to_rank(fmaf(settings.temperature, logf(settings.min_p), top)));

#pragma unroll 1
    for (int round = 0; round < MOST_ROUNDS && outcome_of(best) >= 0; round++) {
        const int token = min(token_of(best), row.vocabulary - 1);
        const uint32_t rank = block_max(float_to_rank(row.adjusted(row.logits[token], token)));
        if (rank >= floor && (round > 0 || settings.top_k == 0)) {
            if (settings.top_p == 0 || mass_above(rank + 1) < settings.top_p * total) return best;
            floor = rank + 1;
        }
        best = best_above(groups, floor);
    }
    return candidate(INFINITY, 0);
}

// Thread i gets the i-th highest logit and its token, or 0.
DEVICE uint64_t rank_top(const Groups<true> &groups, Shortlist &list) {
    const uint32_t floor = groups.floor_of_top(SAMPLE_TOP_COUNT);
    const int count = groups.list(floor, list);
    if (count <= THREADS)
        return static_cast<int>(threadIdx.x) < count ? list.sorted[threadIdx.x] : 0;

    // Many are equal.
    uint64_t last = UINT64_MAX, next = last, own = 0;
#pragma unroll 1
    for (int place = 0; place < SAMPLE_TOP_COUNT && last > 0; place++) {
        if (next == last) {
            next = 0;
            groups.each(floor, [&](float logit, int token) {
                if (candidate(logit, token) < last) next = max(next, candidate(logit, token));
            });
        }
        last = block_max(next);
        if (static_cast<int>(threadIdx.x) == place) own = last;
    }
    return own;
}

template <class T> DEVICE void put(const operand &tensor, int row, int column, T value) {
    if (tensor.dtype) reinterpret_cast<T *>(tensor.data + row * tensor.stride[0])[column] = value;
}

DEVICE int choose(const Call &call, const Row &row, const Notes *notes, Shortlist &list) {
    uint64_t best = 0;
    for (int chunk = threadIdx.x; chunk < call.chunks; chunk += THREADS)
        best = max(best, notes[chunk].summary.best);
    best = block_max(best);
    if (outcome_of(best) >= 0 && is_filtered(&row.settings))
        best = best_of_filtered({row, notes, call.chunks}, list, best);
    const int token = outcome_of(best);
    if (token >= 0) return row.given >= 0 ? row.given : min(token, row.vocabulary - 1);
    if (call.strict) report_bad_index(call.fault, SAMPLE_TOKENS, blockIdx.y, token);
    return token;
}

DEVICE void finish(const Call &call, const Row &row, const Notes *notes) {
    __shared__ Shortlist list;
    const int index = blockIdx.y;
    const int token = row.failure ? row.failure : choose(call, row, notes, list);
    const uint32_t flags = token >= 0 ? row.settings.flags : 0;
    const Groups<true> raw = {row, notes, call.chunks};
    const Mass mass = flags & SAMPLE_WANTS_LOGPROB ? raw.mass(LOG2_E) : Mass{0, 1};
    const auto logprob = [&](float logit) { return logit - mass.peak - logf(mass.sum); };
    const uint64_t top = flags & SAMPLE_WANTS_TOP ? rank_top(raw, list) : 0;
    if (threadIdx.x < SAMPLE_TOP_COUNT) {
        put(call.top_tokens, index, threadIdx.x, top ? token_of(top) : -1);
        put(call.top_logprobs, index, threadIdx.x, top ? logprob(score_of(top)) : -INFINITY);
    }
    if (threadIdx.x > 0) return;
    put(call.tokens, 0, index, token);
    put(call.logprobs, 0, index, flags & SAMPLE_WANTS_LOGPROB ? logprob(row.logits[token]) : 0);
    if (row.slot < 0 || row.given >= 0) return;
    put(call.last_tokens, 0, row.slot, max(token, -1));
    if (row.counts && token >= 0) atomicAdd(&row.counts[token], 1);
}

// Grid: (chunks, rows). The next kernel starts once it may read the rows' settings.
static __global__ void __launch_bounds__(THREADS, blocks_per_sm(2, 1))
    summarise_chunks(const __grid_constant__ Call parameters) {
    __shared__ Row row;
    const Call &call = hold_parameters(parameters);
    const int index = blockIdx.y;
    if (!call.early) wait_for_previous_grid();
    start_next_grid();

    // Unless that is done already, the logits are on their way while thread 0 follows the slot to
    // its settings.
    Row plain = {};
    plain.logits =
        reinterpret_cast<const float *>(call.logits.data + index * call.logits.stride[0]);
    plain.vocabulary = load_index(call.slots, index) < 0 ? 0 : call.shape.vocabulary;
    uint64_t unreported = 0;
    if (call.early && threadIdx.x == 0) row = read_row(call, index, &unreported);
    wait_for_previous_grid();
    Group values;
    plain.load(blockIdx.x, values);
    if (!call.early && threadIdx.x == 0) row = read_row(call, index, &unreported);
    __syncthreads();
    if (!row.failure) summarise(row, values, call.notes[size_t{gridDim.x} * index + blockIdx.x]);
}

// Grid: (1, rows).
static __global__ void __launch_bounds__(THREADS, 1)
    finish_rows(const __grid_constant__ Call parameters) {
    __shared__ Row row;
    const Call &call = hold_parameters(parameters);
    start_next_grid();
    uint64_t fault = 0;
    if (threadIdx.x == 0) row = read_row(call, blockIdx.y, &fault);
    __syncthreads();
    wait_for_previous_grid();
    if (fault) *call.fault = fault;
    finish(call, row, call.notes + size_t{blockIdx.y} * call.chunks);
}

static dcd_code plan(const device_info *device, const op_shape *all, op_plan *plan,
                     dcd_error *error) {
    const sample_shape &shape = all->sample;
    plan->workspace_bytes = sizeof(Notes) * shape.batch * divide_up(shape.vocabulary, CHUNK);
    TRY(prepare_kernel(summarise_chunks, device, error, NEEDS_L1));
    return prepare_kernel(finish_rows, device, error, NEEDS_L1);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const sample_args &args = all->sample;
    const uint32_t read_first =
        1U << SAMPLE_SLOTS | 1U << SAMPLE_POSITIONS | bit_if(args.given.dtype, SAMPLE_GIVEN) |
        bit_if(args.settings.dtype, SAMPLE_SETTINGS) | bit_if(args.seeds.dtype, SAMPLE_SEEDS);
    const Call call = {args, static_cast<Notes *>(context->workspace),
                       divide_up(args.shape.vocabulary, CHUNK), context->fault,
                       are_constant(*context, read_first)};
    const auto start = [&](auto kernel, int across) {
        const dim3 grid(across, args.shape.batch);
        return launch_kernel(kernel, {grid, THREADS, 0, 1, true}, context->stream, error, call);
    };
    TRY(start(summarise_chunks, call.chunks));
    return start(finish_rows, 1);
}

} // namespace sample

PORTABLE_KERNEL(sample, sample::plan, sample::launch);
