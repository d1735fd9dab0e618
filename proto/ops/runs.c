/* The shape checks of quantize_fp8, copy and random, which take tensors of any rank. */
#include "proto/ops/check.h"

#include <math.h>

/* Memory moves a short run in no fewer bytes than this. */
enum { SECTOR_BYTES = 32, WIDEST_UNIT = 16 };

/* The axes from `first` on, of two tensors whose extents agree there. */
static run_layout runs_of(const dcd_layout *src, const dcd_layout *dst, int first) {
    const int64_t src_size = (int64_t)dcd_dtype_size(src->dtype);
    const int64_t dst_size = (int64_t)dcd_dtype_size(dst->dtype);
    run_layout runs = {.count = 1, .length = 1};
    int end = src->ndim;
    for (; end > first; end--) {
        const int axis = end - 1;
        if (src->shape[axis] > 1 &&
            (src->strides[axis] != runs.length || dst->strides[axis] != runs.length))
            break;
        runs.length *= src->shape[axis];
    }
    for (int axis = first; axis < end; axis++) {
        const int64_t entries = src->shape[axis];
        if (entries < 2) {
            runs.count *= entries;
            continue;
        }
        const int64_t src_stride = src->strides[axis] * src_size;
        const int64_t dst_stride = dst->strides[axis] * dst_size;
        const int outer = runs.ndim - 1;
        const bool merges = outer >= 0 && runs.src_stride[outer] == src_stride * entries &&
                            runs.dst_stride[outer] == dst_stride * entries;
        const int at = merges ? outer : runs.ndim++;
        runs.shape[at] = merges ? runs.shape[at] * entries : entries;
        runs.src_stride[at] = src_stride;
        runs.dst_stride[at] = dst_stride;
        runs.count *= entries;
    }
    return runs;
}

static double run_work(const run_layout *runs, double element_bytes) {
    return (double)runs->count * fmax((double)runs->length * element_bytes, SECTOR_BYTES);
}

dcd_code infer_quantize_fp8(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    const dcd_layout *x = layout_of(call, QUANTIZE_X);
    if (!(ONLY(x->dtype) & HALF_TYPES)) REFUSE(QUANTIZE_X, "bf16 or f16");
    const bool as_bytes = dtype_of(call, QUANTIZE_OUT) == DCD_U8;
    const bool no_axes = has(call, QUANTIZE_SCALE) && layout_of(call, QUANTIZE_SCALE)->ndim == 0;
    outputs[QUANTIZE_OUT] = dcd_dense(as_bytes ? DCD_U8 : DCD_E4M3, x->ndim, x->shape);
    outputs[QUANTIZE_SCALE] = dcd_dense(DCD_F32, no_axes ? 0 : 1, (const int64_t[]){1});
    return DCD_OK;
}

dcd_code bind_quantize_fp8(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    quantize_fp8_args *args = &checked->args.quantize_fp8;
    args->shape.x_dtype = dtype_of(call, QUANTIZE_X);
    args->x = call->tensors[QUANTIZE_X].data;
    args->out = call->tensors[QUANTIZE_OUT].data;
    args->scale = call->tensors[QUANTIZE_SCALE].data;
    args->runs = runs_of(layout_of(call, QUANTIZE_X), layout_of(call, QUANTIZE_OUT), 0);
    checked->bytes = bytes_of(call, QUANTIZE_X) + bytes_of(call, QUANTIZE_OUT);
    checked->work = 2 * run_work(&args->runs, 2) + run_work(&args->runs, 1);
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}

static int64_t pairs_of(const op_call *call) {
    return extent(call, has(call, COPY_SRC_ROWS) ? COPY_SRC_ROWS : COPY_SRC, 0);
}

dcd_code infer_copy(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    (void)outputs;
    const dcd_layout *src = layout_of(call, COPY_SRC);
    if (src->ndim == 0 || src->shape[0] > INT32_MAX)
        REFUSE(COPY_SRC, "a first axis, of fewer than 2^31 rows");
    EXPECT(COPY_SRC_ROWS, ONLY(DCD_I32), "[pairs]", ANY);
    EXPECT(COPY_DST_ROWS, ONLY(DCD_I32), "[pairs]", pairs_of(call));

    const dcd_layout *dst = layout_of(call, COPY_DST);
    dcd_layout wanted = *src;
    wanted.shape[0] = has(call, COPY_DST_ROWS) ? extent(call, COPY_DST, 0) : pairs_of(call);
    bool matches = dst->dtype == wanted.dtype && dst->ndim == wanted.ndim;
    for (int axis = 0; matches && axis < dst->ndim; axis++)
        matches = dst->shape[axis] == wanted.shape[axis];
    if (!matches) REFUSE(COPY_DST, "%s, to match src", layout_to_text(&wanted).text);
    if (dst->shape[0] > INT32_MAX) REFUSE(COPY_DST, "fewer than 2^31 rows");
    return DCD_OK;
}

dcd_code bind_copy(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    copy_args *args = &checked->args.copy;
    args->src = operand_of(call, COPY_SRC, 1);
    args->dst = operand_of(call, COPY_DST, 1);
    args->src_rows = operand_of(call, COPY_SRC_ROWS, 1);
    args->dst_rows = operand_of(call, COPY_DST_ROWS, 1);
    args->pairs = (int32_t)pairs_of(call);
    args->src_count = (int32_t)extent(call, COPY_SRC, 0);
    args->dst_count = (int32_t)extent(call, COPY_DST, 0);
    args->row = runs_of(layout_of(call, COPY_SRC), layout_of(call, COPY_DST), 1);
    args->row.length *= (int64_t)dcd_dtype_size(args->src.dtype);

    uint64_t bits = WIDEST_UNIT | (uintptr_t)args->src.data | (uintptr_t)args->dst.data |
                    (uint64_t)(args->src.stride[0] | args->dst.stride[0] | args->row.length);
    for (int axis = 0; axis < args->row.ndim; axis++)
        bits |= (uint64_t)(args->row.src_stride[axis] | args->row.dst_stride[axis]);
    args->shape.unit = 1 << __builtin_ctzll(bits);

    checked->bytes = 2.0 * args->pairs * (double)args->row.count * (double)args->row.length;
    checked->work = 2.0 * args->pairs * run_work(&args->row, 1);
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}

dcd_code infer_random(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    (void)outputs;
    if (!(ONLY(dtype_of(call, RANDOM_OUT)) & (FLOAT_TYPES | ONLY(DCD_E4M3) | ONLY(DCD_E2M1))))
        REFUSE(RANDOM_OUT, "f32, bf16, f16, e4m3 or e2m1");
    return DCD_OK;
}

dcd_code bind_random(const op_call *call, op_checked *checked, dcd_error *error) {
    enum { ELEMENT_WORK = 16 }; /* a draw takes as long as moving this many bytes */
    (void)error;
    random_args *args = &checked->args.random;
    args->shape.dtype = dtype_of(call, RANDOM_OUT);
    args->out = call->tensors[RANDOM_OUT].data;
    args->runs = runs_of(layout_of(call, RANDOM_OUT), layout_of(call, RANDOM_OUT), 0);
    args->seed = (uint64_t)call->options[RANDOM_SEED];
    args->mean = (float)call->options[RANDOM_MEAN];
    args->deviation = (float)call->options[RANDOM_DEVIATION];
    checked->bytes = bytes_of(call, RANDOM_OUT);
    checked->work = run_work(&args->runs, ELEMENT_WORK);
    checked->empty = checked->bytes == 0;
    return DCD_OK;
}
