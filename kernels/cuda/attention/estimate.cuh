// Choosing a call's kernel and grid when it is launched, from the cache rows that its index tensor
// can name. The estimates take all requests to be alike.
#ifndef DECODED_KERNELS_CUDA_ATTENTION_ESTIMATE_CUH
#define DECODED_KERNELS_CUDA_ATTENTION_ESTIMATE_CUH

#include "kernels/gpu/attention/plan.cuh"

namespace attention {
namespace {

// A table that is wide enough for a model's whole context says nothing about the lengths.
bool hides_lengths(const attention_args &args) {
    constexpr int WHOLE_CONTEXT = 1 << 17;
    return args.shape.addressing == KV_TABLE &&
           int64_t{args.index_entries} * args.cache.page_size > WHOLE_CONTEXT;
}

// A wrong guess costs least where there are few query rows.
int64_t likely_rows(const attention_args &args) {
    constexpr int USUAL_LENGTH = 1024, FEW_QUERY_ROWS = 32;
    const attention_shape &shape = args.shape;
    if (shape.addressing == KV_TOPK) return int64_t{shape.tokens} * args.index_entries;
    const int64_t rows = int64_t{args.index_entries} * args.cache.page_size;
    if (shape.addressing == KV_CSR) return rows;
    const bool guess = hides_lengths(args) && usual_rows(shape) <= FEW_QUERY_ROWS;
    return shape.batch * (guess ? USUAL_LENGTH : rows);
}

struct Load {
    Split split;
    int64_t passes, busy_teams;
    int64_t pieces, cache_rows; // of a block
    int64_t partials;           // query rows of pieces that are not whole, for each KV head
};

Load likely_load(const attention_args &args, const AttentionKernel &kernel, int processors) {
    const attention_shape &shape = args.shape;
    const Split split = choose_split(shape, kernel, processors);
    const int64_t passes = count_passes(shape, split), teams = split.teams;
    const int64_t lists = shape.addressing == KV_TOPK ? shape.tokens : shape.batch;
    const int64_t units = passes * divide_up(likely_rows(args), lists << split.unit_shift);
    const int64_t busy = std::min(teams, units);
    const bool cut = passes % teams != 0;
    return {split,
            passes,
            busy,
            divide_up(passes, teams) + (cut && teams % passes != 0),
            divide_up(units, teams) << split.unit_shift,
            cut ? busy * std::min(usual_rows(shape), split.team_rows) : 0};
}

// Puts the kernel in the choice's place if that is empty or its `time` is longer. If `evens`, it
// is also tried with so few teams that each has whole passes or just one piece.
template <class Time>
void take_if_quicker(Choice &choice, const attention_args &args, AttentionKernel kernel, bool evens,
                     Time time) {
    const auto weigh = [&] {
        if (!choice.attention.kernel ||
            time(args, kernel, choice.processors) < time(args, choice.attention, choice.processors))
            choice.attention = kernel;
    };
    weigh();
    if (!evens || hides_lengths(args)) return;
    const Split split = choose_split(args.shape, kernel, choice.processors);
    const int passes = count_passes(args.shape, split), teams = split.teams;
    kernel.most_teams =
        passes <= teams ? teams / passes * passes : divide_up(passes, divide_up(passes, teams));
    weigh();
}

} // namespace
} // namespace attention

#endif
