/* gdn_decode over many steps. The reference keeps a float64 state of its own throughout, with a
 * slot for each draft, and is never shown the kernel's. */
#include "tests/conformance/gdn_problem.h"

#include <math.h>

enum { BURST = 50 };

static void expect_near(trial *t, op_tensor got, op_tensor wanted, double limit, const char *what) {
    const int64_t length = ref_row_length(&got);
    for (int64_t row = 0; row < ref_row_count(&got); row++) {
        const char *got_row = ref_row_at(&got, row);
        const double *wanted_row = (const double *)ref_row_at(&wanted, row);
        double squares = 0;
        double norm = 0;
        for (int64_t i = 0; i < length; i++) {
            const double off = ref_get(got.layout.dtype, got_row, i) - wanted_row[i];
            squares += off * off;
            norm += wanted_row[i] * wanted_row[i];
        }
        expect(t, squares <= limit * limit * norm, "row %lld of %s has strayed by %.3g, limit %g",
               (long long)row, what, sqrt(squares / norm), limit);
    }
}

/* The call on slot `state_indices[0]` alone, with a log. The last of a burst empties the log. */
static op_call with_log(op_call call, op_tensor state, op_tensor log, bool last) {
    call.tensors[GDN_STATE_INDICES] = squeeze(slice(call.tensors[GDN_STATE_INDICES], 1, 0, 1), 1);
    call.tensors[GDN_STATE] = state;
    call.tensors[GDN_LOG] = log;
    if (last) call.tensors[GDN_NUM_ACCEPTED] = (op_tensor){0};
    call.options[GDN_LOG_BATCH] = 2;
    return call;
}

/* Each step has 1 to `width` tokens, and the next one rolls back to any of them. */
static void trajectory(trial *t, int steps, int64_t width, bool logged) {
    const int64_t most = width * BURST;
    const op_call start = build_gdn(t, (gdn_problem){1, (int)width, DCD_F32, .value_heads = 1});
    const op_tensor state = start.tensors[GDN_STATE];
    const op_tensor exact_state = blank(t, DCD_F64, SHAPE(width + 2, 1, GDN_HEAD, GDN_HEAD));
    const op_tensor exact_out = blank(t, DCD_F64, SHAPE(most, 1, GDN_HEAD));
    const op_tensor out = blank(t, DCD_BF16, SHAPE(most, 1, GDN_HEAD));
    const op_tensor qkv = blank(t, DCD_BF16, SHAPE(most, (int64_t)3 * GDN_HEAD));
    const op_tensor gates = blank(t, DCD_BF16, SHAPE(most, 2));
    const op_tensor counts = blank(t, DCD_I32, SHAPE(BURST, 3)); /* cu_seqlens, then accepted */
    const op_tensor log = uniform(t, DCD_BF16, SHAPE(width + 2, 1, LOG_ROWS, GDN_HEAD), 0, 0);
    const int64_t first = logged ? *index_at(start.tensors[GDN_STATE_INDICES], 0) : 0;
    const int64_t slots = logged ? 1 : width + 2;
    ref_fill_normal(&t->random, &state, 0.5);
    for (int64_t i = 0; i < element_count(state); i++)
        set_value(exact_state, i, value_at(state, i));
    set_value(start.tensors[GDN_A_LOG], 0, -5); /* a long memory */

    int64_t tokens = 1;
    for (int done = 0; done < steps; done += BURST) {
        op_call calls[BURST];
        ref_fill_normal(&t->random, &qkv, 1);
        ref_fill_normal(&t->random, &gates, 1.5);
        for (int64_t i = 0; i < BURST; i++) {
            const bool last = logged && i == BURST - 1;
            const op_tensor step_counts = squeeze(slice(counts, 0, i, 1), 0);
            set_value(step_counts, 2, last ? 1 : (double)ref_between(&t->random, 1, tokens));
            tokens = last ? 1 : ref_between(&t->random, 1, width);
            set_value(step_counts, 0, 0);
            set_value(step_counts, 1, (double)tokens);
            op_call call = start;
            op_tensor *tensors = call.tensors;
            tensors[GDN_CU_SEQLENS] = slice(step_counts, 0, 0, 2);
            tensors[GDN_NUM_ACCEPTED] = slice(step_counts, 0, 2, 1);
            tensors[GDN_MIXED_QKV] = slice(qkv, 0, i * width, width);
            tensors[GDN_A] = slice(slice(gates, 0, i * width, width), 1, 0, 1);
            tensors[GDN_B] = slice(slice(gates, 0, i * width, width), 1, 1, 1);
            tensors[GDN_OUT] = slice(out, 0, i * width, width);
            calls[i] = logged ? with_log(call, state, log, last) : call;

            tensors[GDN_STATE] = exact_state;
            tensors[GDN_OUT] = slice(exact_out, 0, i * width, width);
            ref_store(&call, &call);
        }
        note(t, "steps %d to %d", done, done + BURST - 1);
        if (!run_calls(t, calls, BURST, done / BURST % 4 != 0, DCD_OK)) return;
        keep_results(t);
        expect_near(t, out, exact_out, 5e-3, "out");
        expect_near(t, slice(state, 0, first, slots), slice(exact_state, 0, first, slots), 1e-5,
                    "state");
    }
}

SUITE(gdn_drift) {
    if (begin(t, LARGE, "gdn_decode/f32/2000_steps_with_rollbacks")) trajectory(t, 2000, 3, false);
    for (int width = 1; width <= GDN_MAX_DRAFTS; width *= 4)
        if (begin(t, LARGE, "gdn_decode/log/2000_steps_with_rollbacks/s%d", width))
            trajectory(t, 2000, width, true);
}
