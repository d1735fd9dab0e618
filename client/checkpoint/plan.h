/* What a load will allocate and publish, worked out before any weight is sent.
 *
 * A block is one buffer: a tensor, the stack of the tensors that differ only in the N of
 * `experts.N`, or the factors of a layer or of a stack of layers. A label is one published name,
 * for a block or for one member of a stack. So nothing is stored twice, however many names it has.
 */
#ifndef DECODED_CHECKPOINT_PLAN_H
#define DECODED_CHECKPOINT_PLAN_H

#include "client/checkpoint/linear.h"

enum { NO_EXPERT = -1 };

/* A tensor or a layer. Sorted, the members of a stack follow each other. */
typedef struct member {
    const char *name;
    const char *stack; /* its name without the ".N"; or the name itself, with NO_EXPERT */
    long expert;
    size_t experts_length; /* of the name up to the end of "experts" */
    const stored_tensor *tensor;
    const linear *layer; /* NULL if it is refused */
    const char *cause;
} member;

typedef struct block {
    struct block *next;
    dcd_layout layout;
    const member *members; /* whose bytes, or whose factors, fill it in order */
    size_t count;
    bool has_scales; /* e4m3 group scales, whatever its dtype says */
    dcd_buffer buffer;
} block;

typedef struct label {
    const char *name;
    block *block;
    long index; /* of a member, or NO_EXPERT for the whole block */
} label;

typedef struct load_plan {
    arena memory;
    const checkpoint *files;
    const char *prefix; /* of every label and refusal */
    json_t *expert_counts;
    block *blocks, *last_block;
    label *labels; /* sorted by plan_finish */
    label *places; /* of each tensor of `files` */
    dcd_refusal *refusals;
    size_t label_count, refusal_count, layers, stacks;
} load_plan;

/* Every tensor under its own name. Free the plan, whatever the code. */
dcd_code plan_tensors(load_plan *plan, bool stack_experts, dcd_error *error);
/* Labels or refuses each linear layer. */
dcd_code plan_layers(load_plan *plan, dcd_error *error);
/* Checks the names. */
dcd_code plan_finish(load_plan *plan, dcd_error *error);
void plan_free(load_plan *plan);

bool plan_has_label(const load_plan *plan, const char *name);
dcd_tensor label_tensor(const label *named);

/* For layers.c. */
member plan_member(load_plan *plan, const char *name);
void sort_members(member *members, size_t count);
/* How many members from `first` on have its stack. */
size_t run_length(const member *first, const member *end);
/* The lowest expert that the run lacks, or NO_EXPERT if it has all. */
long missing_expert(const load_plan *plan, const member *run, size_t count);
/* `layout` is one member's. */
dcd_code plan_block(load_plan *plan, const member *members, size_t count, dcd_layout layout,
                    bool stacked, block **added, dcd_error *error);
/* Publishes `place` as NAME, or as NAME:ARGUMENT. */
void plan_label(load_plan *plan, const char *name, const char *argument, label place);

#endif
