/* What an op's header is written with. The header declares the op once, as two lists:
 *
 *     #define NAME_TENSORS(X)  X(CONSTANT, name, rank, traits, "[shape] and meaning") ...
 *     #define NAME_OPTIONS(X)  X(CONSTANT, name, kind, "meaning") ...
 *
 * rank     the axes of the tensor's `operand`; those that a call leaves out are put in front
 * traits   INPUT, OUTPUT or UPDATED, and any of:
 *            OPTIONAL
 *            INDEX      holds i32 indices, so bindings narrow i64 for it
 *            SCALAR     may be one f32, which is only read, so bindings take a number for it
 *            WEIGHT     is as a rule part of a model. A hint: a caller may still change it
 *            ALIGNED    op_check refuses it unless its start and strides are multiples of 16 bytes
 *            MAY_BE(C)  may be the very same tensor as C. Say it once for each pair
 * shape    names each extent, as in "[T, D] or [T, H, D]". Where an output uses an input's name,
 *          torch.compile takes that extent from the input, and so keeps it symbolic
 * kind     NUMBER(default, least), WHOLE(default, least, most), FLAG(default) or
 *          CHOICE(default, "name", ...). The default may be REQUIRED, or BY_TENSORS, which is NaN
 *
 * The constants, the catalogue, the wire, the command line, the stats and Python follow from these.
 *
 * The header also has the op's `shape`, which is the key of the plan cache, and its `args`, which
 * begin with the shape and add the addresses, the strides and the extents that grow with the
 * context. A plan sees the shape alone. Both are plain data that a GPU kernel may take as it is.
 *
 * A back end may rely on: every tensor inside its buffer and aligned to its element, or to 16 bytes
 * if ALIGNED; every extent below 2^31 unless its type is int64_t; index tensors of at most
 * MAX_INDEX_ENTRIES entries; no overlap that the contract forbids; at least one output row. It may
 * rely on no value inside a tensor. */
#ifndef DECODED_PROTO_OPS_DECLARE_H
#define DECODED_PROTO_OPS_DECLARE_H

#include <decoded/types.h>
#include <stdbool.h>

typedef struct operand {
    char *data;
    int64_t stride[4]; /* in BYTES, one an axis; 0 where the axis is broadcast or has one entry */
    dcd_dtype dtype;   /* DCD_NO_DTYPE: the call has no such tensor */
} operand;

enum {
    MAX_INDEX_ENTRIES = 1 << 28,
    MAX_BATCH = 65535,    /* requests of an MLA or GDN call; matrices (L) of a GEMV */
    MAX_TOKENS = 1 << 19, /* T of an MLA or GDN call */
};

/* enum { NAME_TENSORS(OP_CONSTANT) }; numbers the tensors, and likewise the options. */
#define OP_CONSTANT(constant, ...) constant,
/* NAME_TENSORS(OP_OPERAND) gives the args a field for each tensor; see BIND_OPERAND. */
#define OP_OPERAND(constant, name, ...) operand name;

/* A kernel reports bad_index with one plain 64-bit store to the call's fault word, which starts
 * as 0. `tensor` is the op's constant for it (MLA_KV_INDICES), `position` the row-major number of
 * the entry. Where several entries are wrong, any one of them may be named. */
enum { FAULT_TENSOR_SHIFT = 59, FAULT_LAST_POSITION = (1 << 27) - 1 /* or any later one */ };
#define FAULT_POSITION(position)                                                                   \
    ((uint32_t)(position) < (uint32_t)FAULT_LAST_POSITION ? (uint32_t)(position)                   \
                                                          : (uint32_t)FAULT_LAST_POSITION)
#define FAULT_WORD(tensor, position, value)                                                        \
    ((uint64_t)((tensor) + 1) << FAULT_TENSOR_SHIFT | (uint64_t)FAULT_POSITION(position) << 32 |   \
     (uint32_t)(value))

#endif
