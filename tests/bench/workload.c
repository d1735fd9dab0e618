/* Lays a row's tensors out in device memory, each with its sets side by side, and fills them. */
#include "tests/bench/workload.h"

#include <stdio.h>
#include <stdlib.h>
#include <utlist.h>

enum { MAX_EXTRA_SETS = 256, ALIGNMENT = 256 };

struct host_block {
    struct host_block *next;
    max_align_t data[];
};

static uint64_t aligned(uint64_t bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }
static uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

void *workload_alloc(workload *work, size_t count, size_t size) {
    struct host_block *block = calloc(1, sizeof *block + count * size);
    if (!block) {
        perror("decoded-bench");
        exit(EXIT_FAILURE);
    }
    LL_PREPEND(work->blocks, block);
    return block->data;
}

void workload_free(workload *work) {
    while (work->blocks) {
        struct host_block *block = work->blocks;
        work->blocks = block->next;
        free(block);
    }
}

void add_pool(workload *work, int tensor, dcd_layout layout, fill_spec fill, uint64_t read_bytes,
              uint64_t written_bytes) {
    work->tensors[tensor] = (workload_tensor){.layout = layout, .fill = fill};
    work->read_bytes += read_bytes;
    work->written_bytes += written_bytes;
}

void add_tensor(workload *work, int tensor, dcd_layout layout, fill_spec fill) {
    const uint64_t bytes = dcd_layout_span(&layout);
    const bool output = op_table[work->op].tensors[tensor].role == DCD_OUTPUT;
    add_pool(work, tensor, layout, fill, output ? 0 : bytes, output ? bytes : 0);
}

void add_indices(workload *work, int tensor, dcd_layout layout, int32_t *indices, int64_t count) {
    add_tensor(work, tensor, layout, (fill_spec){0});
    work->tensors[tensor].indices = indices;
    work->tensors[tensor].index_count = count;
}

int32_t *shuffled(workload *work, int32_t first, int32_t count) {
    int32_t *values = workload_alloc(work, count, sizeof *values);
    for (int32_t i = 0; i < count; i++) {
        const uint32_t other = random_bits(i) % (uint32_t)(i + 1);
        values[i] = values[other];
        values[other] = first + i;
    }
    return values;
}

int32_t *multiples(workload *work, int32_t step, int32_t count) {
    int32_t *values = workload_alloc(work, count + 1, sizeof *values);
    for (int32_t i = 0; i <= count; i++) values[i] = i * step;
    return values;
}

static int64_t entry_count(const workload_tensor *tensor) {
    return dcd_layout_span(&tensor->layout) / (int64_t)sizeof(int32_t);
}

int32_t index_at(const workload *work, int tensor, int64_t position) {
    const workload_tensor *index = &work->tensors[tensor];
    return index->indices[((work->sets - 1) * entry_count(index) + position) % index->index_count];
}

void workload_init(workload *work, testbed *bed, const bench_row *row) {
    *work = (workload){.bed = bed, .row = row};
    row->family->describe(work);

    const uint64_t least = bed->rig->caches_passed * bed->device.cache_bytes / work->read_bytes + 2;
    const uint64_t wanted = bed->rig->rotation_bytes / (work->read_bytes + work->written_bytes);
    work->sets = (int)larger(least, wanted < MAX_EXTRA_SETS ? wanted : MAX_EXTRA_SETS);
}

/* Of all its sets. */
static uint64_t tensor_bytes(const workload *work, const workload_tensor *tensor) {
    if (!tensor->layout.dtype) return 0;
    return aligned(dcd_layout_span(&tensor->layout)) * (tensor->shared ? 1 : work->sets);
}

static uint64_t traffic_stride(const workload *work) {
    return aligned(larger(work->read_bytes, work->written_bytes));
}

traffic workload_traffic(const workload *work, int set) {
    return (traffic){work->bed->memory + set * traffic_stride(work), work->read_bytes,
                     work->written_bytes};
}

static dcd_code reserve(testbed *bed, uint64_t bytes, dcd_error *error) {
    if (bytes <= bed->memory_bytes) return DCD_OK;
    if (bed->memory) bed->backend->scratch_free(bed->stream, bed->memory);
    bed->memory = NULL;
    bed->memory_bytes = 0;
    void *memory = NULL;
    TRY(bed->backend->scratch_alloc(bed->stream, bytes, &memory, error));
    bed->memory = memory;
    bed->memory_bytes = bytes;
    return DCD_OK;
}

static dcd_code place_tensors(workload *work, dcd_error *error) {
    uint64_t bytes = 0;
    for (int i = 0; i < OP_MAX_TENSORS; i++) bytes += tensor_bytes(work, &work->tensors[i]);
    TRY(reserve(work->bed, larger(bytes, work->sets * traffic_stride(work)), error));

    char *next = work->bed->memory;
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        workload_tensor *tensor = &work->tensors[i];
        if (!tensor->layout.dtype) continue;
        tensor->data = next;
        tensor->stride = tensor->shared ? 0 : tensor_bytes(work, tensor) / work->sets;
        next += tensor_bytes(work, tensor);
    }
    return DCD_OK;
}

static dcd_code upload_indices(workload *work, const workload_tensor *tensor, dcd_error *error) {
    const uint64_t bytes = tensor_bytes(work, tensor);
    const int64_t entries = entry_count(tensor);
    char *image = workload_alloc(work, bytes, 1);
    int64_t next = 0;
    for (int set = 0; set < work->sets; set++) {
        int32_t *values = (int32_t *)(image + set * tensor->stride);
        for (int64_t i = 0; i < entries; i++) {
            values[i] = tensor->indices[next++];
            if (next == tensor->index_count) next = 0;
        }
    }
    return work->bed->backend->copy(work->bed->stream, tensor->data, image, bytes, error);
}

static dcd_code fill_tensor(const workload *work, int index, dcd_error *error) {
    const workload_tensor *tensor = &work->tensors[index];
    return work->bed->rig->fill(work->bed->stream, (uint32_t *)tensor->data,
                                tensor_bytes(work, tensor) / sizeof(uint32_t), tensor->fill, index,
                                error);
}

dcd_code workload_load(workload *work, dcd_error *error) {
    TRY(place_tensors(work, error));
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        const workload_tensor *tensor = &work->tensors[i];
        if (tensor->indices)
            TRY(upload_indices(work, tensor, error));
        else if (tensor->data)
            TRY(fill_tensor(work, i, error));
    }
    return DCD_OK;
}

dcd_code workload_reset(const workload *work, dcd_error *error) {
    const op_info *op = &op_table[work->op];
    for (int i = 0; i < op->tensor_count; i++)
        if (work->tensors[i].data && op->tensors[i].role != DCD_INPUT)
            TRY(fill_tensor(work, i, error));
    return DCD_OK;
}

void workload_new_call(const workload *work, op_call *call) {
    op_call_init(call, work->op);
    if (work->row->family->set_options) work->row->family->set_options(work->row, call->options);
}

void workload_call(const workload *work, int set, op_call *call) {
    workload_new_call(work, call);
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        const workload_tensor *tensor = &work->tensors[i];
        if (!tensor->layout.dtype) continue;
        call->tensors[i].layout = tensor->layout;
        call->tensors[i].data = tensor->data + set * tensor->stride;
    }
}
