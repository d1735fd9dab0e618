/* The vocabulary of the ops' shape checks. Every refusal names the tensor, what it got and what it
 * needs. The macros use the caller's `call` and `error`, and return on failure. */
#ifndef DECODED_PROTO_OPS_CHECK_H
#define DECODED_PROTO_OPS_CHECK_H

#include "proto/layout.h"
#include "proto/ops/ops.h"

#define ONLY(dtype) (1U << (dtype))
#define HALF_TYPES (ONLY(DCD_BF16) | ONLY(DCD_F16))
#define FLOAT_TYPES (HALF_TYPES | ONLY(DCD_F32))
#define PACKED(dtype) (ONLY(dtype) | ONLY(DCD_U8))

enum { ANY = -1 }; /* any extent below 2^31 */

#define DIMS(...) (int)COUNT_OF(((const int64_t[]){__VA_ARGS__})), ((const int64_t[]){__VA_ARGS__})
/* An absent tensor passes: op_check has seen to the required ones. */
#define EXPECT(index, dtypes, pattern, ...)                                                        \
    TRY(expect_tensor(call, index, dtypes, pattern, DIMS(__VA_ARGS__), error))
#define REFUSE(index, ...) return (refuse_tensor(call, index, error, __VA_ARGS__), DCD_BAD_ARGUMENT)

static inline const dcd_layout *layout_of(const op_call *call, int index) {
    return &call->tensors[index].layout;
}
static inline dcd_dtype dtype_of(const op_call *call, int index) {
    return layout_of(call, index)->dtype;
}
static inline bool has(const op_call *call, int index) {
    return dtype_of(call, index) != DCD_NO_DTYPE;
}
/* Negative axes count from the end. An axis that the tensor lacks has one entry. */
int64_t extent(const op_call *call, int index, int axis);
bool is_scalar(const op_call *call, int index);

/* "NAME: got LAYOUT, needs ..." */
void refuse_tensor(const op_call *call, int index, dcd_error *error, const char *needs, ...)
    __attribute__((format(printf, 4, 5)));
dcd_code expect_tensor(const op_call *call, int index, uint32_t dtypes, const char *pattern,
                       int ndim, const int64_t *dims, dcd_error *error);
dcd_code expect_scalar(const op_call *call, int index, dcd_error *error);
/* Whether the tensor must be there or must not, and why. */
dcd_code expect_presence(const op_call *call, int index, bool wanted, const char *reason,
                         dcd_error *error);
bool is_aligned(const op_call *call, int index);
/* Whether these tensors (bit i is tensor i) are aligned, with rows of a multiple of 8 elements. */
bool holds_octets(const op_call *call, uint32_t tensors);
dcd_code expect_aligned(const op_call *call, int index, dcd_error *error);

/* The tensor with `rank` axes: those it lacks are put in front, with stride 0. */
operand operand_of(const op_call *call, int index, int rank);
double bytes_of(const op_call *call, int index);

/* In a bind function, NAME_TENSORS(BIND_OPERAND) fills the fields that OP_OPERAND gave `args`. */
#define BIND_OPERAND(constant, name, rank, ...) args->name = operand_of(call, constant, rank);

/* Each family's check; see op_info. */
#define OP(constant, name, family, help)                                                           \
    dcd_code infer_##family(const op_call *call, dcd_layout *outputs, dcd_error *error);           \
    dcd_code bind_##family(const op_call *call, op_checked *checked, dcd_error *error);
#include "proto/ops/list.def"
#undef OP

#endif
