/* Errors, dtypes and the op catalogue: the vocabulary that every part of decoded shares.
 *
 * Nothing here blocks or allocates. Every returned string is static. Enum values never change. */
#ifndef DECODED_TYPES_H
#define DECODED_TYPES_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* X(constant, wire name, meaning). New codes go at the end. */
#define DCD_CODE_MAP(X)                                                                            \
    X(OK, "ok", "success")                                                                         \
    X(BAD_ARGUMENT, "bad_argument", "a name, dtype, shape, stride or option is wrong")             \
    X(BAD_INDEX, "bad_index", "a value inside an index tensor is out of range")                    \
    X(BAD_MESSAGE, "bad_message", "a message does not follow the protocol")                        \
    X(BAD_HANDLE, "bad_handle", "a handle is stale or belongs to another client")                  \
    X(NOT_FOUND, "not_found", "nothing is published under that name")                              \
    X(EXISTS, "exists", "the name is taken")                                                       \
    X(DENIED, "denied", "the caller may not do that")                                              \
    X(IN_USE, "in_use", "a prepared step still uses it")                                           \
    X(LIMIT, "limit", "a documented limit was reached")                                            \
    X(OUT_OF_MEMORY, "out_of_memory", "memory or file descriptors ran out")                        \
    X(BUSY, "busy", "the client's queue is full")                                                  \
    X(DEADLINE, "deadline", "the deadline passed before the work started")                         \
    X(TIMEOUT, "timeout", "the wait ended first; the request may still complete")                  \
    X(OUT_OF_ORDER, "out_of_order", "an earlier numbered request did not arrive in time")          \
    X(EXPIRED, "expired", "the daemon no longer knows this client; its buffers are gone")          \
    X(OUTCOME_UNKNOWN, "outcome_unknown", "the request may have run, in whole or in part")         \
    X(UNSUPPORTED, "unsupported", "this back end, transport or version cannot do that")            \
    X(NO_DEVICE, "no_device", "there is no such GPU")                                              \
    X(DEVICE_ERROR, "device_error", "the GPU or its driver failed")                                \
    X(DISCONNECTED, "disconnected", "the daemon cannot be reached")                                \
    X(FORKED, "forked", "the library cannot be used in a forked child")                            \
    X(IO, "io", "a file or system call failed")

typedef enum dcd_code {
#define X(constant, name, meaning) DCD_##constant,
    DCD_CODE_MAP(X)
#undef X
} dcd_code;

#define DCD_MESSAGE_SIZE 508

/* Filled by a function that fails. Every `dcd_error *` parameter may be NULL. */
typedef struct dcd_error {
    dcd_code code;
    char message[DCD_MESSAGE_SIZE];
} dcd_error;

const char *dcd_code_name(dcd_code code);
const char *dcd_code_meaning(dcd_code code);

/* X(constant, wire name, bytes an element). An e2m1 element is one byte, which holds two values.
 * No op reads the types after e8m0; they let a checkpoint be published whole. The shape of an
 * e2m3 or e3m2 tensor counts bytes too. */
#define DCD_DTYPE_MAP(X)                                                                           \
    X(U8, "u8", 1)                                                                                 \
    X(I32, "i32", 4)                                                                               \
    X(F32, "f32", 4)                                                                               \
    X(F16, "f16", 2)                                                                               \
    X(BF16, "bf16", 2)                                                                             \
    X(E4M3, "e4m3", 1)                                                                             \
    X(E2M1, "e2m1", 1)                                                                             \
    X(E8M0, "e8m0", 1)                                                                             \
    X(E5M2, "e5m2", 1)                                                                             \
    X(BOOL, "bool", 1)                                                                             \
    X(I8, "i8", 1)                                                                                 \
    X(I16, "i16", 2)                                                                               \
    X(U16, "u16", 2)                                                                               \
    X(U32, "u32", 4)                                                                               \
    X(I64, "i64", 8)                                                                               \
    X(U64, "u64", 8)                                                                               \
    X(F64, "f64", 8)                                                                               \
    X(E4M3FNUZ, "e4m3fnuz", 1)                                                                     \
    X(E5M2FNUZ, "e5m2fnuz", 1)                                                                     \
    X(E2M3, "e2m3", 1)                                                                             \
    X(E3M2, "e3m2", 1)                                                                             \
    X(C64, "c64", 8)

typedef enum dcd_dtype {
    DCD_NO_DTYPE,
#define X(constant, name, size) DCD_##constant,
    DCD_DTYPE_MAP(X)
#undef X
} dcd_dtype;

const char *dcd_dtype_name(dcd_dtype dtype);
/* 0 for a value that is no dtype. */
size_t dcd_dtype_size(dcd_dtype dtype);
/* DCD_NO_DTYPE for an unknown name. */
dcd_dtype dcd_dtype_from_name(const char *name);

#define DCD_MAX_DIMS 6

/* How a tensor's elements lie in memory. Strides count elements; the last axis is contiguous. */
typedef struct dcd_layout {
    dcd_dtype dtype;
    int32_t ndim;
    int64_t shape[DCD_MAX_DIMS];
    int64_t strides[DCD_MAX_DIMS];
} dcd_layout;

/* A row-major layout with no gaps. An `ndim` out of range gives a layout that every call refuses.
 */
dcd_layout dcd_dense(dcd_dtype dtype, int ndim, const int64_t *shape);
/* A dense layout, as in DCD_LAYOUT(DCD_BF16, 4, 16, 576). For C only. */
#define DCD_LAYOUT(dtype, ...)                                                                     \
    dcd_dense((dtype), (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)),                  \
              (int64_t[]){__VA_ARGS__})
/* Bytes from the first element to the end of the last; -1 if the layout is not valid. */
int64_t dcd_layout_span(const dcd_layout *layout);

/* Open extents, for the tensors of a step or a model. Each stands in a layout's `shape` for a count
 * that is given when it runs. The strides stay as they are, so they must suit the largest count. */
enum { DCD_TOKENS = -1, DCD_TOKENS_PLUS_1 = -6, DCD_SEQUENCES = -2, DCD_SEQUENCES_PLUS_1 = -3 };
/* So many entries for each token, as for its choice of experts. */
#define DCD_TOKENS_TIMES(count) (DCD_TOKENS - 8 * ((int64_t)(count)-1))

typedef struct dcd_sizes {
    int32_t tokens, sequences; /* 0 for one that is not open */
} dcd_sizes;

typedef enum dcd_role {
    DCD_INPUT,
    DCD_OUTPUT, /* every element is written */
    DCD_UPDATED /* read and written in place */
} dcd_role;

typedef enum dcd_option_kind {
    DCD_OPTION_FLOAT,
    DCD_OPTION_INT,
    DCD_OPTION_BOOL,
    DCD_OPTION_CHOICE
} dcd_option_kind;

enum {
    DCD_TRAIT_INDEX = 1,  /* holds i32 indices */
    DCD_TRAIT_SCALAR = 2, /* may be a single f32, which is then only read */
    DCD_TRAIT_WEIGHT = 4, /* is part of a model */
    DCD_TRAIT_ALIGNED = 8 /* its start and strides must be multiples of 16 bytes */
};

/* The library owns these two structs, and later versions may add fields at their ends. */
typedef struct dcd_tensor_info {
    const char *name;
    dcd_role role;
    int32_t optional;
    const char *help; /* begins with the shape, if it has a fixed one */
    uint32_t traits;
    uint32_t may_be; /* bit i: it may be the very same tensor as tensor i */
} dcd_tensor_info;

typedef struct dcd_option_info {
    const char *name;
    dcd_option_kind kind;
    double initial;             /* the default; a choice's index; NaN where the tensors decide */
    double least, most;         /* of a number */
    const char *const *choices; /* ends with NULL */
    const char *help;
    int32_t required; /* it has no default, and `initial` is NaN */
} dcd_option_info;

/* The catalogue, for tools and bindings. Each returns NULL past the end or for an unknown op. */
const char *dcd_op_name(int index);
const char *dcd_op_help(const char *op);
const dcd_tensor_info *dcd_op_tensor(const char *op, int index);
const dcd_option_info *dcd_op_option(const char *op, int index);

#ifdef __cplusplus
}
#endif
#endif
