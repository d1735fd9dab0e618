/* Running a case's calls and judging everything that they left behind. */
#include "tests/conformance/trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

const char *const PACKING_NAMES[] = {"dense", "padded", "unaligned"};

/* What a check expects of bad_index, where it is not one tensor. */
enum { NO_FAULT = -1, ANY_FAULT = -2 };

/* The values of arena.claims. */
enum { UNCLAIMED, SPECIFIED, UNSPECIFIED };

void trial_reset(trial *t, uint64_t seed) {
    arena_reset(&t->memory);
    t->random.state = seed;
    t->packing = DENSE;
    t->outcome = PASSED;
    t->step[0] = t->report[0] = '\0';
    t->error.code = DCD_OK;
    t->margin = 0;
}

void note(trial *t, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(t->step, sizeof t->step, format, arguments);
    va_end(arguments);
}

bool expect(trial *t, bool condition, const char *format, ...) {
    if (condition || t->outcome != PASSED) return t->outcome == PASSED;
    t->outcome = FAILED;
    const int used = t->step[0] ? snprintf(t->report, sizeof t->report, "(%s) ", t->step) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(t->report + used, sizeof t->report - (size_t)used, format, arguments);
    va_end(arguments);
    return false;
}

void skip(trial *t, const char *reason) {
    if (t->outcome != PASSED) return;
    t->outcome = SKIPPED;
    snprintf(t->report, sizeof t->report, "%s", reason);
}

/* Whether the calls ran, with or without bad_index. */
static bool run_job(trial *t, job work) {
    if (t->outcome != PASSED) return false;
    t->error.message[0] = '\0';
    const dcd_code code = t->error.code = t->runner->run(t->runner, &work, &t->error);
    if (code == DCD_UNSUPPORTED) skip(t, t->error.message);
    return expect(t, code == DCD_OK || code == DCD_BAD_INDEX, "%s%s: %s",
                  work.recorded ? "recorded: " : "", dcd_code_name(code), t->error.message);
}

static bool expect_code(trial *t, dcd_code wanted) {
    return expect(t, t->error.code == wanted, "ended with %s (%s), wanted %s",
                  dcd_code_name(t->error.code), t->error.message, dcd_code_name(wanted));
}

bool run_calls(trial *t, const op_call *calls, int count, bool recorded, dcd_code wanted) {
    return run_job(t, (job){&t->memory, calls, count, recorded, t->memory.after}) &&
           expect_code(t, wanted);
}

static void clear_claims(const arena *m) {
    for (const span *w = m->windows; w < m->windows + m->window_count; w++)
        memset(m->claims + w->offset, UNCLAIMED, (size_t)w->bytes);
}

typedef struct claimer {
    const arena *memory;
    const op_call *call;
} claimer;

static void claim(void *context, const ref_row *row) {
    const claimer *c = context;
    const int64_t start = (char *)c->call->tensors[row->tensor].data - c->memory->before;
    const int64_t bytes =
        row->dtype == DCD_E2M1 ? row->count / 2 : row->count * (int64_t)dcd_dtype_size(row->dtype);
    memset(c->memory->claims + start + row->offset, row->values ? SPECIFIED : UNSPECIFIED,
           (size_t)bytes);
}

typedef struct place {
    char text[200];
} place;

/* An element of one of the call's tensors, or else the distance from the nearest. */
static place place_of(const trial *t, const op_call *call, int64_t offset) {
    place found = {"memory"};
    int64_t nearest = INT64_MAX;
    for (int i = 0; i < op_table[call->op].tensor_count; i++) {
        const op_tensor *x = &call->tensors[i];
        if (!x->layout.dtype) continue;
        const char *name = op_table[call->op].tensors[i].name;
        const int64_t into = offset - ((char *)x->data - t->memory.before);
        const int64_t size = dcd_layout_span(&x->layout);
        const int64_t distance = into < 0 ? -into : MAX(into - size + 1, 0);
        char at[96];
        if (ref_coordinates(&x->layout, into, at, sizeof at) && distance == 0) {
            snprintf(found.text, sizeof found.text, "%s%s", name, at);
            break;
        }
        if (distance >= nearest) continue;
        nearest = distance;
        snprintf(found.text, sizeof found.text,
                 "the %s at byte %" PRId64 " of %s, which spans %" PRId64,
                 distance ? "guard" : "gap", into, name, size);
    }
    return found;
}

static bool inspect_bytes(trial *t, const op_call *call, int64_t begin, size_t count) {
    const arena *m = &t->memory;
    const bool no_strays = !memchr(m->claims + begin, UNCLAIMED, count) ||
                           memcmp(m->after + begin, m->before + begin, count) == 0;
    if (no_strays && memcmp(m->after + begin, m->again + begin, count) == 0) return true;
    for (int64_t i = begin; i < begin + (int64_t)count; i++) {
        if (m->claims[i] == UNCLAIMED && m->after[i] != m->before[i])
            return expect(t, false, "stray write to %s: 0x%02hhx became 0x%02hhx",
                          place_of(t, call, i).text, m->before[i], m->after[i]);
        if (m->claims[i] != UNSPECIFIED && m->again[i] != m->after[i])
            return expect(t, false, "a second, recorded run differs in %s: 0x%02hhx, then 0x%02hhx",
                          place_of(t, call, i).text, m->after[i], m->again[i]);
    }
    return true;
}

static bool inspect_windows(trial *t, const op_call *call) {
    enum { CHUNK = 4096 };
    for (const span *w = t->memory.windows; w < t->memory.windows + t->memory.window_count; w++)
        for (int64_t done = 0; done < w->bytes; done += CHUNK)
            if (!inspect_bytes(t, call, w->offset + done, (size_t)MIN(CHUNK, w->bytes - done)))
                return false;
    return true;
}

/* Whether the message holds "NAME[POSITION] = VALUE" with the value that is there. */
static bool names_an_entry(const char *message, const op_call *call, int tensor) {
    const op_tensor *x = &call->tensors[tensor];
    const char *name = op_table[call->op].tensors[tensor].name;
    const char *found = strstr(message, name);
    if (x->layout.dtype != DCD_I32 || !found || found[strlen(name)] != '[') return false;
    char *rest;
    int64_t position = strtoll(found + strlen(name) + 1, &rest, 10);
    if (*rest == ',') position = position * ref_row_length(x) + strtoll(rest + 1, &rest, 10);
    return position >= 0 && position < element_count(*x) && strncmp(rest, "] = ", 4) == 0 &&
           strtoll(rest + 4, NULL, 10) == *index_at(*x, position);
}

static bool inspect_error(trial *t, const op_call *call, int wanted, ref_faults faults) {
    if (wanted != ANY_FAULT && !expect(t, faults == (wanted == NO_FAULT ? 0 : 1U << wanted),
                                       "the case is wrong: its bad tensors are 0x%x", faults))
        return false;
    if (!expect_code(t, faults ? DCD_BAD_INDEX : DCD_OK)) return false;
    /* With several faults, one may hide behind another that the reference met first. */
    bool named = faults == 0;
    for (int i = 0; i < op_table[call->op].tensor_count; i++)
        if (wanted == ANY_FAULT || wanted == i)
            named = named || names_an_entry(t->error.message, call, i);
    return expect(t, named, "\"%s\" does not name a bad entry of %s and its value",
                  t->error.message,
                  faults ? op_table[call->op].tensors[__builtin_ctz(faults)].name : "");
}

static bool judge(trial *t, const op_call *call, int wanted) {
    const arena *m = &t->memory;
    if (!run_job(t, (job){m, call, 1, false, m->after})) return false;
    op_call results = *call;
    for (int i = 0; i < OP_MAX_TENSORS; i++) results.tensors[i] = result_of(t, call->tensors[i]);
    clear_claims(m);

    ref_verdict verdict;
    const bool right = ref_compare(call, &results, claim, &(claimer){m, call}, &verdict);
    for (int i = 0; i < OP_MAX_TENSORS; i++) t->margin = fmax(t->margin, verdict.worst[i]);
    return inspect_error(t, call, wanted, verdict.faults) &&
           expect(t, right, "%s; %" PRId64 " of %" PRId64 " rows are wrong", verdict.detail,
                  verdict.wrong_rows, verdict.rows) &&
           run_job(t, (job){m, call, 1, true, m->again}) &&
           inspect_error(t, call, wanted, verdict.faults) && inspect_windows(t, call);
}

bool check(trial *t, const op_call *call) { return judge(t, call, NO_FAULT); }

bool check_bad_index(trial *t, const op_call *call, int tensor) { return judge(t, call, tensor); }

bool check_bad_value(trial *t, const op_call *call, int tensor, int64_t position, int32_t value) {
    const char *name = op_table[call->op].tensors[tensor].name;
    int32_t *entry = index_at(call->tensors[tensor], position);
    const int32_t old = *entry;
    note(t, "entry %" PRId64 " of %s is %d", position, name, value);
    *entry = value;
    check_bad_index(t, call, tensor);
    *entry = old;

    /* Either end of a bad range may be named. */
    const bool ranges = strstr(name, "indptr") || strstr(name, "seqlens");
    char quoted[32];
    snprintf(quoted, sizeof quoted, "] = %d ", value);
    expect(t, ranges || strstr(t->error.message, quoted), "\"%s\" names another entry",
           t->error.message);
    note(t, "after the bad %s", name);
    return t->outcome == PASSED;
}

/* Near the old value, near an extent of the call, at the ends of int32, or anything. */
static int32_t arbitrary_index(trial *t, const op_call *call, int32_t old) {
    static const int32_t extremes[] = {INT32_MIN, INT32_MIN + 1, -1,       0, 1 << 24,
                                       1 << 30,   INT32_MAX - 1, INT32_MAX};
    const int64_t *shape =
        call->tensors[ref_between(&t->random, 0, OP_MAX_TENSORS - 1)].layout.shape;
    const int64_t nudge = ref_between(&t->random, -2, 2);
    switch (ref_between(&t->random, 0, 5)) {
    case 0:
        return extremes[ref_between(&t->random, 0, COUNT_OF(extremes) - 1)];
    case 1:
        return (int32_t)ref_bits(&t->random);
    case 2:
        return (int32_t)(shape[0] * (nudge > 0 ? shape[1] : 1) + ref_between(&t->random, -1, 1));
    case 3:
        return (int32_t)ref_between(&t->random, -2, 12);
    default:
        return (int32_t)(old + nudge);
    }
}

void check_arbitrary_indices(trial *t, const op_call *call, int rounds) {
    enum { MOST_CHANGES = 64 };
    const op_tensor *targets[OP_MAX_TENSORS];
    int count = 0;
    for (const op_tensor *x = call->tensors; x < call->tensors + OP_MAX_TENSORS; x++)
        if (x->layout.dtype == DCD_I32) targets[count++] = x;

    for (int round = 0; round < rounds && count > 0 && t->outcome == PASSED; round++) {
        const int changes = round % 8 == 7 ? MOST_CHANGES : 1 + round % 4;
        const op_tensor *x = NULL;
        int32_t *entries[MOST_CHANGES];
        int32_t old[MOST_CHANGES];
        size_t used = 0;
        for (int i = 0; i < changes; i++) {
            /* A storm stays in one tensor, or a bad indptr would hide all the rest. */
            if (!x || changes < MOST_CHANGES) x = targets[ref_between(&t->random, 0, count - 1)];
            const int64_t position = ref_between(&t->random, 0, element_count(*x) - 1);
            entries[i] = index_at(*x, position);
            old[i] = *entries[i];
            *entries[i] = arbitrary_index(t, call, old[i]);
            if (used < sizeof t->step)
                used += (size_t)snprintf(
                    t->step + used, sizeof t->step - used, "%s%s[%" PRId64 "]=%d", i ? " " : "",
                    op_table[call->op].tensors[x - call->tensors].name, position, *entries[i]);
        }
        judge(t, call, ANY_FAULT);
        for (int i = changes - 1; i >= 0; i--) *entries[i] = old[i];
    }
    note(t, "with the indices restored");
    check(t, call);
}

static void claim_written_tensors(const arena *m, const op_call *call) {
    clear_claims(m);
    for (int i = 0; i < op_table[call->op].tensor_count; i++) {
        const op_tensor *x = &call->tensors[i];
        if (!x->layout.dtype || op_table[call->op].tensors[i].role == DCD_INPUT) continue;
        for (int64_t row = 0; row < ref_row_count(x); row++)
            claim(&(claimer){m, call},
                  &(ref_row){i, ref_row_at(x, row) - (char *)x->data, ref_row_length(x),
                             x->layout.dtype == DCD_E2M1 ? DCD_U8 : x->layout.dtype});
    }
}

void check_racing_indices(trial *t, const op_call *call) {
    enum { REPEATS = 16 };
    static index_race race;
    op_call calls[REPEATS];
    for (int i = 0; i < REPEATS; i++) calls[i] = *call;
    claim_written_tensors(&t->memory, call);
    for (race.tensor = 0; race.tensor < op_table[call->op].tensor_count; race.tensor++) {
        const op_tensor x = call->tensors[race.tensor];
        if (x.layout.dtype != DCD_I32) continue;
        race.entries = element_count(x);
        if (!expect(t, race.entries <= MAX_RACE_ENTRIES, "the case has too many indices")) return;
        for (int64_t i = 0; i < race.entries; i++) {
            const int32_t sound = *index_at(x, i);
            race.versions[0][i] = race.versions[2][i] = sound;
            race.versions[1][i] = sound / 2;
            race.versions[3][i] = i % 2 ? arbitrary_index(t, call, sound) : sound;
        }
        note(t, "%s changes", op_table[call->op].tensors[race.tensor].name);
        if (!run_job(t, (job){&t->memory, calls, REPEATS, false, t->memory.after, &race})) return;
        arena_copy(&t->memory, t->memory.again, t->memory.after);
        inspect_windows(t, call);
    }
    note(t, "after the races");
    check(t, call);
}
