/* mla_decode on the inputs that have broken other kernels, on every code of each format, and on the
 * promises that relate one call to another. Each runs with few heads and with many. */
#include "tests/conformance/mla_problem.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static void zero_length_rows(trial *t, mla_problem p) {
    p.lengths = LIST(0, 100, 0, 0, 7, 0);
    check_mla(t, p);
    note(t, "no request has a row");
    p.lengths = LIST(0, 0);
    op_call call = build_mla(t, p);
    check(t, &call);
    note(t, "a cache with no pages");
    call.tensors[MLA_KV].layout.shape[0] = 0;
    if (p.format == KV_MXFP4) call.tensors[MLA_KV_SCALE].layout.shape[0] = 0;
    check(t, &call);
}

static void junk_past_the_length(trial *t, mla_problem p) {
    p.lengths = LIST(64, 1, 300, 128);
    const op_call call = build_mla(t, p);
    const op_tensor table = call.tensors[MLA_BLOCK_TABLE];
    check(t, &call);
    note(t, "huge pages in place of -1");
    for (int64_t i = 0; i < element_count(table); i++)
        if (*index_at(table, i) < 0) *index_at(table, i) = INT32_MAX;
    check(t, &call);
}

static void nan_in_page_tails(trial *t, mla_problem p) {
    p.page_size = 128;
    p.lengths = LIST(1, 127, 129, 63, 65);
    check_mla(t, p);
}

/* Row 0 is NaN, so clamping -1 to it shows. Whole stretches of a list are empty too. */
static void topk_with_gaps(trial *t, mla_problem p) {
    p.way = TOPK;
    p.lengths = LIST(400, 1, 0, 400, 400);
    const op_call call = build_mla(t, p);
    const op_tensor lists = call.tensors[MLA_TOPK_INDICES];
    poison(slice(slice(lists, 0, 3, 1), 1, 0, 384));
    poison(slice(slice(lists, 0, 4, 1), 1, 10, 395));
    *index_at(lists, 7) = INT32_MIN;
    check(t, &call);
}

/* A padding query's list is all -1, and the query itself may be anything. */
static void nan_query_without_rows(trial *t, mla_problem p) {
    p.way = TOPK;
    p.lengths = LIST(0, 200);
    const op_call call = build_mla(t, p);
    poison(slice(call.tensors[MLA_Q], 0, 0, 1));
    check(t, &call);
}

static void every_length(trial *t, mla_problem p) {
    enum { LONGEST = 130 };
    int32_t *lengths = shuffled(t, 1, LONGEST);
    p.lengths = (numbers){lengths, LONGEST};
    p.page_size = 16;
    check_mla(t, p);
    free(lengths);
}

/* The rows past each power of two are hidden from all but the last few of 8 queries. */
static void hidden_split(trial *t, mla_problem p) {
    p.heads /= 2;
    p.lengths = LIST(65, 130, 257, 3);
    p.queries = LIST(8);
    op_call call = build_mla(t, p);
    check(t, &call);
    call.options[MLA_NUM_SPLITS] = 64;
    check(t, &call);
}

static void odd_head_counts(trial *t, mla_problem p) {
    const int base = p.heads - 16;
    p.lengths = LIST(150, 20);
    for (const int *heads = (const int[]){8, 12, 20, 0}; *heads; heads++) {
        p.heads = base + *heads;
        note(t, "%d heads", p.heads);
        check_mla(t, p);
    }
}

/* Queries far above and far below f16's range, with a scale that brings the scores back. */
static void queries_beyond_f16(trial *t, mla_problem p) {
    p.lengths = LIST(150, 20);
    op_call call = build_mla(t, p);
    const op_tensor q = call.tensors[MLA_Q];
    const double reach = p.format == KV_F16 ? 4e3 : 1e9;
    for (int sign = 1; sign >= -1; sign -= 2) {
        const double size = pow(reach, sign);
        note(t, "queries of about %g", size);
        ref_fill_normal(&t->random, &q, 2 * size);
        call.options[MLA_SM_SCALE] = 1 / size / 24;
        check(t, &call);
    }
    note(t, "one value that dwarfs the rest");
    ref_fill_normal(&t->random, &q, 2);
    set_value(q, 5 * MLA_KEY + 3, 3000);
    call.options[MLA_SM_SCALE] = 1.0 / 24;
    check(t, &call);
}

static void far_rows(trial *t, mla_problem p) {
    p.far = true;
    p.lengths = LIST(200, 65, 100);
    p.way = (mla_way)((p.format + p.heads / 64) % 3);
    check_mla(t, p);
}

/* The same call each time, so the runner keeps one plan and replays one recording. */
static void changing_lengths(trial *t, mla_problem p) {
    static const int32_t rounds[][3] = {{1, 1, 1},   {700, 700, 700}, {0, 700, 3},
                                        {64, 0, 65}, {0, 0, 0},       {699, 2, 130}};
    p.lengths = LIST(700, 700, 700);
    const op_call call = build_mla(t, p);
    for (size_t i = 0; i < COUNT_OF(rounds); i++) {
        note(t, "lengths %d, %d, %d", rounds[i][0], rounds[i][1], rounds[i][2]);
        memcpy(call.tensors[MLA_KV_LENS].data, rounds[i], sizeof rounds[i]);
        check(t, &call);
    }
}

/* Requests 1 and 2 are the halves of request 0, with the same query. */
static void halves_merge(trial *t, mla_problem p) {
    enum { PAGES = 6, CUT = 2 };
    p.lengths = LIST(PAGES * 64 - 9, CUT * 64, (PAGES - CUT) * 64 - 9);
    op_call call = build_mla(t, p);
    const op_tensor table = call.tensors[MLA_BLOCK_TABLE];
    const int64_t width = ref_row_length(&table);
    for (int i = 0; i < PAGES; i++)
        *index_at(table, i < CUT ? width + i : 2 * width + i - CUT) = *index_at(table, i);
    call.tensors[MLA_Q].layout.strides[0] = 0;
    if (!check(t, &call)) return;

    const op_tensor out = result_of(t, call.tensors[MLA_OUT]);
    const op_tensor lse = result_of(t, call.tensors[MLA_LSE]);
    const int64_t heads = p.heads;
    for (int64_t h = 0; h < heads; h++) {
        const double first = exp(value_at(lse, heads + h));
        const double second = exp(value_at(lse, 2 * heads + h));
        double squares = 0;
        double norm = 0;
        for (int64_t i = h * MLA_VALUE; i < (h + 1) * MLA_VALUE; i++) {
            const double merged = (first * value_at(out, heads * MLA_VALUE + i) +
                                   second * value_at(out, 2 * heads * MLA_VALUE + i)) /
                                  (first + second);
            squares += pow(merged - value_at(out, i), 2);
            norm += merged * merged;
        }
        /* Each side may be off by its own limit. */
        expect(t,
               sqrt(squares / norm) <= 2 * 5e-3 &&
                   fabs(log(first + second) - value_at(lse, h)) <= 2 * 2e-3,
               "head %d merges with an error of %g", (int)h, sqrt(squares / norm));
    }
}

static void keep_entries(op_tensor *tensor, int first, int count) {
    if (tensor->layout.dtype) *tensor = slice(*tensor, 0, first, count);
}

/* `count` of a call's requests, as a call of their own. */
static op_call some_requests(trial *t, const op_call *whole, int first, int count) {
    op_call part = *whole;
    op_tensor *tensors = part.tensors;
    int begin_query = first;
    int end_query = first + count;
    if (tensors[MLA_QO_INDPTR].layout.dtype) {
        const int32_t *starts = index_at(whole->tensors[MLA_QO_INDPTR], first);
        begin_query = starts[0];
        end_query = starts[count];
        tensors[MLA_QO_INDPTR] = blank(t, DCD_I32, SHAPE(count + 1));
        for (int i = 0; i <= count; i++)
            set_value(tensors[MLA_QO_INDPTR], i, starts[i] - starts[0]);
        if (count == 1 && end_query == begin_query + 1) tensors[MLA_QO_INDPTR] = (op_tensor){0};
    }
    keep_entries(&tensors[MLA_BLOCK_TABLE], first, count);
    keep_entries(&tensors[MLA_KV_LENS], first, count);
    keep_entries(&tensors[MLA_KV_INDPTR], first, count + 1);
    static const int by_query[] = {MLA_Q, MLA_TOPK_INDICES, MLA_OUT, MLA_LSE};
    for (size_t i = 0; i < COUNT_OF(by_query); i++)
        keep_entries(&tensors[by_query[i]], begin_query, end_query - begin_query);
    return part;
}

/* The requests that are also run apart come first, and a crowd of short ones follows. */
static void batch_invariance(trial *t, mla_problem p) {
    static const int parts[][2] = {{0, 1}, {1, 1}, {2, 1}, {4, 1}, {1, 3}, {2, 4}};
    int32_t lengths[140] = {1500, 70, 600, 0, 257, 5};
    for (size_t i = 6; i < COUNT_OF(lengths); i++) lengths[i] = (int32_t)(i % 4);
    p.lengths = (numbers){lengths, COUNT_OF(lengths)};
    p.page_size = 16;
    op_call whole = build_mla(t, p);
    whole.options[MLA_BATCH_INVARIANT] = 1;
    if (!check(t, &whole)) return;
    keep_results(t);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        const op_call part = some_requests(t, &whole, parts[i][0], parts[i][1]);
        op_call alone = part;
        alone.tensors[MLA_OUT] = alone.tensors[MLA_LSE] = (op_tensor){0};
        add_outputs(t, &alone);
        note(t, "%d requests from request %d", parts[i][1], parts[i][0]);
        if (!run_calls(t, &alone, 1, false, DCD_OK)) return;
        expect_same_bits(t, result_of(t, alone.tensors[MLA_OUT]), part.tensors[MLA_OUT], "out");
        expect_same_bits(t, result_of(t, alone.tensors[MLA_LSE]), part.tensors[MLA_LSE], "lse");
    }
}

static void ragged_batch_invariance(trial *t, mla_problem p) {
    p.queries = LIST(1, 8, 2, 1, 4, 3, 0, 0, 1, 0, 0, 1, 0, 0, 1, 0, 1);
    batch_invariance(t, p);
}

static void csr_batch_invariance(trial *t, mla_problem p) {
    p.way = CSR;
    ragged_batch_invariance(t, p);
}

static void topk_batch_invariance(trial *t, mla_problem p) {
    p.way = TOPK;
    ragged_batch_invariance(t, p);
}

/* Request r is one row, so its output is that row's values. Returns the row. */
static op_tensor only_row(const op_call *call, int tensor, int request) {
    const op_tensor table = call->tensors[MLA_BLOCK_TABLE];
    return slice(call->tensors[tensor], 0, *index_at(table, request * ref_row_length(&table)), 1);
}

static op_call one_row_requests(trial *t, mla_problem p, int count) {
    int32_t *lengths = shuffled(t, 0, count);
    for (int i = 0; i < count; i++) lengths[i] = 1;
    p.lengths = (numbers){lengths, count};
    p.page_size = 1;
    const op_call call = build_mla(t, p);
    free(lengths);
    ref_fill_normal(&t->random, &call.tensors[MLA_Q], 0);
    return call;
}

/* A row holds one byte code, or 512 neighbouring 16-bit ones, so that each is judged against its
 * own size. NaN and infinity are left out, and so are bf16's subnormals, which fp32 sums may flush.
 */
static void every_value_code(trial *t, mla_problem p) {
    const bool wide = p.format <= KV_F16;
    const int count = wide ? (1 << 16) / MLA_VALUE : 256;
    const op_call call = one_row_requests(t, p, count);
    for (int r = 0; r < count; r++) {
        const op_tensor row = only_row(&call, MLA_KV, r);
        if (!wide && (p.format == KV_MXFP4 || (r & 0x7F) != 0x7F))
            memset(row.data, r, p.format == KV_MXFP4 ? MLA_VALUE / 2 : MLA_VALUE);
        for (int i = 0; wide && i < MLA_VALUE; i++) {
            ((uint16_t *)row.data)[i] = (uint16_t)(r * MLA_VALUE + i);
            const double value = value_at(row, i);
            if (!isfinite(value) || fabs(value) < 0x1p-126) set_value(row, i, 0);
        }
    }
    check(t, &call);
}

/* A chip that widens e4m3 by its bits must not take this code for 480, whatever the query's sign.
 */
static void nan_code(trial *t, mla_problem p) {
    const op_call call = one_row_requests(t, p, 3);
    ((uint8_t *)only_row(&call, MLA_KV, 0).data)[5] = 0x7F;
    ((uint8_t *)only_row(&call, MLA_KV, 2).data)[MLA_VALUE - 2] = 0xFF;
    check(t, &call);
}

static op_tensor scales_of(const op_call *call, kv_format format) {
    return format == KV_FP8_DS ? field(call->tensors[MLA_KV], MLA_VALUE, DCD_F32, 4)
                               : call->tensors[MLA_KV_SCALE];
}

static void multiply_by_power(op_tensor tensor, int exponent) {
    for (int64_t i = 0; i < element_count(tensor); i++)
        set_value(tensor, i, ldexp(value_at(tensor, i), exponent));
}

/* mxfp4's and fp8_ds's scales from 2^least to 2^most, one for each row. */
static void scale_range(trial *t, mla_problem p, int least, int most) {
    const op_call call = one_row_requests(t, p, most - least + 1);
    for (int exponent = least; exponent <= most; exponent++) {
        const op_tensor scales =
            p.format == KV_MXFP4
                ? only_row(&call, MLA_KV_SCALE, exponent - least)
                : field(only_row(&call, MLA_KV, exponent - least), MLA_VALUE, DCD_F32, 4);
        for (int64_t i = 0; i < element_count(scales); i++)
            set_value(scales, i, ldexp(1, exponent));
    }
    check(t, &call);
}

static void ordinary_scales(trial *t, mla_problem p) { scale_range(t, p, -24, 16); }

/* As far as every product is a normal bf16. */
static void every_scale(trial *t, mla_problem p) {
    scale_range(t, p, p.format == KV_MXFP4 ? -125 : -117, p.format == KV_MXFP4 ? 125 : 118);
}

/* Keys far from 1 in a long request, with queries that make up for it. */
static void scaled_cache(trial *t, mla_problem p) {
    p.lengths = LIST(300, 20);
    for (int exponent = -20; exponent <= 20; exponent += 40) {
        const op_call call = build_mla(t, p);
        multiply_by_power(scales_of(&call, p.format), exponent);
        const op_tensor scaled =
            slice(call.tensors[MLA_Q], 2, 0, p.format == KV_FP8_DS ? MLA_VALUE : MLA_KEY);
        ref_fill_normal(&t->random, &scaled, ldexp(2, -exponent));
        note(t, "scales times 2^%d", exponent);
        check(t, &call);
    }
}

/* Scores so large that fp32 holds no small term beside them. Nor does it hold lse to its limit. */
static void huge_scores(trial *t, mla_problem p) {
    p.lengths = LIST(150, 20);
    op_call call = build_mla(t, p);
    multiply_by_power(scales_of(&call, p.format), 30);
    call.tensors[MLA_LSE] = (op_tensor){0};
    check(t, &call);
}

/* Rows of next to nothing, then large ones, all with the same score and in one split. */
static void tiny_rows_then_large(trial *t, mla_problem p) {
    static const int tiny_pages[] = {3, 1};
    p.lengths = LIST(300, 100);
    op_call call = build_mla(t, p);
    const op_tensor scales = scales_of(&call, p.format);
    const op_tensor table = call.tensors[MLA_BLOCK_TABLE];
    multiply_by_power(scales, 40);
    for (size_t r = 0; r < COUNT_OF(tiny_pages); r++)
        for (int page = 0; page < tiny_pages[r]; page++) {
            const int64_t entry = (int64_t)r * ref_row_length(&table) + page;
            const op_tensor tiny = slice(scales, 0, *index_at(table, entry), 1);
            for (int64_t i = 0; i < element_count(tiny); i++) set_value(tiny, i, 0x1p-126);
        }
    ref_fill_normal(&t->random, &call.tensors[MLA_Q], 0);
    call.options[MLA_NUM_SPLITS] = 1;
    check(t, &call);
}

static void quantized_queries(trial *t, mla_problem p) {
    p.lengths = LIST(300, 20, 1);
    p.queries = LIST(1, 2);
    t->packing = PADDED;
    op_call call = build_mla(t, p);
    call.options[MLA_Q_FP8] = Q_FP8_ALWAYS;
    if (!check(t, &call) || p.format != KV_FP8) return;
    keep_results(t);

    note(t, "against quantize_fp8 and an e4m3 q");
    op_call calls[] = {new_call(OP_QUANTIZE_FP8), call};
    calls[0].tensors[QUANTIZE_X] = call.tensors[MLA_Q];
    add_outputs(t, &calls[0]);
    calls[1].options[MLA_Q_FP8] = Q_FP8_NEVER;
    calls[1].tensors[MLA_Q] = calls[0].tensors[QUANTIZE_OUT];
    calls[1].tensors[MLA_Q_SCALE] = calls[0].tensors[QUANTIZE_SCALE];
    calls[1].tensors[MLA_OUT] = (op_tensor){0};
    add_outputs(t, &calls[1]);
    if (run_calls(t, calls, 2, false, DCD_OK))
        expect_same_bits(t, result_of(t, calls[1].tensors[MLA_OUT]), call.tensors[MLA_OUT], "out");

    note(t, "q_fp8=auto");
    ref_fill_normal(&t->random, &call.tensors[MLA_Q],
                    0.15); /* so that either choice is within the limit */
    call.options[MLA_Q_FP8] = Q_FP8_AUTO;
    check(t, &call);
    note(t, "an f16 q");
    p.q = DCD_F16;
    call = build_mla(t, p);
    call.options[MLA_Q_FP8] = Q_FP8_ALWAYS;
    check(t, &call);
}

enum {
    ALL = (1 << FORMAT_COUNT) - 1,
    ROW_SCALED = 1 << KV_MXFP4 | 1 << KV_FP8_DS,
    SCALED = ROW_SCALED | 1 << KV_FP8,
    MAIN = 1 << KV_BF16 | 1 << KV_FP8,
};

static const struct {
    const char *name;
    void (*run)(trial *, mla_problem);
    unsigned formats, small; /* a bit for each format */
} INPUTS[] = {
    {"zero_length_rows", zero_length_rows, ALL, MAIN},
    {"junk_in_table_past_the_length", junk_past_the_length, ALL, MAIN},
    {"nan_in_page_tails", nan_in_page_tails, ALL, ALL},
    {"topk_minus_1_with_nan_in_row_0", topk_with_gaps, ALL, 1 << KV_FP8_DS},
    {"nan_query_without_rows", nan_query_without_rows, ALL, 1 << KV_MXFP4},
    {"every_length_1_to_130", every_length, ALL, 0},
    {"split_hidden_by_causal_mask", hidden_split, ALL, 1 << KV_FP8},
    {"8_12_20_heads", odd_head_counts, ALL, 1 << KV_FP8},
    {"queries_beyond_f16", queries_beyond_f16, ALL, 1 << KV_FP8},
    {"rows_beyond_2_31_and_2_32_bytes", far_rows, ALL, 0},
    {"lengths_change_under_one_graph", changing_lengths, ALL, 0},
    {"halves_merge_by_lse", halves_merge, ALL, 1 << KV_BF16},
    {"batch_invariant", batch_invariance, ALL, 0},
    {"batch_invariant_ragged", ragged_batch_invariance, MAIN, 0},
    {"batch_invariant_csr", csr_batch_invariance, 1 << KV_FP8, 0},
    {"batch_invariant_topk", topk_batch_invariance, 1 << KV_FP8_DS, 0},
    {"every_value_code", every_value_code, ALL, 0},
    {"nan_code", nan_code, 1 << KV_FP8 | 1 << KV_FP8_DS, 0},
    {"ordinary_scales", ordinary_scales, ROW_SCALED, ROW_SCALED},
    {"every_scale", every_scale, ROW_SCALED, 0},
    {"scaled_cache", scaled_cache, SCALED, 0},
    {"huge_scores", huge_scores, ROW_SCALED, 0},
    {"tiny_rows_then_large", tiny_rows_then_large, ROW_SCALED, 0},
    {"q_fp8", quantized_queries, MAIN, 1 << KV_FP8},
};

SUITE(mla_input) {
    for (size_t i = 0; i < COUNT_OF(INPUTS); i++)
        for (kv_format format = 0; format < FORMAT_COUNT; format++) {
            if ((INPUTS[i].formats & MAIN) >> format & 1 &&
                begin(t, LARGE, "mla_decode/%s/%s/own_choice", FORMAT_NAMES[format],
                      INPUTS[i].name))
                INPUTS[i].run(t, (mla_problem){format, .heads = 16, .own_choice = true});
            for (int heads = 16; heads <= 64 && INPUTS[i].formats >> format & 1; heads *= 4)
                if (begin(t, INPUTS[i].small >> format & 1 ? SMALL : LARGE, "mla_decode/%s/%s/h%d",
                          FORMAT_NAMES[format], INPUTS[i].name, heads))
                    INPUTS[i].run(t, (mla_problem){format, .heads = heads});
        }
}
