/* A program: a list of calls that is checked once and then run at any sizes up to its largest.
 *
 * An extent of a tensor may be open (DCD_TOKENS and the like), and then follows the sizes of a run.
 * Addresses and strides never do, so a run at n tokens uses the first n rows of the same memory.
 *
 * A tensor may be a temporary, which has a number in place of an address. It lives from the first
 * call that names it to the last, and shares memory with those that live at other times.
 *
 * A program is plain data that never changes, so any thread may read it. */
#ifndef DECODED_KERNELS_PROGRAM_PROGRAM_H
#define DECODED_KERNELS_PROGRAM_PROGRAM_H

#include "proto/ops/ops.h"

enum { PROGRAM_MAX_CALLS = 8192, PROGRAM_MAX_TEMPORARIES = 65535 };

typedef struct program_call {
    /* As for op_check, but with open extents. A temporary's `data` is an offset within it. */
    op_call call;
    uint16_t temporary[OP_MAX_TENSORS]; /* its number; 0 for a tensor that has an address */
} program_call;

typedef struct program {
    program_call *calls; /* here a temporary's offset counts from the start of them all */
    int count;
    dcd_sizes most; /* 0 for a count that no extent follows */
    /* Of each call: the tensors that it writes, and those that it reads and no earlier call writes.
     * The latter are op_context.constants, since a run starts after all earlier work has ended. */
    uint32_t *written, *constants;
    uint64_t temporary_bytes;
    double work; /* the sum of op_checked.work at the largest sizes */
} program;

/* Checks every call at the sizes `most`, and lays out the temporaries. It takes `calls`, which are
 * from malloc, also when it fails. `*failed_call` is -1 unless one call is to blame. */
dcd_code program_create(program_call *calls, int count, dcd_sizes most, program **created,
                        int *failed_call, dcd_error *error);
void program_free(program *p); /* NULL is fine */

/* bad_argument unless each open count is from 0 to its largest, and any other is 0. */
dcd_code program_check_sizes(const program *p, dcd_sizes sizes, dcd_error *error);
/* The same, and no open count may be 0, which is how a caller's mistake of leaving it out looks. */
dcd_code program_require_sizes(const program *p, dcd_sizes sizes, dcd_error *error);

/* One call at those sizes, with the temporaries starting at `temporaries`. NULL stands for an
 * address at which nothing else lies, for a call that will not be launched. */
op_call program_call_at(const program *p, int index, dcd_sizes sizes, char *temporaries);
/* That call, checked. */
dcd_code program_bind(const program *p, int index, dcd_sizes sizes, char *temporaries,
                      op_checked *checked, dcd_error *error);

#endif
