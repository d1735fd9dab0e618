/* The shape checks of mla_decode and mla_append. */
#include "proto/ops/attention_check.h"

static bool find_format(const op_call *call, int kv, kv_format *format) {
    const dcd_dtype dtype = dtype_of(call, kv);
    const int64_t row = extent(call, kv, -1);
    if (row == MLA_KEY && dtype == DCD_BF16)
        *format = KV_BF16;
    else if (row == MLA_KEY && dtype == DCD_F16)
        *format = KV_F16;
    else if (row == MLA_KEY && (ONLY(dtype) & PACKED(DCD_E4M3)))
        *format = KV_FP8;
    else if (row == MLA_MXFP4_BYTES && (ONLY(dtype) & PACKED(DCD_E2M1)))
        *format = KV_MXFP4;
    else if (row == MLA_FP8_DS_BYTES && (ONLY(dtype) & PACKED(DCD_E4M3)))
        *format = KV_FP8_DS;
    else
        return false;
    return true;
}

/* [pages, page_size, row], or the same with a head axis of one entry before the row. */
static bool is_paged(const op_call *call, int index) {
    const int ndim = layout_of(call, index)->ndim;
    return ndim == 3 || (ndim == 4 && extent(call, index, 2) == 1);
}

static dcd_code check_cache(const op_call *call, int kv, int scale, kv_format *format,
                            dcd_error *error) {
    if (!is_paged(call, kv) || !find_format(call, kv, format))
        REFUSE(kv, "[pages, page_size, row], where a row is 576 bf16, f16 or e4m3 values, "
                   "288 bytes of mxfp4 or 656 bytes of fp8_ds");
    const int64_t pages = extent(call, kv, 0), page_size = extent(call, kv, 1);
    TRY(check_pages(call, kv, error));

    static const char *const names[] = {"a bf16 cache", "an f16 cache", "an fp8 cache",
                                        "an mxfp4 cache", "an fp8_ds cache"};
    TRY(expect_presence(call, scale, *format == KV_FP8 || *format == KV_MXFP4, names[*format],
                        error));
    if (*format != KV_MXFP4) return expect_scalar(call, scale, error);
    if (!(ONLY(dtype_of(call, scale)) & PACKED(DCD_E8M0)) || !is_paged(call, scale) ||
        extent(call, scale, 0) != pages || extent(call, scale, 1) != page_size ||
        extent(call, scale, -1) < MLA_MXFP4_SCALES)
        REFUSE(scale, "u8 or e8m0 [pages, page_size, 18 or more], here [%d, %d, 18 or more]",
               (int)pages, (int)page_size);
    return DCD_OK;
}

static operand paged_operand(const op_call *call, int index) {
    operand out = operand_of(call, index, 3);
    if (has(call, index) && is_paged(call, index))
        out.stride[2] = (int64_t)dcd_dtype_size(out.dtype);
    return out;
}

static void bind_cache(const op_call *call, int kv, int scale, kv_format *format,
                       paged_cache *cache) {
    find_format(call, kv, format);
    cache->kv = paged_operand(call, kv);
    cache->scale = paged_operand(call, scale);
    cache->pages = (int32_t)extent(call, kv, 0);
    cache->page_size = (int32_t)extent(call, kv, 1);
    cache->row_bytes = (int32_t)(extent(call, kv, -1) * (int64_t)dcd_dtype_size(cache->kv.dtype));
}

static double row_bytes(const paged_cache *cache, kv_format format) {
    return cache->row_bytes + (format == KV_MXFP4 ? MLA_MXFP4_SCALES : 0);
}

static bool is_untyped_fp8(const op_call *call, int kv, kv_format format) {
    return (format == KV_FP8 || format == KV_FP8_DS) && dtype_of(call, kv) == DCD_U8;
}

static kv_addressing addressing_of(const op_call *call) {
    if (has(call, MLA_KV_INDPTR)) return KV_CSR;
    return has(call, MLA_BLOCK_TABLE) ? KV_TABLE : KV_TOPK;
}

static int index_tensor(const op_call *call) {
    static const int tensors[] = {MLA_KV_INDICES, MLA_BLOCK_TABLE, MLA_TOPK_INDICES};
    return tensors[addressing_of(call)];
}

static int64_t index_entries(const op_call *call) {
    const int index = index_tensor(call);
    return has(call, index) ? extent(call, index, -1) : extent(call, MLA_KV, 0);
}

static dcd_code check_addressing(const op_call *call, dcd_error *error) {
    const int ways =
        has(call, MLA_KV_INDPTR) + has(call, MLA_BLOCK_TABLE) + has(call, MLA_TOPK_INDICES);
    if (ways != 1)
        return fail(error, DCD_BAD_ARGUMENT,
                    "got %d of kv_indptr, block_table and topk_indices, needs exactly one", ways);
    const kv_addressing way = addressing_of(call);
    const char *name = op_table[call->op].tensors[index_tensor(call)].name;
    if (way != KV_CSR) {
        TRY(expect_presence(call, MLA_KV_INDICES, false, name, error));
        TRY(expect_presence(call, MLA_KV_LENS, way == KV_TABLE, name, error));
    }

    TRY(check_requests(call, MLA_Q, MLA_QO_INDPTR, error));
    const int64_t batch = batch_of(call, MLA_Q, MLA_QO_INDPTR);
    EXPECT(MLA_KV_INDPTR, ONLY(DCD_I32), "[B + 1]", batch + 1);
    EXPECT(MLA_KV_INDICES, ONLY(DCD_I32), "[entries]", ANY);
    EXPECT(MLA_KV_LENS, ONLY(DCD_I32), "[B]", batch);
    EXPECT(MLA_BLOCK_TABLE, ONLY(DCD_I32), "[B, max_pages]", batch, ANY);
    EXPECT(MLA_TOPK_INDICES, ONLY(DCD_I32), "[T, k]", extent(call, MLA_Q, 0), ANY);
    if (way == KV_TOPK) return DCD_OK;
    return check_reach(call, index_tensor(call), index_entries(call), MLA_KV, error);
}

dcd_code infer_mla_decode(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    EXPECT(MLA_Q, HALF_TYPES | ONLY(DCD_E4M3) | ONLY(DCD_U8), "[T, H, 576]", ANY, ANY, MLA_KEY);
    const int64_t tokens = extent(call, MLA_Q, 0), heads = extent(call, MLA_Q, 1);
    if (heads < 1 || heads > MLA_MAX_HEADS) REFUSE(MLA_Q, "1 to %d heads", MLA_MAX_HEADS);
    const dcd_dtype q = dtype_of(call, MLA_Q);
    const bool q_fp8 = dcd_dtype_size(q) == 1;
    TRY(expect_presence(call, MLA_Q_SCALE, q_fp8, q_fp8 ? "an e4m3 q" : "a 16-bit q", error));
    TRY(expect_scalar(call, MLA_Q_SCALE, error));

    kv_format format;
    TRY(check_cache(call, MLA_KV, MLA_KV_SCALE, &format, error));
    if ((format == KV_BF16 || format == KV_F16) && q != dtype_of(call, MLA_KV))
        REFUSE(MLA_Q, "the dtype of kv, %s", dcd_dtype_name(dtype_of(call, MLA_KV)));
    TRY(check_addressing(call, error));
    if (call->options[MLA_Q_FP8] == Q_FP8_ALWAYS && call->options[MLA_BATCH_INVARIANT] != 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "q_fp8=always cannot be given with batch_invariant: its scale spans the batch");

    outputs[MLA_OUT] = dcd_dense(q == DCD_F16 ? DCD_F16 : DCD_BF16, DIMS(tokens, heads, MLA_VALUE));
    outputs[MLA_LSE] = dcd_dense(DCD_F32, DIMS(tokens, heads));
    return DCD_OK;
}

dcd_code bind_mla_decode(const op_call *call, op_checked *checked, dcd_error *error) {
    mla_decode_args *args = &checked->args.mla_decode;
    mla_decode_shape *shape = &args->shape;
    (void)error;
    bind_cache(call, MLA_KV, MLA_KV_SCALE, &shape->format, &args->cache);

    shape->addressing = addressing_of(call);
    shape->q_dtype = dtype_of(call, MLA_Q) == DCD_U8 ? DCD_E4M3 : dtype_of(call, MLA_Q);
    shape->tokens = (int32_t)extent(call, MLA_Q, 0);
    shape->heads = (int32_t)extent(call, MLA_Q, 1);
    shape->kv_heads = 1;
    shape->key_columns = MLA_KEY;
    shape->value_columns = MLA_VALUE;
    shape->batch = (int32_t)batch_of(call, MLA_Q, MLA_QO_INDPTR);
    shape->untyped_fp8 =
        is_untyped_fp8(call, MLA_KV, shape->format) || dtype_of(call, MLA_Q) == DCD_U8;
    shape->num_splits = (int32_t)call->options[MLA_NUM_SPLITS];
    shape->ragged = has(call, MLA_QO_INDPTR);
    shape->causal = call->options[MLA_CAUSAL] != 0;
    shape->capped = (float)call->options[MLA_LOGIT_CAP] > 0;
    shape->batch_invariant = call->options[MLA_BATCH_INVARIANT] != 0;
    if (shape->format == KV_FP8 && shape->q_dtype != DCD_E4M3 && !shape->batch_invariant)
        shape->q_fp8 = (q_fp8_mode)call->options[MLA_Q_FP8];

    args->q = operand_of(call, MLA_Q, 3);
    args->q.dtype = shape->q_dtype;
    args->q_scale = operand_of(call, MLA_Q_SCALE, 0);
    args->qo_indptr = operand_of(call, MLA_QO_INDPTR, 1);
    args->kv_indptr = operand_of(call, MLA_KV_INDPTR, 1);
    args->kv_lens = operand_of(call, MLA_KV_LENS, 1);
    args->index = operand_of(call, index_tensor(call), shape->addressing == KV_CSR ? 1 : 2);
    args->index_entries = (int32_t)index_entries(call);
    args->number.qo_indptr = MLA_QO_INDPTR;
    args->number.kv_indptr = MLA_KV_INDPTR;
    args->number.kv_lens = MLA_KV_LENS;
    args->number.index = (uint8_t)index_tensor(call);
    args->sm_scale = (float)call->options[MLA_SM_SCALE];
    args->logit_cap = (float)call->options[MLA_LOGIT_CAP];
    args->out = operand_of(call, MLA_OUT, 3);
    args->lse = operand_of(call, MLA_LSE, 2);

    count_attention(args, row_bytes(&args->cache, shape->format), checked);
    return DCD_OK;
}

dcd_code infer_mla_append(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    const int64_t tokens = extent(call, APPEND_ROWS, 0);
    kv_format format;
    EXPECT(APPEND_ROWS, HALF_TYPES, "[T, 576]", ANY, MLA_KEY);
    EXPECT(APPEND_SLOTS, ONLY(DCD_I32), "[T]", tokens);
    EXPECT(APPEND_NORM_WEIGHT, FLOAT_TYPES, "[512]", MLA_VALUE);
    EXPECT(APPEND_FREQUENCIES, ONLY(DCD_F32), "[32]", MLA_ROPE / 2);
    TRY(check_rotation(call, APPEND_POSITIONS, tokens, MLA_ROPE, error));
    if (has(call, APPEND_Q_OUT)) TRY(expect_presence(call, APPEND_Q_ROPE, true, "q_out", error));
    if (has(call, APPEND_Q_ROPE)) {
        const dcd_dtype dtype = dtype_of(call, APPEND_ROWS);
        TRY(expect_presence(call, APPEND_POSITIONS, true, "q_rope", error));
        EXPECT(APPEND_Q_ROPE, ONLY(dtype), "[T, H, 64]", tokens, ANY, MLA_ROPE);
        if (extent(call, APPEND_Q_ROPE, 1) > MLA_MAX_HEADS)
            REFUSE(APPEND_Q_ROPE, "at most %d heads", MLA_MAX_HEADS);
        outputs[APPEND_Q_OUT] = dcd_dense(dtype, 3, layout_of(call, APPEND_Q_ROPE)->shape);
    }
    return check_cache(call, APPEND_KV, APPEND_KV_SCALE, &format, error);
}

dcd_code bind_mla_append(const op_call *call, op_checked *checked, dcd_error *error) {
    mla_append_args *args = &checked->args.mla_append;
    bind_cache(call, APPEND_KV, APPEND_KV_SCALE, &args->shape.format, &args->cache);
    args->shape.rows_dtype = dtype_of(call, APPEND_ROWS);
    args->shape.untyped_fp8 = is_untyped_fp8(call, APPEND_KV, args->shape.format);
    args->rows = operand_of(call, APPEND_ROWS, 2);
    args->slots = operand_of(call, APPEND_SLOTS, 1);
    args->norm_weight = operand_of(call, APPEND_NORM_WEIGHT, 1);
    args->q_rope = operand_of(call, APPEND_Q_ROPE, 3);
    args->q_out = operand_of(call, APPEND_Q_OUT, 3);
    args->rotation = rotation_of(call, APPEND_POSITIONS, APPEND_INTERLEAVED);
    args->tokens = (int32_t)extent(call, APPEND_ROWS, 0);
    args->norm_eps = (float)call->options[APPEND_NORM_EPS];
    if (has(call, APPEND_Q_ROPE)) {
        TRY(expect_presence(call, APPEND_Q_OUT, true, "q_rope", error));
        args->heads = (int32_t)extent(call, APPEND_Q_ROPE, 1);
    }

    if (args->shape.format != KV_MXFP4) checked->written &= ~(1U << APPEND_KV_SCALE);
    checked->empty = args->tokens == 0;
    checked->bytes = checked->work = bytes_of(call, APPEND_ROWS) +
                                     2 * bytes_of(call, APPEND_Q_ROPE) +
                                     args->tokens * row_bytes(&args->cache, args->shape.format);
    return DCD_OK;
}
