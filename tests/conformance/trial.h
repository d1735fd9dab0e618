/* What a case is written with. A case builds tensors in the arena and hands its calls to `check`:
 *
 *     if (begin(t, SMALL, "op/what/%d", n)) {
 *         op_call call = new_call(OP_...);
 *         call.tensors[...] = normal(t, DCD_BF16, SHAPE(n, 576), 1);
 *         add_outputs(t, &call);
 *         check(t, &call);
 *     }
 *
 * Only a case's first failure is reported, and its later checks do nothing. */
#ifndef DECODED_TESTS_TRIAL_H
#define DECODED_TESTS_TRIAL_H

#include "tests/conformance/runner.h"
#include "tests/reference/numbers.h"
#include "tests/reference/reference.h"

typedef enum outcome { PASSED, FAILED, SKIPPED } outcome;

/* How new tensors lie in memory. */
typedef enum packing {
    DENSE,
    PADDED, /* start and strides are multiples of 16 bytes but not of 32, with gaps between rows */
    SKEWED, /* likewise, but multiples of the element alone */
} packing;
extern const char *const PACKING_NAMES[];

typedef struct trial {
    runner *runner;
    arena memory;
    ref_random random; /* seeded by the case's name */
    packing packing;
    outcome outcome;
    char step[96];    /* see `note` */
    char report[800]; /* why the case failed or was skipped */
    dcd_error error;  /* of the last run */
    double margin;    /* the worst row error of the case's largest output, for --verbose */
} trial;

/* SMALL cases are quick enough for a sanitizer or an emulator, and reach every kernel. */
typedef enum case_size { SMALL, LARGE } case_size;

#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

/* Ends the case before, and says whether this one is to run. */
bool begin(trial *t, case_size size, const char *name, ...) PRINTF_LIKE(3);
void trial_reset(trial *t, uint64_t seed);
/* Says where a case with several checks has got to, should the next one fail. */
void note(trial *t, const char *format, ...) PRINTF_LIKE(2);
/* Fails the case unless `condition` holds. Returns whether the case is still passing. */
bool expect(trial *t, bool condition, const char *format, ...) PRINTF_LIKE(3);
void skip(trial *t, const char *reason);

/* ---- Tensors. They start as NaN, or -1 for indices. ---- */

typedef struct dims {
    int ndim;
    int64_t extents[DCD_MAX_DIMS];
} dims;
#define SHAPE(...) ((dims){COUNT_OF(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

op_call new_call(op_id op);
op_tensor blank(trial *t, dcd_dtype dtype, dims shape);
op_tensor normal(trial *t, dcd_dtype dtype, dims shape, double deviation);
op_tensor uniform(trial *t, dcd_dtype dtype, dims shape, double least, double most);
op_tensor scalar(trial *t, double value);
op_tensor indices(trial *t, dims shape, const int32_t *values);
/* Takes no memory but for the entries of its first axis that `open_entry` is asked for. */
op_tensor sparse(trial *t, dcd_layout layout);
op_tensor open_entry(trial *t, op_tensor whole, int64_t index);
/* Gives the call every output that it lacks, optional ones too. */
void add_outputs(trial *t, op_call *call);

op_tensor slice(op_tensor whole, int axis, int64_t first, int64_t count);
/* Without the axis, which has one entry; or with such an axis added. */
op_tensor squeeze(op_tensor whole, int axis);
op_tensor unsqueeze(op_tensor whole, int axis);
void poison(op_tensor x);
/* Elements by their row-major position. */
double value_at(op_tensor x, int64_t position);
void set_value(op_tensor x, int64_t position, double value);
/* In a dense bf16 or f16 tensor. No double converts to one. */
void set_signalling_nan(op_tensor x, int64_t position);
int32_t *index_at(op_tensor x, int64_t position);
int64_t element_count(op_tensor x);
/* `count` different numbers from `first` up, in random order. The caller frees them. */
int32_t *shuffled(trial *t, int32_t first, int32_t count);

/* ---- Running. Each leaves the tensors as they were, and the results for `result_of`. ---- */

/* Runs the call, plainly and then recorded, and checks that it succeeds, that its results are the
 * reference's, that no other byte changed, and that both runs gave the same bits. */
bool check(trial *t, const op_call *call);
/* Likewise, but it must be bad_index, and name an entry of that tensor and the entry's value. */
bool check_bad_index(trial *t, const op_call *call, int tensor);
/* Does that with `value` at `position` of the tensor, and then puts the old value back. */
bool check_bad_value(trial *t, const op_call *call, int tensor, int64_t position, int32_t value);
/* Over and over, changes a few entries of the call's index tensors to arbitrary values and checks
 * whatever the reference then expects. */
void check_arbitrary_indices(trial *t, const op_call *call, int rounds);
/* Runs the call while each of its index tensors, in turn, changes under it. Its results are then
 * unspecified, but it may write nothing else, and must leave its plan fit for the next call. */
void check_racing_indices(trial *t, const op_call *call);
/* Runs the calls once, back to back, and checks only that they end with `wanted`. */
bool run_calls(trial *t, const op_call *calls, int count, bool recorded, dcd_code wanted);

/* The tensor as the last run left it. */
op_tensor result_of(const trial *t, op_tensor x);
/* Makes the last run's results the contents of the tensors. */
void keep_results(trial *t);
/* Copies between tensors of one shape and dtype. */
void copy_tensor(op_tensor to, op_tensor from);
bool expect_same_bits(trial *t, op_tensor got, op_tensor wanted, const char *what);

/* SUITE(name) { ... } in a file cases_*.c is a function of cases, which the program finds by
 * itself. */
void add_suite(void (*cases)(trial *t));
#define SUITE(name)                                                                                \
    static void name##_suite(trial *t);                                                            \
    __attribute__((constructor)) static void add_##name##_suite(void) { add_suite(name##_suite); } \
    static void name##_suite(trial *t)

#endif
