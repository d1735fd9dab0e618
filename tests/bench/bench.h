/* The method, for decoded-bench and for the script that times peers: load a row, check a kernel's
 * answer, time it, and time the floor. docs/benchmarks.md has the reasons. One thread only. */
#ifndef DECODED_BENCH_BENCH_H
#define DECODED_BENCH_BENCH_H

#include "kernels/backend.h"
#include "tests/bench/rows.h"

typedef struct bench bench;

/* Enqueues one call on the stream for that set of tensors. It may be captured in a graph. */
typedef dcd_code (*bench_kernel)(bench *session, int set, dcd_error *error);

dcd_code bench_open(const char *backend_name, bench **session, dcd_error *error);
void bench_close(bench *session);
const char *bench_backend_name(const bench *session);
const char *bench_device_name(const bench *session);
backend_stream *bench_stream(const bench *session);

/* The functions below are about the row that was loaded last. */
dcd_code bench_load(bench *session, const bench_row *row, dcd_error *error);
int bench_sets(const bench *session);
const char *bench_op(const bench *session);
/* The op's option of that number, as op_call holds it. */
double bench_option(const bench *session, int index);
/* DCD_NOT_FOUND if the row has no tensor of that name. */
dcd_code bench_tensor(const bench *session, const char *name, int set, op_tensor *tensor,
                      dcd_error *error);

/* The back end's own kernel, which needs a plan for each row. */
dcd_code bench_plan(bench *session, dcd_error *error);
dcd_code bench_launch(bench *session, int set, dcd_error *error);
/* `worst` is the largest relative L2 error of a sampled row. It must be within the op's limit, or
 * within `allowed`, which is for peers that are less accurate. */
dcd_code bench_check(bench *session, bench_kernel kernel, double allowed, double *worst,
                     dcd_error *error);
dcd_code bench_time(bench *session, bench_kernel kernel, double *us, dcd_error *error);
/* Overwrites the row's tensors, so it comes last. */
dcd_code bench_floor(bench *session, double *floor_us, double *target_us, dcd_error *error);

#endif
