/* Lays out a program's temporaries, so that two share memory only if no call lies within the lives
 * of both. All zeros is an empty table. */
#ifndef DECODED_KERNELS_PROGRAM_TEMPORARIES_H
#define DECODED_KERNELS_PROGRAM_TEMPORARIES_H

#include "proto/ops/ops.h"

#define MAX_TEMPORARY_BYTES ((uint64_t)1 << 40)

typedef struct temporary_table {
    struct temporary *all; /* by number, in order of first use */
} temporary_table;

/* Calls come in order. This one uses `part` of the temporary, whose `data` is an offset. */
dcd_code temporaries_note(temporary_table *table, uint16_t number, int call, const op_tensor *part,
                          bool writes, dcd_error *error);
/* False if the part has more bytes than the calls so far have written, or any beyond theirs. */
bool temporaries_may_hold(const temporary_table *table, uint16_t number, const op_tensor *part);
/* Gives the bytes that they take together. Each starts at a multiple of 256. */
dcd_code temporaries_lay_out(temporary_table *table, uint64_t *bytes, dcd_error *error);
uint64_t temporaries_offset(const temporary_table *table, uint16_t number);
void temporaries_free(temporary_table *table);

#endif
