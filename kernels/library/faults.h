/* Where launches report a bad index. A graph keeps the address of its fault word for good, so a
 * word belongs not to a launch but to all that would describe a fault alike. */
#ifndef DECODED_KERNELS_LIBRARY_FAULTS_H
#define DECODED_KERNELS_LIBRARY_FAULTS_H

#include "kernels/backend.h"

enum { FAULT_WORDS = 1024 };

typedef struct fault_kind {
    op_id op;
    int32_t row_entries[OP_MAX_TENSORS];
} fault_kind;

/* Not thread-safe. */
typedef struct fault_table {
    slab_mapping words;
    fault_kind kinds[FAULT_WORDS];
    int count;
} fault_table;

dcd_code faults_open(fault_table *table, const backend *api, const device_info *device,
                     dcd_error *error);
/* The device's address of the word for this call. */
uint64_t *faults_word(fault_table *table, const op_checked *call);
/* Clears every word, and describes one that was set. */
dcd_code faults_collect(fault_table *table, dcd_error *error);

#endif
