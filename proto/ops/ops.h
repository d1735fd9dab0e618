/* The op table, and the check that turns a caller's tensors and options into a back end's args.
 * docs/development.md tells how to add an op. */
#ifndef DECODED_PROTO_OPS_OPS_H
#define DECODED_PROTO_OPS_OPS_H

#include "proto/error.h"
#include "proto/ops/args.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum op_id {
#define OP(constant, name, family, help) OP_##constant,
#include "proto/ops/list.def"
#undef OP
    OP_COUNT
} op_id;

/* A fault word can name 31 tensors, and a set of tensors is a uint32_t. */
enum { OP_MAX_TENSORS = 20, OP_MAX_OPTIONS = 12 };

/* op_check answers `limit` past this much op_checked.work: about three seconds of an H100. */
#define MAX_CALL_WORK 0x1p43

typedef struct op_tensor {
    void *data;
    dcd_layout layout; /* dtype DCD_NO_DTYPE: absent */
} op_tensor;

/* A call as its caller gave it. Both arrays are indexed by the constants of the op's header. */
typedef struct op_call {
    op_id op;
    op_tensor tensors[OP_MAX_TENSORS];
    double options[OP_MAX_OPTIONS];
} op_call;

/* A call that passed op_check. */
typedef struct op_checked {
    op_id op;
    op_shape shape; /* unused bytes are zero, so it can be hashed and compared as memory */
    op_args args;
    bool empty;       /* a batch of 0: there is nothing to plan or launch */
    uint32_t written; /* bit i: the call writes tensor i */
    double bytes;     /* moved through memory; for MLA, if every index entry is used */
    double work;      /* the most that any index values can make it do, in bytes; see docs/ops.md */
    int32_t row_entries[OP_MAX_TENSORS]; /* of 2-D index tensors, else 0; for op_fault_error */
} op_checked;

typedef struct op_info {
    const char *name, *help;
    const dcd_tensor_info *tensors;
    const dcd_option_info *options;
    int tensor_count, option_count;
    /* Checks the inputs and sets the dense layout of each DCD_OUTPUT in `outputs`. */
    dcd_code (*infer)(const op_call *call, dcd_layout *outputs, dcd_error *error);
    /* Runs once the outputs match those layouts; fills `checked`. */
    dcd_code (*bind)(const op_call *call, op_checked *checked, dcd_error *error);
    size_t shape_size;
} op_info;

extern const op_info op_table[OP_COUNT];

static inline bool op_is_gemv(op_id op) {
    return op == OP_GEMV || op == OP_FP8_GEMV || op == OP_NVFP4_GEMV;
}

/* Names come with their length because they may point into a message. Errors are bad_argument. */
dcd_code op_find(const char *name, size_t length, op_id *op, dcd_error *error);
dcd_code op_find_tensor(op_id op, const char *name, size_t length, int *index, dcd_error *error);
dcd_code op_find_option(op_id op, const char *name, size_t length, int *index, dcd_error *error);

/* No tensors, and every option at its default. */
void op_call_init(op_call *call, op_id op);
dcd_code op_set_number(op_call *call, int option, double value, dcd_error *error);
/* Takes a choice's name, a number, or true or false (in any letter case). */
dcd_code op_set_text(op_call *call, int option, const char *text, size_t length, dcd_error *error);

/* The dense layout of every output, optional ones too, for these inputs. Reads no `data`. */
dcd_code op_output_layouts(const op_call *call, dcd_layout outputs[OP_MAX_TENSORS],
                           dcd_error *error);

/* Every check that needs no tensor's contents. Compares addresses, never follows them. */
dcd_code op_check(const op_call *call, op_checked *checked, dcd_error *error);

/* DCD_OK for a fault word of 0; otherwise bad_index, with the tensor, position, value and rule. */
dcd_code op_fault_error(const op_checked *checked, uint64_t fault, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
