/* sample. An item is a row. Filters sort the row; the draw is the best score with Gumbel noise. */
#include "kernels/cpu/kernel.h"
#include "kernels/sampling.h"

#include <stdlib.h>

typedef struct sample_row {
    sampling settings;
    const float *logits, *bias; /* each table is NULL unless the row uses it */
    int32_t *counts;
    const uint32_t *mask;
    uint64_t key;
    int32_t vocabulary, slot, given;
    uint64_t *candidates; /* room for the whole row */
} sample_row;

static int32_t fail_row(const cpu_call *call, int tensor, int64_t index, int32_t value) {
    if (call->args.sample.strict) report_index(call, tensor, index, value);
    return tensor == SAMPLE_TOKENS ? value : SAMPLE_BAD_ROW;
}

/* 0, or what the row gets for a token. */
static int32_t read_row(const cpu_call *call, int64_t index, sample_row *row) {
    const sample_args *args = &call->args.sample;
    const int32_t slot = read_index(&args->slots, index, 0);
    *row = (sample_row){.logits = (const float *)address(&args->logits, index, 0),
                        .vocabulary = args->shape.vocabulary,
                        .slot = -1,
                        .given = present(&args->given) ? read_index(&args->given, index, 0) : -1,
                        .candidates = (uint64_t *)call->workspace + index * args->shape.vocabulary};
    if (slot < 0) return SAMPLE_SKIPPED;
    if (slot >= args->slot_count) return fail_row(call, SAMPLE_SLOTS, index, slot);
    if (row->given >= row->vocabulary) return fail_row(call, SAMPLE_GIVEN, index, row->given);
    row->slot = slot;

    float numbers[SAMPLE_SETTING_COUNT] = {0};
    for (int i = 0; present(&args->settings) && i < SAMPLE_SETTING_COUNT; i++)
        numbers[i] = bits_to_float(read_index(&args->settings, slot, i));
    const int bad = find_bad_setting(args, numbers);
    if (bad >= 0) return fail_row(call, SAMPLE_SETTINGS, index, bad);

    const sampling *s = &row->settings;
    row->settings = read_sampling(numbers, row->vocabulary, row->given >= 0);
    if (s->temperature > 0)
        row->key = draw_bits((uint64_t)read_index(&args->seeds, slot, 1) << 32 |
                                 (uint32_t)read_index(&args->seeds, slot, 0),
                             (uint32_t)read_index(&args->positions, index, 0));
    if (s->penalised) row->counts = (int32_t *)address(&args->counts, slot, 0);
    if (s->flags & SAMPLE_USES_BIAS) row->bias = (const float *)address(&args->bias, slot, 0);
    if (s->flags & SAMPLE_USES_MASK) row->mask = (const uint32_t *)address(&args->mask, slot, 0);
    return 0;
}

static int descending(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left;
    const uint64_t b = *(const uint64_t *)right;
    return (a < b) - (a > b);
}

/* How many of the sorted candidates pass. Equal logits pass or fail together. */
static int32_t filter(const sampling *s, const uint64_t *sorted, int32_t count) {
    const float top = score_of(sorted[0]);
    while (s->top_k > 0 && score_of(sorted[count - 1]) < score_of(sorted[s->top_k - 1])) count--;
    double total = 0;
    for (int32_t i = 0; i < count; i++) total += expf((score_of(sorted[i]) - top) / s->temperature);

    double above = 1;
    for (int32_t i = 1; i < count; i++) {
        const float z = score_of(sorted[i]);
        const float weight = expf((z - top) / s->temperature);
        const bool full = s->top_p > 0 && above >= s->top_p * total;
        if (weight < s->min_p || (full && z < score_of(sorted[i - 1]))) return i;
        above += weight;
    }
    return count;
}

static uint64_t draw(const sample_row *row) {
    const sampling *s = &row->settings;
    uint64_t best = 0;
    int32_t count = row->vocabulary;
    for (int32_t i = 0; i < count; i++) {
        const float z = adjust_logit(s, row->logits[i], row->bias ? row->bias[i] : 0,
                                     row->counts ? row->counts[i] : 0,
                                     !row->mask || row->mask[i / 32] >> i % 32 & 1);
        row->candidates[i] = candidate(z, i);
        best = MAX(best, row->candidates[i]);
    }
    if (s->temperature == 0 || outcome_of(best) < 0) return best;
    if (is_filtered(s)) {
        qsort(row->candidates, count, sizeof best, descending);
        count = filter(s, row->candidates, count);
    }
    best = 0;
    for (int32_t i = 0; i < count; i++) {
        const int32_t token = token_of(row->candidates[i]);
        const float noise = -logf(-log1pf(-token_fraction(row->key, token)));
        const uint64_t scored =
            candidate(fmaf(s->temperature, noise, score_of(row->candidates[i])), token);
        best = MAX(best, scored);
    }
    return best;
}

/* Keeps the highest logits in order. Gives the logarithm of the softmax's denominator. */
static double rank_logits(const sample_row *row, uint64_t top[SAMPLE_TOP_COUNT]) {
    for (int32_t i = 0; i < row->vocabulary; i++) {
        uint64_t entry = row->logits[i] > -INFINITY ? candidate(row->logits[i], i) : 0;
        if (entry < top[SAMPLE_TOP_COUNT - 1]) continue;
        for (int place = 0; place < SAMPLE_TOP_COUNT; place++) {
            const uint64_t old = top[place];
            top[place] = MAX(old, entry);
            entry = MIN(old, entry);
        }
    }
    double sum = 0;
    for (int32_t i = 0; i < row->vocabulary; i++) sum += expf(row->logits[i] - score_of(top[0]));
    return score_of(top[0]) + log(sum);
}

static void put(const operand *tensor, int64_t i, int64_t j, uint32_t bits) {
    if (present(tensor)) memcpy(address(tensor, i, j), &bits, sizeof bits);
}

static void sample_one(const void *context, int64_t index) {
    const cpu_call *call = context;
    const sample_args *args = &call->args.sample;
    sample_row row;
    int32_t token = read_row(call, index, &row);
    if (token == 0) {
        token = outcome_of(draw(&row));
        if (token < 0) fail_row(call, SAMPLE_TOKENS, index, token);
        if (token >= 0 && row.given >= 0) token = row.given;
    }
    put(&args->tokens, index, 0, token);

    const uint32_t flags = token >= 0 ? row.settings.flags : 0;
    uint64_t top[SAMPLE_TOP_COUNT] = {0};
    const double total = flags & SAMPLE_WANTS_LOGPROB ? rank_logits(&row, top) : 0;
    put(&args->logprobs, index, 0,
        float_to_bits(flags & SAMPLE_WANTS_LOGPROB ? (float)(row.logits[token] - total) : 0));
    for (int i = 0; i < SAMPLE_TOP_COUNT; i++) {
        const bool listed = flags & SAMPLE_WANTS_TOP && top[i];
        put(&args->top_tokens, index, i, listed ? token_of(top[i]) : -1);
        put(&args->top_logprobs, index, i,
            float_to_bits(listed ? (float)(score_of(top[i]) - total) : -INFINITY));
    }
    if (row.slot < 0 || row.given >= 0) return;
    put(&args->last_tokens, row.slot, 0, MAX(token, -1));
    if (row.counts && token >= 0) __atomic_fetch_add(&row.counts[token], 1, __ATOMIC_RELAXED);
}

static void run_sample(const cpu_call *call) {
    const sample_shape *shape = &call->args.sample.shape;
    parallel_for(shape->batch, grain_for(shape->vocabulary * sizeof(uint64_t)), sample_one, call);
}

static dcd_code plan_sample(const device_info *device, const op_shape *shape, op_plan *plan,
                            dcd_error *error) {
    (void)device, (void)error;
    return cpu_plan(plan, run_sample,
                    sizeof(uint64_t) * shape->sample.batch * shape->sample.vocabulary);
}

CPU_KERNEL(sample, plan_sample);
