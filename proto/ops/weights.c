#include "proto/ops/weights.h"

#include <math.h>

/* A tile of the blocked scale layout covers 128 rows and 64 values of k. */
enum { TILE_ROWS = 128, TILE_K = 64, TILE_BYTES = 512, TOKENS_PER_PASS = 64 };

static int64_t units_in(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

dcd_code expect_stack(const op_call *call, int index, uint32_t dtypes, const char *pattern,
                      int ndim, const int64_t *dims, dcd_error *error) {
    const int skip = layout_of(call, index)->ndim == ndim - 1 && (dims[0] == 1 || dims[0] == ANY);
    return expect_tensor(call, index, dtypes, pattern, ndim - skip, dims + skip, error);
}

int32_t scale_rows_of(const op_call *call, int index, const weight_stack *stack) {
    if (!has(call, index)) return 0;
    return stack->format == DCD_E2M1 || extent(call, index, -2) == stack->rows ? 1 : GEMV_BLOCK;
}

dcd_code expect_scales(const op_call *call, int index, const weight_stack *stack,
                       dcd_error *error) {
    if (stack->format == DCD_E2M1) {
        TRY(expect_presence(call, index, true, "NVFP4 values", error));
        if (stack->blocked)
            EXPECT_STACK(index, PACKED(DCD_E4M3), "[matrices, blocked bytes]", stack->count,
                         units_in(stack->rows, TILE_ROWS) * units_in(stack->k, TILE_K) *
                             TILE_BYTES);
        else
            EXPECT_STACK(index, PACKED(DCD_E4M3), "[matrices, rows, K/16]", stack->count,
                         stack->rows, stack->k / GEMV_GROUP);
    } else if (stack->format != DCD_E4M3) {
        TRY(expect_presence(call, index, false, "16-bit weights", error));
    } else if (has(call, index)) {
        EXPECT_STACK(index, ONLY(DCD_F32), "[matrices, rows/128 or rows, K/128], rounded up",
                     stack->count, units_in(stack->rows, scale_rows_of(call, index, stack)),
                     units_in(stack->k, GEMV_BLOCK));
    }
    return DCD_OK;
}

dcd_code expect_alpha(const op_call *call, int index, const weight_stack *stack, dcd_error *error) {
    if (is_scalar(call, index)) return expect_scalar(call, index, error);
    EXPECT_STACK(index, ONLY(DCD_F32), "[], [E, 1] or [E, M]", stack->count,
                 extent(call, index, -1) == 1 ? 1 : stack->rows);
    return DCD_OK;
}

double passes_over_weights(double tokens) { return ceil(tokens / TOKENS_PER_PASS); }
