/* Shows that the harness can fail: a runner that is right but for one planted fault must be caught,
 * and for the right reason. Also pins the reference's number formats to their definitions. */
#include "tests/conformance/gdn_problem.h"
#include "tests/conformance/mla_problem.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

typedef enum sabotage {
    NOTHING,
    ROW_OFF_BY_A_PERCENT,
    LSE_IN_BASE_2,
    ELEMENT_UNWRITTEN,
    BYTE_AFTER_OUT,
    BYTE_BEFORE_OUT,
    GAP_IN_OUT,
    INPUT_CHANGED,
    UNNAMED_SLOT_CHANGED,
    STATE_OFF,
    REPLAY_DIFFERS,
    ERROR_LOST,
    ERROR_INVENTED,
    OTHER_TENSOR_NAMED,
    OTHER_ENTRY_NAMED,
    OFFENDER_NOT_ZEROED,
} sabotage;

typedef struct plant {
    sabotage sabotage;
    const char *report; /* a part of what the harness must say */
} plant;

static runner *honest;
static trial t;
static sabotage planted;

static op_tensor left_by(const job *work, int tensor) {
    op_tensor x = work->calls->tensors[tensor];
    x.data = work->result + ((char *)x.data - work->memory->before);
    return x;
}

static void multiply(op_tensor x, double factor) {
    for (int64_t i = 0; i < element_count(x); i++) set_value(x, i, value_at(x, i) * factor);
}

static dcd_code run_sabotaged(runner *self, const job *work, dcd_error *error) {
    (void)self;
    const dcd_code code = honest->run(honest, work, error);
    const op_tensor out = left_by(work, MLA_OUT);
    char *bytes = out.data;
    switch (planted) {
    case ROW_OFF_BY_A_PERCENT:
        multiply(slice(slice(out, 0, 1, 1), 1, 7, 1), 1.01);
        break;
    case LSE_IN_BASE_2:
        multiply(left_by(work, MLA_LSE), M_LOG2E);
        break;
    case ELEMENT_UNWRITTEN:
        poison(slice(slice(out, 1, 15, 1), 2, 511, 1));
        break;
    case BYTE_AFTER_OUT:
        bytes[dcd_layout_span(&out.layout)] = 0;
        break;
    case BYTE_BEFORE_OUT:
        bytes[-1] = 0;
        break;
    case GAP_IN_OUT:
        bytes[MLA_VALUE * sizeof(uint16_t)] = 0;
        break;
    case INPUT_CHANGED:
        set_value(left_by(work, MLA_KV_LENS), 1, 0);
        break;
    case UNNAMED_SLOT_CHANGED:
        set_value(left_by(work, GDN_STATE), 5, 0);
        break;
    case STATE_OFF:
        multiply(slice(left_by(work, GDN_STATE), 0, 1, 1), 1.00002);
        break;
    case REPLAY_DIFFERS:
        bytes[0] = (char)(bytes[0] ^ work->recorded);
        break;
    case ERROR_LOST:
        return DCD_OK;
    case ERROR_INVENTED:
    case OTHER_ENTRY_NAMED:
        error_format(error, DCD_BAD_INDEX, "kv_lens[0] = 9 is out of range");
        return DCD_BAD_INDEX;
    case OTHER_TENSOR_NAMED:
        error_format(error, DCD_BAD_INDEX, "block_table[0, 1] = -1 is out of range");
        return DCD_BAD_INDEX;
    case OFFENDER_NOT_ZEROED:
        set_value(out, element_count(out) - 1, 1e-30);
        break;
    default:
        break;
    }
    return code;
}

static void the_plant_is_found(void **state) {
    const plant *p = *state;
    planted = p->sabotage;
    trial_reset(&t, 1);
    t.packing = PADDED;
    const bool gdn = planted == UNNAMED_SLOT_CHANGED || planted == STATE_OFF;
    const op_call call = gdn ? build_gdn(&t, (gdn_problem){1, 1, DCD_F32})
                             : build_mla(&t, (mla_problem){KV_FP8, .lengths = LIST(9, 30)});
    if (planted == ERROR_LOST || planted >= OTHER_TENSOR_NAMED)
        check_bad_value(&t, &call, MLA_KV_LENS, 1, -4);
    else
        check(&t, &call);
    if (!strstr(t.report, p->report)) print_error("the harness said: %s\n", t.report);
    assert_non_null(strstr(t.report, p->report));
    assert_int_equal(t.outcome, planted == NOTHING ? PASSED : FAILED);
}

static void formats_have_their_defined_values(void **state) {
    (void)state;
    static const double magnitudes[] = {0, .5, 1, 1.5, 2, 3, 4, 6};
    for (uint8_t code = 0; code < 16; code++) {
        const uint8_t pair = (uint8_t)(code << 4);
        assert_true(ref_get(DCD_E2M1, &pair, 1) == magnitudes[code % 8] * (code < 8 ? 1 : -1));
        assert_true(ref_get(DCD_E2M1, &pair, 0) == 0);
    }
    const uint8_t bytes[] = {0x01, 0x7E, 0xB8, 0x7F, 0xFF};
    assert_true(ref_get(DCD_E4M3, bytes, 0) == 0x1p-9 && ref_get(DCD_E4M3, bytes, 1) == 448);
    assert_true(ref_get(DCD_E4M3, bytes, 2) == -1);
    assert_true(isnan(ref_get(DCD_E4M3, bytes, 3)) && isnan(ref_get(DCD_E4M3, bytes, 4)));
    assert_true(ref_get(DCD_E8M0, bytes, 3) == 1 && isnan(ref_get(DCD_E8M0, bytes, 4)));
    const uint16_t halves[] = {0x0001, 0x7BFF, 0xBF80};
    assert_true(ref_get(DCD_F16, halves, 0) == 0x1p-24 && ref_get(DCD_F16, halves, 1) == 65504);
    assert_true(ref_get(DCD_BF16, halves, 2) == -1);

    assert_true(ref_round(DCD_E2M1, 2.5) == 2 && ref_round(DCD_E2M1, 3.5) == 4);
    assert_true(ref_round(DCD_E2M1, 0.25) == 0 && ref_round(DCD_E2M1, -100) == -6);
    assert_true(ref_round(DCD_E4M3, 1e9) == 448 && ref_round(DCD_E4M3, 0x3p-10) == 0x1p-8);
    assert_true(ref_round(DCD_F16, 65519) == 65504 && isinf(ref_round(DCD_F16, 65520)));
    assert_true(ref_round(DCD_BF16, 257) == 256 && ref_round(DCD_BF16, 259) == 260);
}

#define PLANT(sabotage, report)                                                                    \
    {                                                                                              \
#sabotage, the_plant_is_found, NULL, NULL, &(plant) { sabotage, report }                   \
    }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(formats_have_their_defined_values),
        PLANT(NOTHING, ""),
        PLANT(ROW_OFF_BY_A_PERCENT, "out[1, 7, "),
        PLANT(LSE_IN_BASE_2, "lse[0, 0]"),
        PLANT(ELEMENT_UNWRITTEN, "out[0, 15, 511] is nan"),
        PLANT(BYTE_AFTER_OUT, "stray write to the guard"),
        PLANT(BYTE_BEFORE_OUT, "stray write to the guard at byte -1 of out"),
        PLANT(GAP_IN_OUT, "stray write to the gap at byte 1024 of out"),
        PLANT(INPUT_CHANGED, "stray write to kv_lens[1]"),
        PLANT(UNNAMED_SLOT_CHANGED, "stray write to state[0, 0, 0, 5]"),
        PLANT(STATE_OFF, "state[1, 0, 0, "),
        PLANT(REPLAY_DIFFERS, "recorded run differs in out[0, 0, 0]"),
        PLANT(ERROR_LOST, "wanted bad_index"),
        PLANT(ERROR_INVENTED, "wanted ok"),
        PLANT(OTHER_TENSOR_NAMED, "does not name a bad entry of kv_lens"),
        PLANT(OTHER_ENTRY_NAMED, "names another entry"),
        PLANT(OFFENDER_NOT_ZEROED, "out[1, 15, 511]"),
    };
    runner sabotaged = {.run = run_sabotaged};
    if (open_runner_of_kind(0, "cpu", &honest, NULL) != DCD_OK) return 1;
    t.runner = &sabotaged;
    arena_init(&t.memory);
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    t.runner = NULL;
    return honest->close(honest, NULL) != DCD_OK || failures;
}
