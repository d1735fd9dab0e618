/* One row's tensors on the device, in as many sets as the calls rotate over. A family describes the
 * tensors and cuts samples out of them. Every row reuses one block of device memory. */
#ifndef DECODED_BENCH_WORKLOAD_H
#define DECODED_BENCH_WORKLOAD_H

#include "tests/bench/rig.h"
#include "tests/bench/rows.h"

typedef struct testbed {
    const backend *backend;
    const rig *rig;
    device_info device;
    backend_stream *stream;
    char *memory;
    uint64_t memory_bytes;
} testbed;

typedef struct workload_tensor {
    dcd_layout layout; /* dense */
    fill_spec fill;
    /* In place of `fill`. Each set takes the next entries, going round. */
    int32_t *indices;
    int64_t index_count;
    bool shared;     /* by all sets */
    char *data;      /* of set 0 */
    uint64_t stride; /* bytes from one set to the next */
} workload_tensor;

typedef struct workload {
    testbed *bed;
    const bench_row *row;
    op_id op;
    workload_tensor tensors[OP_MAX_TENSORS];
    uint64_t read_bytes, written_bytes; /* what one call must move */
    double flops;                       /* and its arithmetic, where that may take longer */
    int sets;
    int steps;          /* calls on each set in one replay, where calls differ; 0 is 1 */
    uint32_t constants; /* see op_context */
    struct host_block *blocks;
} workload;

typedef struct family {
    void (*describe)(workload *work);
    /* Copies a part of the last set to the host, results included, as a small call of its own.
     * There are two: one near the start of the call and one at its end. */
    dcd_code (*sample)(workload *work, bool at_end, op_call *call, dcd_error *error);
    void (*set_options)(const bench_row *row, double *options); /* may be NULL */
} family;

/* Describes the row and chooses the number of sets. Touches no device. */
void workload_init(workload *work, testbed *bed, const bench_row *row);
/* Places and fills the tensors, over those of any earlier workload. */
dcd_code workload_load(workload *work, dcd_error *error);
void workload_free(workload *work);
/* With the row's options, and no tensors. */
void workload_new_call(const workload *work, op_call *call);
void workload_call(const workload *work, int set, op_call *call);
/* Poisons the outputs and restores whatever a call updates. */
dcd_code workload_reset(const workload *work, dcd_error *error);
/* What a plain kernel moves in place of the call on that set, over the tensors. */
traffic workload_traffic(const workload *work, int set);

/* ---- For families ---- */

/* Zeroed host memory that lasts as long as the workload. Exits if there is none. */
void *workload_alloc(workload *work, size_t count, size_t size);
/* The call reads all of the tensor, or writes all of an output. */
void add_tensor(workload *work, int tensor, dcd_layout layout, fill_spec fill);
/* The call reads only `read_bytes` of it and writes `written_bytes`. */
void add_pool(workload *work, int tensor, dcd_layout layout, fill_spec fill, uint64_t read_bytes,
              uint64_t written_bytes);
void add_indices(workload *work, int tensor, dcd_layout layout, int32_t *indices, int64_t count);
/* `first` and the numbers after it, in random order. */
int32_t *shuffled(workload *work, int32_t first, int32_t count);
/* 0, `step` and so on: `count` + 1 entries. */
int32_t *multiples(workload *work, int32_t step, int32_t count);
/* How many pairs of a query and a cache row see each other, for `rows` in all requests together. */
static inline double causal_pairs(int batch, int queries, double rows) {
    return queries * (rows - batch * (queries - 1) / 2.0);
}
/* An entry of an index tensor of the last set. */
int32_t index_at(const workload *work, int tensor, int64_t position);

#endif
