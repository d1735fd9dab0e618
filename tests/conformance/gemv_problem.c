#include "tests/conformance/gemv_problem.h"

#include <math.h>
#include <sys/param.h>

enum { LARGEST_SCALE = 0x7E };

const gemv_kind GEMV_KINDS[] = {
    {"nvfp4_gemv/bf16", DCD_E2M1, DCD_BF16},
    {"nvfp4_gemv/f16", DCD_E2M1, DCD_F16},
    {"nvfp4_gemv/nvfp4", DCD_E2M1, DCD_E2M1},
    {"gemv/bf16", DCD_BF16, DCD_BF16},
    {"gemv/f16", DCD_F16, DCD_F16},
    {"gemv/f16_by_bf16", DCD_F16, DCD_BF16},
    {"fp8_gemv/bf16", DCD_E4M3, DCD_BF16},
    {"fp8_gemv/blocks", DCD_E4M3, DCD_BF16, GEMV_BLOCK},
    {"fp8_gemv/rows", DCD_E4M3, DCD_BF16, 1},
    {"fp8_gemv/f16_blocks", DCD_E4M3, DCD_F16, GEMV_BLOCK},
    {0},
};

uint8_t *scale_at(op_tensor scales, int64_t matrix, int64_t row, int64_t group, int64_t k) {
    const int64_t *strides = scales.layout.strides;
    const int64_t within =
        scales.layout.ndim == 2 ? ref_blocked_offset(row, group, k) : row * strides[1] + group;
    return (uint8_t *)scales.data + matrix * strides[0] + within;
}

op_tensor new_scales(trial *t, dcd_dtype dtype, int scale_rows, bool blocked, dims stack) {
    const int64_t count = stack.extents[0], rows = stack.extents[1], k = stack.extents[2];
    if (dtype == DCD_E4M3 && scale_rows)
        return uniform(t, DCD_F32, SHAPE(count, howmany(rows, scale_rows), howmany(k, GEMV_BLOCK)),
                       0.2, 1.8);
    if (dtype != DCD_E2M1) return (op_tensor){0};
    const int64_t groups = k / GEMV_GROUP;
    const op_tensor scales = blank(t, DCD_E4M3,
                                   blocked ? SHAPE(count, howmany(rows, 128) * howmany(k, 64) * 512)
                                           : SHAPE(count, rows, groups));
    if (!blocked) ref_fill_bytes(&t->random, &scales, 0, LARGEST_SCALE);
    for (int64_t row = 0; blocked && row < count * rows; row++)
        for (int64_t group = 0; group < groups; group++)
            *scale_at(scales, row / rows, row % rows, group, k) =
                (uint8_t)ref_between(&t->random, 0, LARGEST_SCALE);
    return scales;
}

op_tensor new_matrices(trial *t, dcd_dtype dtype, int count, int rows, int k) {
    if (dtype != DCD_E2M1) return normal(t, dtype, SHAPE(count, rows, k), deviation_of(dtype));
    const op_tensor packed = blank(t, dtype, SHAPE(count, rows, k / 2));
    ref_fill_bytes(&t->random, &packed, 0, 255);
    return packed;
}

double deviation_of(dcd_dtype dtype) {
    return dtype == DCD_E2M1 ? 290 : dtype == DCD_E4M3 ? 100 : 1;
}

op_tensor new_norm_weight(trial *t, int k) {
    static const dcd_dtype types[] = {DCD_BF16, DCD_BF16, DCD_F32, DCD_F16};
    const packing gaps = t->packing;
    t->packing = gaps == SKEWED ? PADDED : gaps;
    const op_tensor weight = uniform(t, types[ref_between(&t->random, 0, 3)], SHAPE(k), -0.7, 1.5);
    t->packing = gaps;
    return weight;
}

double usual_alpha(const gemv_kind *kind, int k) {
    return 8 / sqrt(k) / deviation_of(kind->w) / deviation_of(kind->x);
}

/* Tokens of very different sizes, so that each needs its own norm. */
static void add_norm(trial *t, op_call *call, int k) {
    const op_tensor x = call->tensors[GEMV_X];
    for (int64_t n = 0; n < x.layout.shape[1]; n++) {
        const op_tensor token = slice(x, 1, n, 1);
        const double size = pow(3, (double)(n % 5 - 2));
        ref_fill_uniform(&t->random, &token, -size, size);
    }
    call->tensors[GEMV_NORM_WEIGHT] = new_norm_weight(t, k);
    call->options[GEMV_NORM_OFFSET] = (double)ref_between(&t->random, 0, 1);
    call->options[GEMV_NORM_EPS] = 0.01;
}

op_call build_gemv(trial *t, const gemv_kind *kind, gemv_problem p) {
    op_call call = new_call(kind->w == DCD_E2M1   ? OP_NVFP4_GEMV
                            : kind->w == DCD_E4M3 ? OP_FP8_GEMV
                                                  : OP_GEMV);
    op_tensor *tensors = call.tensors;
    const int experts = MAX(p.experts, 1), rows = p.form & WITH_SWIGLU ? 2 * p.m : p.m;
    const int products = p.routed ? p.routed : experts, inputs = p.shared_x ? 1 : products;
    tensors[GEMV_W] = new_matrices(t, kind->w, experts, rows, p.k);
    tensors[GEMV_X] = new_matrices(t, kind->x, inputs, p.n, p.k);
    tensors[GEMV_W_SCALE] =
        new_scales(t, kind->w, kind->scale_rows, p.blocked, SHAPE(experts, rows, p.k));
    tensors[GEMV_X_SCALE] = new_scales(t, kind->x, 0, p.blocked, SHAPE(inputs, p.n, p.k));
    /* SiLU bends between -4 and 4. */
    tensors[GEMV_ALPHA] = scalar(t, usual_alpha(kind, p.k) / (p.form & WITH_SWIGLU ? 4 : 1));
    if (p.routed) tensors[GEMV_EXPERT_IDS] = blank(t, DCD_I32, SHAPE(p.routed));
    for (int l = 0; l < p.routed; l++)
        set_value(tensors[GEMV_EXPERT_IDS], l, (double)ref_between(&t->random, 0, experts - 1));
    if (p.blocked && kind->w == DCD_E2M1) call.options[GEMV_SCALE_LAYOUT] = 1;
    if (p.out) call.options[GEMV_OUT_DTYPE] = p.out == DCD_F16 ? 0 : p.out == DCD_BF16 ? 1 : 2;
    if (p.form & WITH_NORM) add_norm(t, &call, p.k);
    if (p.form & WITH_SWIGLU) call.options[GEMV_ACTIVATION] = GEMV_SWIGLU;
    add_outputs(t, &call);
    if (p.form & WITH_RESIDUAL)
        tensors[GEMV_RESIDUAL] =
            normal(t, tensors[GEMV_OUT].layout.dtype, SHAPE(products, p.n, p.m), 3);
    return call;
}

void check_gemv(trial *t, const gemv_kind *kind, gemv_problem p) {
    const op_call call = build_gemv(t, kind, p);
    check(t, &call);
}
