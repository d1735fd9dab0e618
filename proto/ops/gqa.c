/* The shape checks of gqa_decode and gqa_append. */
#include "proto/ops/attention_check.h"

#include <math.h>

/* How far each of GQA_CACHE_TENSORS lies from the first. */
enum { TO_VALUES = GQA_V_CACHE - GQA_K_CACHE, TO_SCALE = GQA_K_SCALE - GQA_K_CACHE };

static kv_format format_of(const op_call *call, int cache) {
    return dtype_of(call, cache) == DCD_BF16 ? KV_BF16 : KV_FP8;
}

static dcd_code check_caches(const op_call *call, int keys, int64_t columns, dcd_error *error) {
    const int values = keys + TO_VALUES;
    const dcd_layout *layout = layout_of(call, keys);
    EXPECT(keys, ONLY(DCD_BF16) | PACKED(DCD_E4M3), "[pages, page_size, KV, D]", ANY, ANY, ANY,
           columns);
    TRY(check_pages(call, keys, error));
    TRY(expect_tensor(call, values, ONLY(layout->dtype), "like k_cache", 4, layout->shape, error));
    for (int axis = 0; axis < 3; axis++)
        if (layout_byte_stride(layout, axis) != layout_byte_stride(layout_of(call, values), axis))
            REFUSE(values, "the strides of k_cache, %s", dims_to_text(4, layout->strides).text);
    const bool fp8 = format_of(call, keys) == KV_FP8;
    for (int scale = keys + TO_SCALE; scale <= values + TO_SCALE; scale++) {
        TRY(expect_presence(call, scale, fp8, fp8 ? "an fp8 cache" : "a bf16 cache", error));
        TRY(expect_scalar(call, scale, error));
    }
    return DCD_OK;
}

/* Gives the dense layout of q. */
static dcd_code check_heads(const op_call *call, int q, int keys, dcd_layout *dense,
                            dcd_error *error) {
    EXPECT(q, ONLY(DCD_BF16), "[T, H, D]", ANY, ANY, ANY);
    const int64_t heads = extent(call, q, 1), columns = extent(call, q, 2);
    if (columns != 64 && columns != 128 && columns != 256) REFUSE(q, "a D of 64, 128 or 256");
    if (heads < 1 || heads > GQA_MAX_HEADS) REFUSE(q, "1 to %d heads", GQA_MAX_HEADS);
    TRY(check_caches(call, keys, columns, error));
    const int64_t kv_heads = extent(call, keys, 2);
    if (kv_heads < 1 || heads % kv_heads != 0)
        REFUSE(keys, "[pages, page_size, KV, D], where KV divides the %d heads of q", (int)heads);
    *dense = dcd_dense(DCD_BF16, 3, layout_of(call, q)->shape);
    return DCD_OK;
}

static paged_cache cache_of(const op_call *call, int cache) {
    return (paged_cache){
        operand_of(call, cache, 4), operand_of(call, cache + TO_SCALE, 0),
        (int32_t)extent(call, cache, 0), (int32_t)extent(call, cache, 1),
        (int32_t)(extent(call, cache, 3) * (int64_t)dcd_dtype_size(dtype_of(call, cache)))};
}

dcd_code infer_gqa_decode(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    TRY(check_heads(call, GQA_Q, GQA_K_CACHE, &outputs[GQA_OUT], error));
    TRY(expect_tensor(call, GQA_OUTPUT_GATE, ONLY(DCD_BF16), "[T, H, D]", 3, outputs[GQA_OUT].shape,
                      error));
    TRY(check_requests(call, GQA_Q, GQA_QO_INDPTR, error));
    const int64_t batch = batch_of(call, GQA_Q, GQA_QO_INDPTR);
    EXPECT(GQA_KV_LENS, ONLY(DCD_I32), "[B]", batch);
    EXPECT(GQA_BLOCK_TABLE, ONLY(DCD_I32), "[B, max_pages]", batch, ANY);
    return check_reach(call, GQA_BLOCK_TABLE, extent(call, GQA_BLOCK_TABLE, 1), GQA_K_CACHE, error);
}

dcd_code bind_gqa_decode(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    attention_args *args = &checked->args.gqa_decode;
    attention_shape *shape = &args->shape;
    shape->format = format_of(call, GQA_K_CACHE);
    shape->addressing = KV_TABLE;
    shape->q_dtype = DCD_BF16;
    shape->tokens = (int32_t)extent(call, GQA_Q, 0);
    shape->kv_heads = (int32_t)extent(call, GQA_K_CACHE, 2);
    shape->heads = (int32_t)extent(call, GQA_Q, 1) / shape->kv_heads;
    shape->key_columns = shape->value_columns = (int32_t)extent(call, GQA_Q, 2);
    shape->batch = (int32_t)batch_of(call, GQA_Q, GQA_QO_INDPTR);
    shape->ragged = has(call, GQA_QO_INDPTR);
    shape->causal = true;
    shape->untyped_fp8 = dtype_of(call, GQA_K_CACHE) == DCD_U8;

    const double sm_scale = call->options[GQA_SM_SCALE];
    args->cache = cache_of(call, GQA_K_CACHE);
    args->values = call->tensors[GQA_V_CACHE].data;
    args->value_scale = call->tensors[GQA_V_SCALE].data;
    args->q = operand_of(call, GQA_Q, 3);
    args->qo_indptr = operand_of(call, GQA_QO_INDPTR, 1);
    args->kv_lens = operand_of(call, GQA_KV_LENS, 1);
    args->index = operand_of(call, GQA_BLOCK_TABLE, 2);
    args->index_entries = (int32_t)extent(call, GQA_BLOCK_TABLE, 1);
    args->number.qo_indptr = GQA_QO_INDPTR;
    args->number.kv_lens = GQA_KV_LENS;
    args->number.index = GQA_BLOCK_TABLE;
    args->sm_scale = (float)(isnan(sm_scale) ? 1 / sqrt(shape->key_columns) : sm_scale);
    args->gate = operand_of(call, GQA_OUTPUT_GATE, 3);
    args->out = operand_of(call, GQA_OUT, 3);
    count_attention(args, 2.0 * shape->kv_heads * args->cache.row_bytes, checked);
    return DCD_OK;
}

dcd_code infer_gqa_append(const op_call *call, dcd_layout *outputs, dcd_error *error) {
    TRY(check_heads(call, GQA_APPEND_Q, GQA_APPEND_K_CACHE, &outputs[GQA_APPEND_Q_OUT], error));
    const int64_t tokens = extent(call, GQA_APPEND_Q, 0), columns = extent(call, GQA_APPEND_Q, 2);
    const int64_t kv_heads = extent(call, GQA_APPEND_K_CACHE, 2);
    EXPECT(GQA_APPEND_K, ONLY(DCD_BF16), "[T, KV, D]", tokens, kv_heads, columns);
    EXPECT(GQA_APPEND_V, ONLY(DCD_BF16), "[T, KV, D]", tokens, kv_heads, columns);
    EXPECT(GQA_APPEND_SLOTS, ONLY(DCD_I32), "[T]", tokens);
    EXPECT(GQA_APPEND_Q_NORM, FLOAT_TYPES, "[D]", columns);
    EXPECT(GQA_APPEND_K_NORM, FLOAT_TYPES, "[D]", columns);
    return check_rotation(call, GQA_APPEND_POSITIONS, tokens, columns, error);
}

dcd_code bind_gqa_append(const op_call *call, op_checked *checked, dcd_error *error) {
    (void)error;
    gqa_append_args *args = &checked->args.gqa_append;
    args->shape.format = format_of(call, GQA_APPEND_K_CACHE);
    args->shape.columns = (int32_t)extent(call, GQA_APPEND_Q, 2);
    args->shape.untyped_fp8 = dtype_of(call, GQA_APPEND_K_CACHE) == DCD_U8;
    args->keys = cache_of(call, GQA_APPEND_K_CACHE);
    args->values = cache_of(call, GQA_APPEND_V_CACHE);
    args->q = operand_of(call, GQA_APPEND_Q, 3);
    args->k = operand_of(call, GQA_APPEND_K, 3);
    args->v = operand_of(call, GQA_APPEND_V, 3);
    args->slots = operand_of(call, GQA_APPEND_SLOTS, 1);
    args->q_norm = operand_of(call, GQA_APPEND_Q_NORM, 1);
    args->k_norm = operand_of(call, GQA_APPEND_K_NORM, 1);
    args->q_out = operand_of(call, GQA_APPEND_Q_OUT, 3);
    args->rotation = rotation_of(call, GQA_APPEND_POSITIONS, GQA_APPEND_INTERLEAVED);
    args->tokens = (int32_t)extent(call, GQA_APPEND_Q, 0);
    args->heads = (int32_t)extent(call, GQA_APPEND_Q, 1);
    args->kv_heads = (int32_t)extent(call, GQA_APPEND_K, 1);
    args->norm_eps = (float)call->options[GQA_APPEND_NORM_EPS];
    args->norm_offset = (float)call->options[GQA_APPEND_NORM_OFFSET];
    checked->empty = args->tokens == 0;
    checked->bytes = checked->work =
        2 * (bytes_of(call, GQA_APPEND_Q) + bytes_of(call, GQA_APPEND_K)) +
        2.0 * args->tokens * args->kv_heads * args->keys.row_bytes;
    return DCD_OK;
}
