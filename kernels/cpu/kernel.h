/* What the CPU kernels share: how one is planned and launched, and how it reads its indices.
 *
 * A kernel is a function that runs on its stream's thread and spreads items over the pool. Each
 * output belongs to one item, whose arithmetic does not depend on how items are cut or shared out,
 * so the bits are the same for any number of threads and in any batch. */
#ifndef DECODED_KERNELS_CPU_KERNEL_H
#define DECODED_KERNELS_CPU_KERNEL_H

#include "kernels/backend.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/rows.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

#define OP(constant, name, family, help) extern const op_kernel cpu_op_##family;
#include "proto/ops/list.def"
#undef OP
/* Every family of ops has one of these, or the library does not link. */
#define CPU_KERNEL(family, plan) const op_kernel cpu_op_##family = {plan, cpu_launch}

typedef struct cpu_call cpu_call;
typedef void kernel_function(const cpu_call *call);

struct cpu_call {
    kernel_function *run;
    op_args args;
    void *workspace;
    uint64_t *fault;
};

/* A plan names the function, so that one launch serves every op. */
dcd_code cpu_plan(op_plan *plan, kernel_function *run, uint64_t workspace_bytes);
dcd_code cpu_launch(const op_plan *plan, const op_args *args, const op_context *context,
                    dcd_error *error);

/* Kernels widen a row of any length in pieces of this many values. */
enum { ROW_PIECE = 1024 };

/* The `grain` for items that each move about this many bytes. */
int64_t grain_for(int64_t item_bytes);

static inline bool present(const operand *tensor) { return tensor->dtype != DCD_NO_DTYPE; }

/* The address of tensor[i, j], or of tensor[i] with j = 0. */
static inline char *address(const operand *tensor, int64_t i, int64_t j) {
    return tensor->data + i * tensor->stride[0] + j * tensor->stride[1];
}

/* Exactly one load: the client may change an index at any time, and the value that is checked must
 * be the one that is used. */
static inline int32_t read_index(const operand *tensor, int64_t i, int64_t j) {
    return __atomic_load_n((const int32_t *)address(tensor, i, j), __ATOMIC_RELAXED);
}

/* Records bad_index, and returns false so that a check can end with it. */
bool report_index(const cpu_call *call, int tensor, int64_t position, int32_t value);

/* Copies qo_indptr or cu_seqlens, which is the op's `tensor`, to `offsets` [batch + 1]. If they are
 * negative, fall, pass `tokens` or give a request more than `most`, it reports that and gives all
 * zeros: no request then owns a token. */
void read_token_offsets(const cpu_call *call, const operand *source, int tensor, int32_t batch,
                        int32_t tokens, int32_t most, int32_t *offsets);

typedef struct run_offsets {
    int64_t src, dst;
} run_offsets;

run_offsets locate_run(const run_layout *layout, int64_t run);

static inline int64_t divide_up(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }
static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }
static inline float silu(float x) { return x * sigmoid(x); }

#endif
