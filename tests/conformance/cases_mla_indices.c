/* mla_decode's bad_index rules. Each case ends with the sound call, which shows that a fault leaves
 * nothing behind in the plan's workspace. */
#include "tests/conformance/mla_problem.h"

#include <stdlib.h>

/* Requests of 44, 2, 1 and 5 pages, whose CSR ranges are 1, 45, 47, 48, 53. */
enum { PAGE = 16, ENTRIES = 53, PAGES = 56, WIDTH = 45, K = 705, TOKENS = 14 };
static const int32_t LENGTHS[] = {700, 20, 1, 70};
static const int32_t QUERIES[] = {2, 1, 3, 8};

static const struct {
    const char *name;
    mla_way way;
    bool ragged;
    int tensor, position, value;
} FAULTS[] = {
    {"qo_indptr_negative", TABLE, true, MLA_QO_INDPTR, 0, -1},
    {"qo_indptr_falls", CSR, true, MLA_QO_INDPTR, 2, 1},
    {"qo_indptr_leaves_q", TOPK, true, MLA_QO_INDPTR, 4, TOKENS + 1},
    {"kv_indptr_negative", CSR, false, MLA_KV_INDPTR, 0, -1},
    {"kv_indptr_falls", CSR, true, MLA_KV_INDPTR, 4, 47},
    {"kv_indptr_leaves_kv_indices", CSR, false, MLA_KV_INDPTR, 4, ENTRIES + 1},
    {"kv_indptr_leaves_kv", CSR_RANGE, false, MLA_KV_INDPTR, 4, PAGES + 1},
    {"kv_indptr_huge", CSR_FULL_PAGES, false, MLA_KV_INDPTR, 2, INT32_MAX},
    {"length_negative", TABLE, false, MLA_KV_LENS, 1, -1},
    {"length_beyond_table", TABLE, true, MLA_KV_LENS, 0, WIDTH *PAGE + 1},
    {"length_beyond_range", CSR, false, MLA_KV_LENS, 1, 2 * PAGE + 1},
    {"length_huge", CSR, true, MLA_KV_LENS, 3, INT32_MAX},
    {"first_page_past_kv", TABLE, false, MLA_BLOCK_TABLE, 0, PAGES},
    {"last_page_negative", TABLE, true, MLA_BLOCK_TABLE, 43, -1},
    {"only_page_huge", TABLE, false, MLA_BLOCK_TABLE, 2 * WIDTH, INT32_MAX},
    {"page_wraps_to_a_row", CSR, true, MLA_KV_INDICES, 20, 1 << 28},
    {"page_only_the_last_queries_see", CSR, true, MLA_KV_INDICES, ENTRIES - 1, INT32_MIN},
    {"row_past_kv", TOPK, false, MLA_TOPK_INDICES, K - 1, PAGES *PAGE},
    {"row_spoils_its_whole_request", TOPK, true, MLA_TOPK_INDICES, 4 * K + 300, INT32_MAX},
};

static void one_fault(trial *t, size_t i, kv_format format, int heads, bool own_choice) {
    const op_call call =
        build_mla(t, (mla_problem){format, FAULTS[i].way, .heads = heads, .page_size = PAGE,
                                   .lengths = {LENGTHS, COUNT_OF(LENGTHS)},
                                   .queries = {QUERIES, FAULTS[i].ragged ? COUNT_OF(QUERIES) : 0},
                                   .own_choice = own_choice});
    check_bad_value(t, &call, FAULTS[i].tensor, FAULTS[i].position, FAULTS[i].value);
    check(t, &call);
}

/* Every other request names the whole of kv_indices, and the ones between fall. */
static void reuse(trial *t, int repeats) {
    int32_t lengths[2 * (MLA_MAX_REUSE + 1)] = {48};
    const op_call call = build_mla(t, (mla_problem){KV_FP8, CSR_FULL_PAGES, .page_size = 8,
                                                    .lengths = {lengths, 2 * repeats - 1}});
    for (int i = 0; i < 2 * repeats; i++) set_value(call.tensors[MLA_KV_INDPTR], i, i % 2 ? 7 : 1);
    check_bad_index(t, &call, MLA_KV_INDPTR);
}

static void unchecked_entries(trial *t) {
    const op_call call =
        build_mla(t, (mla_problem){KV_FP8, CSR, .page_size = 8, .lengths = LIST(20, 30, 40),
                                   .queries = LIST(1, 0, 2)});
    set_value(call.tensors[MLA_KV_LENS], 1, -5);     /* of a request with no queries */
    set_value(call.tensors[MLA_KV_INDICES], 5, 1e6); /* likewise */
    set_value(call.tensors[MLA_KV_LENS], 2, 32);
    set_value(call.tensors[MLA_KV_INDICES], 12, 1e6); /* past that length */
    check(t, &call);
}

static void late_fault(trial *t) {
    enum { BATCH = 700 };
    int32_t lengths[BATCH];
    for (int i = 0; i < BATCH; i++) lengths[i] = 1 + i % 5;
    const op_call call =
        build_mla(t, (mla_problem){KV_FP8, .heads = 2, .page_size = 8, .lengths = {lengths, BATCH},
                                   .queries = LIST(1)});
    check_bad_value(t, &call, MLA_QO_INDPTR, BATCH, BATCH - 2);
    check_bad_value(t, &call, MLA_KV_LENS, BATCH - 1, -1);
    check(t, &call);
}

/* Changed indices may reach any row and any query, so none is NaN. */
static void arbitrary(trial *t, kv_format format, mla_way way, int heads, bool ragged) {
    const op_call call = build_mla(
        t, (mla_problem){format, way, .heads = heads, .page_size = 8, .lengths = LIST(70, 9, 0, 16),
                         .queries = ragged ? LIST(2, 1, 1, 3) : (numbers){0}});
    fill_cache(t, format, (cache_tensors){call.tensors[MLA_KV], call.tensors[MLA_KV_SCALE]});
    check_arbitrary_indices(t, &call, heads > 16 ? 8 : 24);
}

static void racing(trial *t, kv_format format, mla_way way, int heads) {
    const numbers lengths = way == TOPK ? LIST(70, 9, 30) : LIST(400, 9, 130);
    const op_call call = build_mla(t, (mla_problem){format, way, .heads = heads, .page_size = PAGE,
                                                    .lengths = lengths, .queries = LIST(2, 1, 1)});
    check_racing_indices(t, &call);
}

static void racing_windows(trial *t) {
    enum { BATCH = 100 };
    int32_t lengths[BATCH];
    for (int i = 0; i < BATCH; i++) lengths[i] = 1 + i * 37 % 130;
    const op_call call = build_mla(t, (mla_problem){KV_FP8, .lengths = {lengths, BATCH},
                                                    .queries = LIST(1), .own_choice = true});
    check_racing_indices(t, &call);
}

SUITE(mla_index) {
    for (size_t i = 0; i < COUNT_OF(FAULTS); i++) {
        const kv_format other = (kv_format)(i % FORMAT_COUNT);
        if (begin(t, SMALL, "mla_decode/fp8/bad_index/%s/h8", FAULTS[i].name))
            one_fault(t, i, KV_FP8, 8, false);
        if (begin(t, LARGE, "mla_decode/%s/bad_index/%s/h64", FORMAT_NAMES[other], FAULTS[i].name))
            one_fault(t, i, other, 64, false);
        if (begin(t, LARGE, "mla_decode/%s/bad_index/%s/own_choice",
                  FORMAT_NAMES[i % 2 ? KV_FP8 : KV_BF16], FAULTS[i].name))
            one_fault(t, i, i % 2 ? KV_FP8 : KV_BF16, 7, true);
    }
    if (begin(t, SMALL, "mla_decode/fp8/bad_index/ranges_reused")) reuse(t, MLA_MAX_REUSE);
    if (begin(t, SMALL, "mla_decode/fp8/bad_index/ranges_reused_too_often"))
        reuse(t, MLA_MAX_REUSE + 1);
    if (begin(t, SMALL, "mla_decode/fp8/unused_indices_are_not_checked")) unchecked_entries(t);
    if (begin(t, LARGE, "mla_decode/fp8/bad_index/last_of_many_requests")) late_fault(t);
    if (begin(t, LARGE, "mla_decode/fp8/racing_indices/many_requests")) racing_windows(t);

    /* One for each of CUDA's attention kernels. */
    static const mla_problem racers[] = {{KV_FP8, .heads = 4},
                                         {KV_MXFP4, .heads = 4},
                                         {KV_BF16, .heads = 64},
                                         {KV_FP8, .heads = 64}};
    for (mla_way way = TABLE; way <= TOPK; way++)
        for (size_t i = 0; i < COUNT_OF(racers); i++)
            if (begin(t, i == 0 || i == way + 1 ? SMALL : LARGE,
                      "mla_decode/%s/racing_indices/%s/h%d", FORMAT_NAMES[racers[i].format],
                      WAY_NAMES[way], racers[i].heads))
                racing(t, racers[i].format, way, racers[i].heads);
    for (mla_way way = 0; way < WAY_COUNT; way++)
        for (int variant = 0; variant < 3; variant++) {
            const kv_format format = (kv_format)((way + 2 * variant) % FORMAT_COUNT);
            const int heads = variant == 2 ? 64 : 4;
            if (begin(t, way <= TOPK ? SMALL : LARGE, "mla_decode/%s/arbitrary_indices/%s/h%d%s",
                      FORMAT_NAMES[format], WAY_NAMES[way], heads, variant ? "/ragged" : ""))
                arbitrary(t, format, way, heads, variant > 0);
        }
}
