/* What a load will allocate and publish, worked out from the headers before any weight is read.
 *
 * A block is one buffer: a tensor, the stack of the tensors that differ only in the N of
 * `experts.N.`, or a layer's alpha. A label is one published name, for a block or for one member of
 * a stack. So nothing is stored twice, however many names it has. */
#ifndef DECODED_CTL_PLAN_H
#define DECODED_CTL_PLAN_H

#include "client/ctl/checkpoint.h"

#include <decoded/decoded.h>
#include <uthash.h>

typedef struct member {
    const stored_tensor *tensor;
    long expert;
} member;

typedef struct block {
    char *name; /* a stack's has no "N." */
    dcd_layout layout;
    member *members; /* whose bytes fill it, in order */
    size_t count;    /* of members, or of values */
    size_t split;    /* where "N." stands in a member's name; 0 unless it is a stack */
    float *values;   /* an alpha has no members: each of these fills an equal run of it */
    bool has_scales; /* e4m3 block scales, whatever its dtype says */
    dcd_buffer buffer;
    UT_hash_handle hh;
} block;

enum { WHOLE = -1 };

typedef struct label {
    char *name;
    const block *block;
    long expert; /* or WHOLE */
    UT_hash_handle hh;
} label;

typedef struct load_plan {
    const char *prefix; /* of every label */
    block *blocks;
    label *labels;
    size_t layers, stacks;
} load_plan;

/* Every tensor under its own name. Free the plan, whatever the code. */
dcd_code plan_tensors(load_plan *plan, const checkpoint *files, bool stack_experts,
                      dcd_error *error);
/* Adds the labels of each linear layer that an op can use. */
dcd_code plan_layers(load_plan *plan, dcd_error *error);
void plan_free(load_plan *plan);

/* Takes over `name`, and gives NULL if a block has it already. */
block *plan_add_block(load_plan *plan, char *name);
block *plan_find_block(const load_plan *plan, const char *name);
const label *plan_find_label(const load_plan *plan, const char *name);
/* Labels a block as `name`, and each member of a stack as `name` with its "N." put in. */
dcd_code plan_label(load_plan *plan, const block *labelled, const char *name, dcd_error *error);

dcd_tensor label_tensor(const label *named);
/* Whether a tensor's name ends as one of a linear layer's does. */
bool is_layer_part(const char *name);

#endif
