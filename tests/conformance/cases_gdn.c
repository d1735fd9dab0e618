/* gdn_decode and gdn_conv. The rules for slots and indices are the same, and so are their cases. */
#include "tests/conformance/gdn_problem.h"

#include <math.h>

typedef struct gdn_kind {
    const char *name;
    dcd_dtype state;
} gdn_kind;

static const gdn_kind KINDS[] = {{"gdn_decode/f32", DCD_F32},
                                 {"gdn_decode/bf16", DCD_BF16},
                                 {"gdn_decode/f16", DCD_F16},
                                 {"gdn_conv", DCD_NO_DTYPE}};

static void check_gdn(trial *t, gdn_problem problem) {
    const op_call call = build_gdn(t, problem);
    check(t, &call);
}

static void decode_shapes(trial *t, const gdn_kind *kind) {
    static const int sizes[][4] = {
        /* B, S, H, HV */
        {1, 1, 1, 1},   {2, 2, 2, 2},   {2, 3, 1, 3},   {1, 4, 2, 8},   {1, 1, 16, 32},
        {1, 4, 16, 32}, {8, 1, 16, 32}, {2, 2, 16, 48}, {1, 8, 16, 64}, {3, 1, 1, 16},
        {24, 1, 8, 32}, {40, 3, 4, 8},  {600, 1, 1, 1},
    };
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const int *s = sizes[i];
        if (!begin(t, s[0] * s[1] * s[3] <= 32 ? SMALL : LARGE, "%s/b%d/s%d/h%d/hv%d", kind->name,
                   s[0], s[1], s[2], s[3]))
            continue;
        t->packing = i % 3 == 2 ? PADDED : DENSE;
        check_gdn(t, (gdn_problem){s[0], s[1], kind->state, s[2], s[3], .ragged = s[0] == 40});
    }
}

static void decode_options(trial *t, const gdn_kind *kind) {
    const gdn_problem problem = {2, 2, .state = kind->state};
    if (begin(t, SMALL, "%s/sigmoid_scale_eps", kind->name)) {
        op_call call = build_gdn(t, problem);
        call.options[GDN_ACTIVATION] = GDN_SIGMOID;
        check(t, &call);
        note(t, "scale and norm_eps");
        call.options[GDN_SCALE] = -0.7;
        call.options[GDN_NORM_EPS] = 0.25;
        check(t, &call);
    }
    if (begin(t, SMALL, "%s/extreme_gates", kind->name)) {
        static const double a[] = {-100, -20, 19, 21, 100, 1e4, -8, -12};
        static const double b[] = {-100, -20, 0, 100, 20, 3, 1, -1};
        const op_call call =
            build_gdn(t, (gdn_problem){1, 1, kind->state, .value_heads = COUNT_OF(a)});
        for (size_t h = 0; h < COUNT_OF(a); h++) {
            set_value(call.tensors[GDN_A], (int64_t)h, a[h]);
            set_value(call.tensors[GDN_B], (int64_t)h, b[h]);
            /* A large rate magnifies any error of a tiny softplus. */
            set_value(call.tensors[GDN_A_LOG], (int64_t)h, a[h] > 0 ? -4 : 5);
        }
        set_value(call.tensors[GDN_OUTPUT_GATE], 0, -200);
        set_value(call.tensors[GDN_OUTPUT_GATE], 200, 200);
        check(t, &call);
    }
    if (begin(t, SMALL, "%s/zero_and_tiny_vectors", kind->name)) {
        const op_call call = build_gdn(t, problem);
        const op_tensor silent = slice(call.tensors[GDN_MIXED_QKV], 0, 0, 1);
        const op_tensor faint = slice(call.tensors[GDN_MIXED_QKV], 0, 2, 1);
        ref_fill_normal(&t->random, &silent, 0);
        ref_fill_normal(&t->random, &faint, 1e-4);
        check(t, &call);
    }
}

static void conv_shapes(trial *t) {
    static const int sizes[][3] = {{1, 1, 8192}, {3, 3, 33},    {2, 4, 1000},
                                   {5, 2, 264},  {64, 3, 8192}, {2000, 1, 64}}; /* B, S, C */
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (packing p = DENSE; p <= SKEWED; p++) {
            const int *s = sizes[i];
            if (!begin(t, s[0] < 10 ? SMALL : LARGE, "gdn_conv/b%d/s%d/c%d/%s", s[0], s[1], s[2],
                       PACKING_NAMES[p]))
                continue;
            t->packing = p;
            op_call call = build_gdn(t, (gdn_problem){s[0], s[1], .channels = s[2], .ragged = true,
                                                      .unowned = (int)i % 2});
            check(t, &call);
            note(t, "in place");
            call.tensors[CONV_OUT] = call.tensors[CONV_X];
            check(t, &call);
        }
}

/* Request 1 starts from padding, and request 2 has padding among its destinations. */
static void padding(trial *t, const gdn_kind *kind, int pad, int first_live) {
    op_call call = build_gdn(t, (gdn_problem){4, 3, .state = kind->state});
    const op_tensor slots = call.tensors[GDN_STATE_INDICES];
    call.options[GDN_FIRST_LIVE_SLOT] = first_live;
    *index_at(slots, source_position(&call, 1)) = pad;
    *index_at(slots, 6 + (source_position(&call, 2) + 1) % 3) = pad;
    if (first_live == 0) {
        *index_at(slots, source_position(&call, 3)) = 0;
        fill_slot(t, &call, 0);
    }
    check(t, &call);
}

static void slot_rules(trial *t, const gdn_kind *kind) {
    if (begin(t, SMALL, "%s/padding/as_0", kind->name)) padding(t, kind, 0, 1);
    if (begin(t, SMALL, "%s/padding/as_minus_1", kind->name)) padding(t, kind, -1, 1);
    if (begin(t, SMALL, "%s/padding/slot_0_live", kind->name)) padding(t, kind, -1, 0);
    if (begin(t, LARGE, "%s/padding/below_slot_6", kind->name)) padding(t, kind, INT32_MIN, 6);
    if (begin(t, SMALL, "%s/unowned_tokens", kind->name))
        check_gdn(t, (gdn_problem){3, 2, kind->state, .ragged = true, .unowned = 11});
    if (begin(t, SMALL, "%s/unnamed_slots_keep_their_bytes", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){4, 3, kind->state, .ragged = true});
        ref_fill_normal(&t->random, &call.tensors[pool_of(&call)], 1);
        check(t, &call);
    }
    if (begin(t, SMALL, "%s/unused_indices_are_not_checked", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){3, 2, kind->state, .ragged = true});
        const op_tensor slots = call.tensors[GDN_STATE_INDICES];
        set_value(call.tensors[GDN_NUM_ACCEPTED], 1, 1); /* it has one token, and request 2 none */
        set_value(call.tensors[GDN_NUM_ACCEPTED], 2, 99);
        fill_slot(t, &call, *index_at(slots, 2));
        for (int i = 3; i < 6; i++) *index_at(slots, i) = INT32_MAX;
        check(t, &call);
    }
    if (begin(t, SMALL, "%s/one_slot_for_every_token", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){1, 4, .state = kind->state});
        const op_tensor slots = call.tensors[GDN_STATE_INDICES];
        for (int i = 0; i < 4; i++)
            *index_at(slots, i) = *index_at(slots, source_position(&call, 0));
        check(t, &call);
    }
    if (begin(t, LARGE, "%s/shared_slot_harms_no_other", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){4, 1, .state = kind->state});
        const op_tensor slots = call.tensors[GDN_STATE_INDICES];
        *index_at(slots, 2) = *index_at(slots, 0);
        check(t, &call);
    }
}

/* The pool's slot stride is padded, and its last slots start past 2^31 elements. */
static void far_slots(trial *t, const gdn_kind *kind) {
    op_call call = build_gdn(t, (gdn_problem){2, 2, .state = kind->state});
    op_tensor *pool = &call.tensors[pool_of(&call)];
    dcd_layout layout = pool->layout;
    layout.strides[0] += 4104;
    layout.shape[0] = ((int64_t)1 << 31) / layout.strides[0] + 4;
    *pool = sparse(t, layout);
    const int64_t slots[] = {layout.shape[0] - 1, layout.shape[0] / 2, layout.shape[0] - 3, 1};
    for (int i = 0; i < 4; i++) {
        open_entry(t, *pool, slots[i]);
        fill_slot(t, &call, slots[i]);
        set_value(call.tensors[GDN_STATE_INDICES], i, (double)slots[i]);
    }
    check(t, &call);
}

static void bad_indices(trial *t, const gdn_kind *kind) {
    enum { B = 3, S = 3, T = B * S, SLOTS = B * S + 2 };
    static const struct {
        const char *name;
        int tensor, position, value; /* position -1: the source of request 1 */
    } faults[] = {
        {"accepted_0", GDN_NUM_ACCEPTED, 1, 0},
        {"accepted_s_plus_1", GDN_NUM_ACCEPTED, 1, S + 1},
        {"accepted_negative", GDN_NUM_ACCEPTED, 0, INT32_MIN},
        {"more_tokens_than_slots", GDN_CU_SEQLENS, 1, S + 1},
        {"cu_seqlens_falls", GDN_CU_SEQLENS, 3, 2 * S - 1},
        {"cu_seqlens_negative", GDN_CU_SEQLENS, 0, -1},
        {"cu_seqlens_leaves_t", GDN_CU_SEQLENS, 3, T + 1},
        {"source_past_state", GDN_STATE_INDICES, -1, SLOTS},
        {"first_slot_huge", GDN_STATE_INDICES, 2 * S, INT32_MAX},
        {"last_destination_past_state", GDN_STATE_INDICES, 2 * S - 1, SLOTS},
    };
    for (size_t i = 0; i < COUNT_OF(faults) - !kind->state; i++) {
        if (!begin(t, kind->state == DCD_BF16 ? LARGE : SMALL, "%s/bad_index/%s", kind->name,
                   faults[i].name))
            continue;
        const op_call call = build_gdn(t, (gdn_problem){B, S, .state = kind->state});
        const int64_t position =
            faults[i].position < 0 ? source_position(&call, 1) : faults[i].position;
        check_bad_value(t, &call, faults[i].tensor, position, faults[i].value);
        check(t, &call);
    }
    if (begin(t, LARGE, "%s/bad_index/last_of_many_requests", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){300, 1, kind->state, .value_heads = 1});
        check_bad_value(t, &call, GDN_CU_SEQLENS, 300, 298);
    }
    if (begin(t, SMALL, "%s/arbitrary_indices", kind->name)) {
        const op_call call = build_gdn(
            t, (gdn_problem){4, 2, kind->state, .value_heads = 1, .ragged = true, .unowned = 1});
        ref_fill_normal(&t->random, &call.tensors[pool_of(&call)], 1);
        check_arbitrary_indices(t, &call, 40);
    }
    if (begin(t, SMALL, "%s/racing_indices", kind->name)) {
        const op_call call = build_gdn(t, (gdn_problem){B, S, .state = kind->state});
        check_racing_indices(t, &call);
    }
}

/* Blocks that share a head may meet in the workspace, where the call before has had its own. The
 * calls differ in their scale, and none writes the slot that they all start from. */
static void calls_in_a_row(trial *t, const gdn_kind *kind) {
    enum { WIDTH = 4, HEADS = 32 };
    op_call calls[MAX_JOB_CALLS] = {build_gdn(t, (gdn_problem){1, WIDTH, kind->state, 16, HEADS})};
    set_value(calls[0].tensors[GDN_CU_SEQLENS], 1, WIDTH - 1);
    set_value(calls[0].tensors[GDN_NUM_ACCEPTED], 0, WIDTH);
    fill_slot(t, calls, *index_at(calls[0].tensors[GDN_STATE_INDICES], WIDTH - 1));
    op_tensor wanted[2];
    for (int i = 0; i < MAX_JOB_CALLS; i++) {
        calls[i] = calls[0];
        calls[i].options[GDN_SCALE] = i % 2 ? -1 : 1;
        calls[i].tensors[GDN_OUT] = blank(t, DCD_BF16, SHAPE(WIDTH, HEADS, GDN_HEAD));
        if (i >= 2) continue;
        wanted[i] = blank(t, DCD_BF16, SHAPE(WIDTH, HEADS, GDN_HEAD));
        if (!check(t, &calls[i])) return;
        copy_tensor(wanted[i], result_of(t, calls[i].tensors[GDN_OUT]));
    }
    if (!run_calls(t, calls, MAX_JOB_CALLS, true, DCD_OK)) return;
    for (int i = 0; i < MAX_JOB_CALLS; i++)
        expect_same_bits(t, result_of(t, calls[i].tensors[GDN_OUT]), wanted[i % 2], "out");
}

SUITE(gdn) {
    for (const gdn_kind *kind = KINDS; kind < KINDS + COUNT_OF(KINDS); kind++) {
        if (kind->state) {
            decode_shapes(t, kind);
            decode_options(t, kind);
            if (begin(t, LARGE, "%s/calls_in_a_row", kind->name)) calls_in_a_row(t, kind);
        } else {
            conv_shapes(t);
        }
        for (int width = 1; width <= GDN_MAX_DRAFTS; width += width < 9 ? 1 : 7) {
            if (!begin(t, width == 2 || width == 9 ? SMALL : LARGE, "%s/ragged/s%d", kind->name,
                       width))
                continue;
            t->packing = width % 4 < 2 ? PADDED : DENSE;
            check_gdn(
                t, (gdn_problem){width + 2, width, kind->state, .value_heads = 1, .ragged = true});
        }
        if (kind->state == DCD_F16) continue;
        slot_rules(t, kind);
        bad_indices(t, kind);
        if (begin(t, LARGE, "%s/slot_beyond_2_31_elements", kind->name)) far_slots(t, kind);
    }
}
