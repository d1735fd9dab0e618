/* sample and random. */
#include "tests/conformance/trial.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef double settings[SAMPLE_SETTING_COUNT];

/* Temperature, top-k, top-p, min-p, presence, frequency, repetition and flags. */
static const settings MIXES[] = {
    {0},
    {0.7, 20, 0.9, 0, 0.5, 0, 0, 4},
    {1},
    {0, 5, 0.5, 0.5, 1.5, 0.3, 1.3, 15},
    {0.8, 0, 0.3, 0, 0, 0, 1, 8},
    {1.5, 0, 0, 0.05, 0, 0, 0, 2},
    {2, 700, 0.95, 0.001, -0.5, -0.1, 0.8, 3},
    {1, 1},
    {5, 0, 1e-6},
    {1, 1e9, 1, 0, 0, 0, 0, 1},
    {100, 512, 0.5, 0, 0, 0, 2, 12},
    {1e-7, 3, 0, 1},
};

static op_tensor row_of(op_tensor x, int64_t row) { return slice(x, 0, row, 1); }

static op_tensor slot_row(const op_call *call, int table, int64_t row) {
    return row_of(call->tensors[table], *index_at(call->tensors[SAMPLE_SLOTS], row));
}

/* Fills only the tables that the settings use; the others stay NaN or -1. */
static void set_up_slot(trial *t, const op_call *call, int64_t row, const settings s) {
    const op_tensor counts = slot_row(call, SAMPLE_COUNTS, row);
    const op_tensor bias = slot_row(call, SAMPLE_BIAS, row);
    const op_tensor mask = slot_row(call, SAMPLE_MASK, row);
    const op_tensor seed = slot_row(call, SAMPLE_SEEDS, row);
    for (int i = 0; i < SAMPLE_SETTING_COUNT; i++)
        set_value(slot_row(call, SAMPLE_SETTINGS, row), i, s[i]);
    for (int i = 0; i < 2; i++) *index_at(seed, i) = (int32_t)ref_bits(&t->random);
    const bool penalised = s[SAMPLE_PRESENCE] != 0 || s[SAMPLE_REPETITION] > 1;
    for (int64_t i = 0; penalised && i < ref_row_length(&counts); i++) {
        const uint64_t drawn = ref_bits(&t->random);
        ((int32_t *)counts.data)[i] = (int32_t)(drawn % 2 ? 0 : drawn & (SAMPLE_IN_PROMPT | 6));
    }
    if ((int)s[SAMPLE_FLAGS] & SAMPLE_USES_BIAS) ref_fill_normal(&t->random, &bias, 1);
    for (int64_t i = 0; i < ref_row_length(&mask); i++)
        *index_at(mask, i) =
            (int)s[SAMPLE_FLAGS] & SAMPLE_USES_MASK ? (int32_t)ref_bits(&t->random) | (i == 0) : 0;
}

static op_call build_greedy(trial *t, int batch, int vocabulary, double deviation) {
    op_call call = new_call(OP_SAMPLE);
    int32_t *slots = shuffled(t, 1, batch);
    int32_t *positions = shuffled(t, 1000, batch);
    call.tensors[SAMPLE_LOGITS] = normal(t, DCD_F32, SHAPE(batch, vocabulary), deviation);
    call.tensors[SAMPLE_SLOTS] = indices(t, SHAPE(batch), slots);
    call.tensors[SAMPLE_POSITIONS] = indices(t, SHAPE(batch), positions);
    free(slots);
    free(positions);
    add_outputs(t, &call);
    return call;
}

/* Row r has mix r. */
static op_call build(trial *t, int batch, int vocabulary, double deviation) {
    op_call call = build_greedy(t, batch, vocabulary, deviation);
    op_tensor *tensors = call.tensors;
    const int slots = batch + 1;
    tensors[SAMPLE_SETTINGS] = blank(t, DCD_F32, SHAPE(slots, SAMPLE_SETTING_COUNT));
    tensors[SAMPLE_SEEDS] = blank(t, DCD_I32, SHAPE(slots, 2));
    tensors[SAMPLE_COUNTS] = blank(t, DCD_I32, SHAPE(slots, vocabulary));
    tensors[SAMPLE_BIAS] = blank(t, DCD_F32, SHAPE(slots, vocabulary));
    tensors[SAMPLE_MASK] = blank(t, DCD_I32, SHAPE(slots, (vocabulary + 31) / 32));
    tensors[SAMPLE_LAST_TOKENS] = uniform(t, DCD_I32, SHAPE(slots), 5, 5);
    for (int r = 0; r < batch; r++) set_up_slot(t, &call, r, MIXES[r % COUNT_OF(MIXES)]);
    return call;
}

static void shapes(trial *t) {
    static const int sizes[][3] = {{1, 1, 3},      {7, 7, 3},      {12, 1001, 3},   {7, 8193, 1},
                                   {48, 20000, 3}, {12, 50257, 0}, {12, 248320, 4}, {12, 248320, 1},
                                   {5, 300000, 2}, {600, 300, 2}}; /* B, V, deviation */
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const int *s = sizes[i];
        if (!begin(t, i < 4 ? SMALL : LARGE, "sample/b%d/v%d/deviation%d", s[0], s[1], s[2]))
            continue;
        t->packing = i % 2 ? SKEWED : DENSE;
        const op_call call = build(t, s[0], s[1], s[2]);
        check(t, &call);
    }
    if (begin(t, SMALL, "sample/no_tables")) {
        op_call call = build_greedy(t, 3, 9000, 1);
        for (int i = SAMPLE_LOGPROBS; i <= SAMPLE_TOP_LOGPROBS; i++)
            call.tensors[i] = (op_tensor){0};
        set_value(call.tensors[SAMPLE_SLOTS], 1, -1);
        poison(row_of(call.tensors[SAMPLE_LOGITS], 1));
        set_value(call.tensors[SAMPLE_LOGITS], 8999, 50);
        set_value(call.tensors[SAMPLE_LOGITS], 700, 50);
        check(t, &call);
    }
    if (begin(t, SMALL, "sample/ties_and_minus_infinity")) {
        const op_call call = build(t, 9, 600, 2);
        const op_tensor logits = call.tensors[SAMPLE_LOGITS];
        for (int64_t i = 0; i < element_count(logits); i++)
            set_value(logits, i, i % (i < 3000 ? 50 : 3) ? -INFINITY : round(value_at(logits, i)));
        check(t, &call);
    }
    if (begin(t, SMALL, "sample/given_tokens")) {
        op_call call = build(t, 6, 900, 3);
        call.tensors[SAMPLE_GIVEN] = indices(t, SHAPE(6), (const int32_t[]){0, -1, 5, 899, 7, 8});
        *index_at(call.tensors[SAMPLE_SLOTS], 5) = *index_at(call.tensors[SAMPLE_SLOTS], 3);
        check(t, &call);
        check_bad_value(t, &call, SAMPLE_GIVEN, 2, 900);
        check_bad_value(t, &call, SAMPLE_SLOTS, 1, 7);
    }
    if (begin(t, LARGE, "sample/racing_indices")) {
        op_call call = build(t, 3, 40, 3);
        call.tensors[SAMPLE_GIVEN] = indices(t, SHAPE(3), (const int32_t[]){-1, -1, 5});
        for (int i = SAMPLE_TOP_TOKENS; i <= SAMPLE_TOP_LOGPROBS; i++)
            call.tensors[i] = (op_tensor){0};
        call.tensors[SAMPLE_COUNTS] = call.tensors[SAMPLE_LAST_TOKENS] = (op_tensor){0};
        set_value(slot_row(&call, SAMPLE_SETTINGS, 1), SAMPLE_PRESENCE, 0);
        check_racing_indices(t, &call);
    }
}

static void failed_rows(trial *t) {
    enum { ROW = 3, V = 8200 };
    static const struct {
        const char *name, *message;
        int tensor, column;
        double value;
    } faults[] = {
        {"nan", "row 3 has no token: one of its logits", SAMPLE_LOGITS, V - 1, NAN},
        {"infinity", "NaN or +inf", SAMPLE_LOGITS, 17, INFINITY},
        {"nan_bias", "NaN or +inf", SAMPLE_BIAS, 40, NAN},
        {"empty_mask", "allow none", SAMPLE_MASK, 0, 0},
        {"temperature", "temperature of row 3", SAMPLE_SETTINGS, SAMPLE_TEMPERATURE, -1},
        {"top_p", "top_p of row 3", SAMPLE_SETTINGS, SAMPLE_TOP_P, NAN},
        {"repetition", "repetition", SAMPLE_SETTINGS, SAMPLE_REPETITION, -2},
        {"flags", "flags", SAMPLE_SETTINGS, SAMPLE_FLAGS, 1.5},
        {"no_seeds", "`seeds`", SAMPLE_SEEDS},
        {"no_counts", "`counts`", SAMPLE_COUNTS},
    };
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        if (!begin(t, i % 3 ? LARGE : SMALL, "sample/failed_row/%s", faults[i].name)) continue;
        op_call call = build(t, ROW + 1, V, 2);
        const int tensor = faults[i].tensor;
        const op_tensor row = tensor == SAMPLE_LOGITS ? row_of(call.tensors[tensor], ROW)
                                                      : slot_row(&call, tensor, ROW);
        if (tensor == SAMPLE_SEEDS || tensor == SAMPLE_COUNTS)
            call.tensors[tensor] = (op_tensor){0};
        else if (tensor == SAMPLE_MASK)
            ref_fill_uniform(&t->random, &row, 0, 0);
        else
            set_value(row, faults[i].column, faults[i].value);
        if (!run_calls(t, &call, 1, false, DCD_BAD_INDEX)) continue;
        expect(t, strstr(t->error.message, faults[i].message), "it said: %s", t->error.message);
        call.options[SAMPLE_STRICT] = false;
        check(t, &call);
    }
}

/* One row of logits at many positions, against chances that are worked out by hand. */
static void frequencies(trial *t, const char *name, const settings s, const double kept[6]) {
    enum { DRAWS = 20000, V = 6 };
    static const double chances[V] = {0.1, 0.4, 0.05, 0.25, 0.2, 0};
    if (!begin(t, LARGE, "sample/frequencies/%s", name)) return;
    op_call call = build_greedy(t, DRAWS, V, 1);
    op_tensor *tensors = call.tensors;
    tensors[SAMPLE_SETTINGS] = blank(t, DCD_F32, SHAPE(1, SAMPLE_SETTING_COUNT));
    tensors[SAMPLE_SEEDS] = indices(t, SHAPE(1, 2), (const int32_t[]){1, 0});
    tensors[SAMPLE_LOGITS].layout.strides[0] = 0;
    for (int i = 0; i < V; i++) set_value(tensors[SAMPLE_LOGITS], i, log(chances[i]));
    for (int i = 0; i < SAMPLE_SETTING_COUNT; i++) set_value(tensors[SAMPLE_SETTINGS], i, s[i]);
    ref_fill_uniform(&t->random, &tensors[SAMPLE_SLOTS], 0, 0);
    if (!run_calls(t, &call, 1, false, DCD_OK)) return;

    double total = 0;
    for (int i = 0; i < V; i++) total += kept[i];
    for (int i = 0; i < V; i++) {
        const double p = kept[i] / total;
        int drawn = 0;
        for (int r = 0; r < DRAWS; r++)
            drawn += *index_at(result_of(t, tensors[SAMPLE_TOKENS]), r) == i;
        expect(t, fabs(drawn - p * DRAWS) <= 4.5 * sqrt(DRAWS * p * (1 - p)),
               "token %d was drawn %d times, and not about %.0f", i, drawn, p * DRAWS);
    }
}

static void random_cases(trial *t) {
    static const dcd_dtype types[] = {DCD_F32, DCD_BF16, DCD_F16, DCD_E4M3, DCD_E2M1};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        for (packing p = DENSE; p <= SKEWED; p += SKEWED) {
            if (!begin(t, SMALL, "random/%s/%s", dcd_dtype_name(types[i]), PACKING_NAMES[p]))
                continue;
            t->packing = p;
            op_call call = new_call(OP_RANDOM);
            call.tensors[RANDOM_OUT] = blank(t, types[i], SHAPE(3, 1, 2051));
            call.options[RANDOM_SEED] = 0x1p40 + (double)i;
            call.options[RANDOM_MEAN] = 0.5;
            call.options[RANDOM_DEVIATION] = 2.5;
            check(t, &call);
        }
    if (begin(t, LARGE, "random/moments")) {
        enum { COUNT = 1 << 18 };
        static const double moments[] = {0, 1, 0, 3}, variances[] = {1, 2, 15, 96};
        op_call call = new_call(OP_RANDOM);
        call.tensors[RANDOM_OUT] = blank(t, DCD_F32, SHAPE(COUNT));
        if (!check(t, &call)) return;
        const float *values = result_of(t, call.tensors[RANDOM_OUT]).data;
        for (int n = 0; n < 4; n++) {
            double mean = 0;
            for (int i = 0; i < COUNT; i++) mean += pow(values[i], n + 1) / COUNT;
            expect(t, fabs(mean - moments[n]) < 4.5 * sqrt(variances[n] / COUNT), "moment %d is %g",
                   n + 1, mean);
        }
    }
}

SUITE(sample) {
    shapes(t);
    failed_rows(t);
    frequencies(t, "plain", (settings){1}, (const double[]){0.1, 0.4, 0.05, 0.25, 0.2, 0});
    frequencies(t, "temperature_and_min_p", (settings){0.5, 0, 0, 0.05},
                (const double[]){0.01, 0.16, 0, 0.0625, 0.04, 0});
    /* Of the top 4's 0.95, the first three have 0.85, which is past p. Of all, it would not be. */
    frequencies(t, "top_k_then_top_p", (settings){1, 4, 0.88},
                (const double[]){0, 0.4, 0, 0.25, 0.2, 0});
    random_cases(t);
}
