/* Some threads of each block read other indices than the rest, as when a client changes them in
 * mid-launch. Every tensor is finite and the emulator's LDS starts as NaN, so stale LDS shows. */
#include "tests/conformance/gdn_problem.h"
#include "tests/conformance/mla_problem.h"
#include "tests/emulator/emulator.h"

#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>

#include <cmocka.h>

enum { FIRST_WAVE, LATER_WAVES, FIRST_LANE, LATER_LANES, GROUP_COUNT };
enum { WIDTH = 4, FAR_SLOT = 1 << 30 };

static trial t;
static int misled; /* the group that reads smaller indices */
static int shift;

static int index_as_seen(int value) {
    const unsigned thread = emulator_now.thread;
    const bool first = misled < FIRST_LANE ? thread < WAVE_LANES : thread % WAVE_LANES == 0;
    const bool chosen = first == (misled == FIRST_WAVE || misled == FIRST_LANE);
    return chosen && value != FAR_SLOT ? value >> shift : value;
}

static void assert_finite(op_tensor x) {
    for (int64_t i = 0; i < element_count(x); i++) assert_true(isfinite(value_at(x, i)));
}

/* Indices are read as half of what they are, and then as 0. */
static void run_misled(const op_call *call, op_tensor out, op_tensor other) {
    assert_true(signal(SIGSEGV, SIG_DFL) != SIG_ERR); /* cmocka's handler cannot leave a kernel */
    ref_fill_normal(&t.random, &out, 1);
    const job work = {&t.memory, call, 1, false, t.memory.after};
    for (misled = 0; misled < GROUP_COUNT; misled++)
        for (shift = 1; shift <= 30; shift += 29) {
            const dcd_code code = t.runner->run(t.runner, &work, &t.error);
            assert_true(code == DCD_OK || code == DCD_BAD_INDEX);
            assert_finite(result_of(&t, out));
            assert_finite(result_of(&t, other));
        }
}

static op_call finite_gdn(void) {
    trial_reset(&t, 1);
    const op_call call = build_gdn(&t, (gdn_problem){1, WIDTH, DCD_F32});
    ref_fill_normal(&t.random, &call.tensors[GDN_STATE], 1);
    set_value(call.tensors[GDN_NUM_ACCEPTED], 0, 1);
    return call;
}

static void gdn_runs_only_tokens_that_were_prepared(void **state) {
    (void)state;
    const op_call call = finite_gdn();
    run_misled(&call, call.tensors[GDN_OUT], call.tensors[GDN_STATE]);
}

/* The lane that holds the slot may think it unused. A store there would end this program. */
static void gdn_stores_to_no_unchecked_slot(void **state) {
    (void)state;
    const op_call call = finite_gdn();
    set_value(call.tensors[GDN_STATE_INDICES], WIDTH - 1, FAR_SLOT);
    run_misled(&call, call.tensors[GDN_OUT], call.tensors[GDN_STATE]);
}

static void mla_uses_only_scores_that_were_written(void **state) {
    (void)state;
    trial_reset(&t, 1);
    const op_call call = build_mla(&t, (mla_problem){KV_BF16, .lengths = LIST(200, 70)});
    fill_cache(&t, KV_BF16, (cache_tensors){call.tensors[MLA_KV]});
    run_misled(&call, call.tensors[MLA_OUT], call.tensors[MLA_KV]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gdn_runs_only_tokens_that_were_prepared),
        cmocka_unit_test(gdn_stores_to_no_unchecked_slot),
        cmocka_unit_test(mla_uses_only_scores_that_were_written),
    };
    if (open_runner_of_kind(0, "hip", &t.runner, NULL) != DCD_OK) return 1;
    arena_init(&t.memory);
    emulated.index_as_seen = index_as_seen;
    return cmocka_run_group_tests(tests, NULL, NULL);
}
