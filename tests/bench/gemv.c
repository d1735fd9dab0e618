/* The gemv/ rows, on every weight code and every positive scale code. Routed calls share one pool
 * of experts, and each set chooses others. */
#include "tests/bench/samples.h"

enum { SAMPLED_ROWS = 64 };

static const fill_spec codes = {FILL_BYTES, 0, 255};
static const fill_spec scales = {FILL_BYTES, 0, 0x7E};
static const fill_spec values = {FILL_BF16, -2, 2};

/* A tensor with an axis of experts, of which the call reads some. */
static void add_weights(workload *work, int tensor, dcd_layout layout, fill_spec fill, int read,
                        bool shared) {
    add_pool(work, tensor, layout, fill, dcd_layout_span(&layout) / layout.shape[0] * read, 0);
    work->tensors[tensor].shared = shared;
}

void add_matrices(workload *work, matrix_tensors to, dcd_layout matrices, int read, bool shared) {
    const int64_t count = matrices.shape[0], m = matrices.shape[1], k = matrices.shape[2];
    if (matrices.dtype == DCD_BF16) {
        add_weights(work, to.w, matrices, values, read, shared);
        return;
    }
    if (matrices.dtype == DCD_E4M3) {
        add_weights(work, to.w, matrices, (fill_spec){FILL_E4M3, 0, 0}, read, shared);
    } else {
        add_weights(work, to.w, DCD_LAYOUT(DCD_E2M1, count, m, k / 2), codes, read, shared);
        add_weights(work, to.scale, DCD_LAYOUT(DCD_E4M3, count, m, k / GEMV_GROUP), scales, read,
                    shared);
    }
    add_weights(work, to.alpha, DCD_LAYOUT(DCD_F32, count, 1), (fill_spec){FILL_F32, 1e-5F, 2e-5F},
                read, shared);
}

static void describe(workload *work) {
    const gemv_sizes *sizes = &work->row->gemv;
    const int m = sizes->m;
    const int k = sizes->k;
    const int experts = sizes->experts ? sizes->experts : sizes->l;
    const int inputs = sizes->experts ? 1 : sizes->l;
    work->op = sizes->w_dtype == DCD_E2M1   ? OP_NVFP4_GEMV
               : sizes->w_dtype == DCD_E4M3 ? OP_FP8_GEMV
                                            : OP_GEMV;
    work->flops = 2.0 * sizes->l * sizes->tokens * m * k;
    add_matrices(work, (matrix_tensors){GEMV_W, GEMV_W_SCALE, GEMV_ALPHA},
                 DCD_LAYOUT(sizes->w_dtype, experts, m, k), sizes->l, sizes->experts > 0);
    if (sizes->x_dtype == DCD_E2M1) {
        add_tensor(work, GEMV_X, DCD_LAYOUT(DCD_E2M1, inputs, sizes->tokens, k / 2), codes);
        add_tensor(work, GEMV_X_SCALE, DCD_LAYOUT(DCD_E4M3, inputs, sizes->tokens, k / GEMV_GROUP),
                   scales);
    } else {
        add_tensor(work, GEMV_X, DCD_LAYOUT(sizes->x_dtype, inputs, sizes->tokens, k), values);
    }
    if (sizes->experts)
        add_indices(work, GEMV_EXPERT_IDS, DCD_LAYOUT(DCD_I32, sizes->l),
                    shuffled(work, 0, experts), experts);
    const dcd_dtype out_dtype = sizes->x_dtype == DCD_E2M1 ? DCD_F16 : sizes->x_dtype;
    add_tensor(work, GEMV_OUT, DCD_LAYOUT(out_dtype, sizes->l, sizes->tokens, m),
               (fill_spec){FILL_POISON, 0, 0});
}

/* A run of one matrix's rows, for every token. */
static dcd_code sample(workload *work, bool at_end, op_call *call, dcd_error *error) {
    const gemv_sizes *sizes = &work->row->gemv;
    const int64_t l = at_end ? sizes->l - 1 : 0;
    const int64_t first = at_end ? sizes->m - SAMPLED_ROWS : sizes->m / 3;
    const int64_t expert = sizes->experts ? index_at(work, GEMV_EXPERT_IDS, l) : l;
    const int64_t input = sizes->experts ? 0 : l;

    TRY(take_inner_range(work, call, GEMV_W, expert, first, SAMPLED_ROWS, error));
    TRY(take_inner_range(work, call, GEMV_W_SCALE, expert, first, SAMPLED_ROWS, error));
    TRY(take_range(work, call, GEMV_ALPHA, expert, 1, error));
    TRY(take_range(work, call, GEMV_X, input, 1, error));
    TRY(take_range(work, call, GEMV_X_SCALE, input, 1, error));
    TRY(take_range(work, call, GEMV_OUT, l, 1, error));
    narrow(&call->tensors[GEMV_OUT], 2, first, SAMPLED_ROWS);
    return DCD_OK;
}

const family gemv_family = {describe, sample, NULL};
