/* The catalogue, made from each op's declaration. declare.h explains the words defined here. */
#include "proto/ops/check.h"

#include <float.h>
#include <math.h>

/* Traits, as one number: the role, OPTIONAL, the catalogue's traits, and the MAY_BE bits. */
#define INPUT ((uint64_t)DCD_INPUT)
#define OUTPUT ((uint64_t)DCD_OUTPUT)
#define UPDATED ((uint64_t)DCD_UPDATED)
#define OPTIONAL 4U
#define INDEX (DCD_TRAIT_INDEX << 8)
#define SCALAR (DCD_TRAIT_SCALAR << 8)
#define WEIGHT (DCD_TRAIT_WEIGHT << 8)
#define ALIGNED (DCD_TRAIT_ALIGNED << 8)
#define MAY_BE(tensor) (UINT64_C(1) << 32 << (tensor))
#define TENSOR(constant, tensor, rank, bits, text)                                                 \
    [constant] = {.name = #tensor,                                                                 \
                  .role = (dcd_role)((bits)&3),                                                    \
                  .optional = ((bits)&OPTIONAL) != 0,                                              \
                  .help = (text),                                                                  \
                  .traits = (uint32_t)(bits) >> 8,                                                 \
                  .may_be = (uint32_t)((bits) >> 32)},

#define BY_TENSORS NAN
#define REQUIRED INFINITY
#define DEFAULT(value)                                                                             \
    .initial = (double)(value) == REQUIRED ? NAN : (double)(value),                                \
    .required = (double)(value) == REQUIRED
#define NUMBER(value, low) DEFAULT(value), .kind = DCD_OPTION_FLOAT, .least = (low), .most = FLT_MAX
#define WHOLE(value, low, high)                                                                    \
    DEFAULT(value), .kind = DCD_OPTION_INT, .least = (low), .most = (high)
#define FLAG(value) DEFAULT(value), .kind = DCD_OPTION_BOOL, .most = 1
#define CHOICE(value, ...)                                                                         \
    DEFAULT(value), .kind = DCD_OPTION_CHOICE, .choices = (const char *const[]) {                  \
        __VA_ARGS__, NULL                                                                          \
    }
#define OPTION(constant, option, fields, text)                                                     \
    [constant] = {.name = #option, .help = (text), fields},

/* Each list ends with an empty entry, since it may have no other. */
#define OP(constant, name, family, help)                                                           \
    static const dcd_tensor_info name##_tensors[] = {constant##_TENSORS(TENSOR){0}};               \
    static const dcd_option_info name##_options[] = {constant##_OPTIONS(OPTION){0}};               \
    _Static_assert(COUNT_OF(name##_tensors) - 1 <= OP_MAX_TENSORS, "raise OP_MAX_TENSORS");        \
    _Static_assert(COUNT_OF(name##_options) - 1 <= OP_MAX_OPTIONS, "raise OP_MAX_OPTIONS");        \
    _Static_assert(offsetof(family##_args, shape) == 0, "args begin with the shape");
#include "proto/ops/list.def"
#undef OP

const op_info op_table[OP_COUNT] = {
#define OP(constant, op, family, text)                                                             \
    [OP_##constant] = {.name = #op,                                                                \
                       .help = (text),                                                             \
                       .tensors = op##_tensors,                                                    \
                       .options = op##_options,                                                    \
                       .tensor_count = COUNT_OF(op##_tensors) - 1,                                 \
                       .option_count = COUNT_OF(op##_options) - 1,                                 \
                       .infer = infer_##family,                                                    \
                       .bind = bind_##family,                                                      \
                       .shape_size = sizeof(family##_shape)},
#include "proto/ops/list.def"
#undef OP
};
