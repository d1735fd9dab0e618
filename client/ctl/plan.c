/* Blocks, labels and the stacking of experts. */
#include "client/ctl/plan.h"

#include "client/ctl/command.h"
#include "proto/layout.h"
#include "proto/wire/wire.h"

#define EXPERTS "experts."
#define refuse(format, ...)                                                                        \
    fail(error, DCD_BAD_ARGUMENT, format "; --raw loads the tensors unstacked", __VA_ARGS__)

enum { MAX_EXPERT_DIGITS = 6 };

block *plan_find_block(const load_plan *plan, const char *name) {
    block *found;
    HASH_FIND_STR(plan->blocks, name, found);
    return found;
}

const label *plan_find_label(const load_plan *plan, const char *name) {
    const label *found;
    HASH_FIND_STR(plan->labels, name, found);
    return found;
}

block *plan_add_block(load_plan *plan, char *name) {
    if (plan_find_block(plan, name)) {
        free(name);
        return NULL;
    }
    block *added = allocate(1, sizeof *added);
    added->name = name;
    HASH_ADD_KEYPTR(hh, plan->blocks, name, strlen(name), added);
    return added;
}

static void free_block(block *unwanted) {
    free(unwanted->name);
    free(unwanted->members);
    free(unwanted->values);
    free(unwanted);
}

void plan_free(load_plan *plan) {
    block *blocks = plan->blocks;
    label *labels = plan->labels;
    HASH_CLEAR(hh, plan->blocks);
    HASH_CLEAR(hh, plan->labels);
    for (block *next; blocks; blocks = next) {
        next = blocks->hh.next;
        free_block(blocks);
    }
    for (label *next; labels; labels = next) {
        next = labels->hh.next;
        free(labels->name);
        free(labels);
    }
}

static dcd_code fail_repeated(const char *name, dcd_error *error) {
    return fail(error, DCD_BAD_ARGUMENT, "two tensors would have the name '%.255s'", name);
}

/* Takes over `name`. */
static dcd_code add_label(load_plan *plan, char *name, const block *labelled, long expert,
                          dcd_error *error) {
    const size_t length = strlen(name);
    dcd_code code = plan_find_label(plan, name) ? fail_repeated(name, error) : DCD_OK;
    if (length == 0 || length > WIRE_MAX_NAME)
        code = fail(error, DCD_BAD_ARGUMENT, "the name '%.255s' has %zu bytes, and needs 1 to %d",
                    name, length, WIRE_MAX_NAME);
    if (code != DCD_OK) {
        free(name);
        return code;
    }
    label *named = allocate(1, sizeof *named);
    *named = (label){.name = name, .block = labelled, .expert = expert};
    HASH_ADD_KEYPTR(hh, plan->labels, name, length, named);
    return DCD_OK;
}

dcd_code plan_label(load_plan *plan, const block *labelled, const char *name, dcd_error *error) {
    const int split = (int)labelled->split;
    TRY(add_label(plan, format_text("%s%s", plan->prefix, name), labelled, WHOLE, error));
    for (long n = 0; split && n < labelled->layout.shape[0]; n++) {
        /* The layer of "experts.N.weight" is "experts.N", and that of their stack "experts". */
        char *own = format_text("%s%.*s.%ld%s", plan->prefix, split - 1, name, n, name + split - 1);
        TRY(add_label(plan, own, labelled, n, error));
    }
    return DCD_OK;
}

dcd_tensor label_tensor(const label *named) {
    const block *whole = named->block;
    const dcd_layout *stack = &whole->layout;
    if (named->expert == WHOLE) return (dcd_tensor){whole->buffer, 0, *stack};
    const dcd_layout layout = whole->members
                                  ? whole->members[named->expert].tensor->layout
                                  : dcd_dense(stack->dtype, stack->ndim - 1, stack->shape + 1);
    return (dcd_tensor){whole->buffer, (uint64_t)(named->expert * layout_bytes(&layout)), layout};
}

/* Where the N of "experts.N." stands in the name; 0 if there is none. */
static size_t find_expert(const char *name, long *expert, const char **rest) {
    for (const char *at = strstr(name, EXPERTS); at; at = strstr(at + 1, EXPERTS)) {
        const char *number = at + strlen(EXPERTS);
        const size_t digits = strspn(number, "0123456789");
        const bool plain = digits == 1 || (digits > 1 && number[0] != '0');
        if (!plain || digits > MAX_EXPERT_DIGITS || number[digits] != '.') continue;
        *expert = strtol(number, NULL, 10);
        *rest = number + digits + 1;
        return (size_t)(number - name);
    }
    return 0;
}

static void add_member(block *whole, const stored_tensor *tensor, long expert) {
    if ((whole->count & (whole->count - 1)) == 0) /* full at each power of two */
        whole->members = reallocate(whole->members, whole->count * 2, sizeof *whole->members);
    whole->members[whole->count++] = (member){tensor, expert};
    whole->layout = tensor->layout;
}

static dcd_code add_alone(load_plan *plan, const stored_tensor *tensor, dcd_error *error) {
    block *added = plan_add_block(plan, format_text("%s", tensor->name));
    if (!added) return fail_repeated(tensor->name, error);
    add_member(added, tensor, WHOLE);
    return DCD_OK;
}

static dcd_code add_tensor(load_plan *plan, const stored_tensor *tensor, dcd_error *error) {
    long expert = 0;
    const char *rest = NULL;
    const size_t split = find_expert(tensor->name, &expert, &rest);
    if (!split) return add_alone(plan, tensor, error);
    char *name = format_text("%.*s%s", (int)split, tensor->name, rest);
    block *stack = plan_find_block(plan, name);
    if (stack) {
        free(name);
    } else {
        stack = plan_add_block(plan, name);
        stack->split = split;
    }
    if (stack->split != split)
        return refuse("'%.200s' would be stacked under another tensor's name", tensor->name);
    add_member(stack, tensor, expert);
    return DCD_OK;
}

static int by_expert(const void *left, const void *right) {
    const member *a = left, *b = right;
    return (a->expert > b->expert) - (a->expert < b->expert);
}

/* Scalars are written as [] or as [1]; a stack of them is [E, 1]. */
static dcd_layout member_layout(const member *one) {
    const dcd_layout *layout = &one->tensor->layout;
    return layout->ndim == 0 ? DCD_LAYOUT(layout->dtype, 1) : *layout;
}

static dcd_code shape_stack(block *stack, size_t experts, dcd_error *error) {
    qsort(stack->members, stack->count, sizeof *stack->members, by_expert);
    const member *first = &stack->members[0];
    const dcd_layout layout = member_layout(first);
    for (size_t n = 0; n < experts || n < stack->count; n++) {
        const member *one = &stack->members[n];
        if (n == stack->count || one->expert > (long)n)
            return refuse("'%.*s%zu.%.100s' is missing, and other experts have it",
                          (int)stack->split, stack->name, n, stack->name + stack->split);
        if (one->expert < (long)n) return fail_repeated(one->tensor->name, error);
        const dcd_layout other = member_layout(one);
        if (memcmp(&other, &layout, sizeof layout) != 0)
            return refuse("'%.150s' is %.60s, but '%.150s' is %.60s", one->tensor->name,
                          layout_to_text(&other).text, first->tensor->name,
                          layout_to_text(&layout).text);
    }
    if (layout.ndim == DCD_MAX_DIMS)
        return refuse("'%.200s' has too many axes to stack", first->tensor->name);
    int64_t shape[DCD_MAX_DIMS] = {(int64_t)stack->count};
    memcpy(shape + 1, layout.shape, (size_t)layout.ndim * sizeof *shape);
    stack->layout = dcd_dense(layout.dtype, layout.ndim + 1, shape);
    return layout_check(&stack->layout, error);
}

/* Maps each "....experts." to its number of experts, which all its stacks must have. */
static json_t *count_experts(const load_plan *plan) {
    json_t *counts = json_object();
    for (const block *stack = plan->blocks; stack; stack = stack->hh.next) {
        if (!stack->split) continue;
        json_int_t most = json_integer_value(json_object_getn(counts, stack->name, stack->split));
        for (size_t i = 0; i < stack->count; i++)
            if (stack->members[i].expert >= most) most = stack->members[i].expert + 1;
        json_object_setn_new(counts, stack->name, stack->split, json_integer(most));
    }
    return counts;
}

static dcd_code unstack(load_plan *plan, block *stack, dcd_error *error) {
    dcd_code code = DCD_OK;
    for (size_t i = 0; i < stack->count && code == DCD_OK; i++)
        code = add_alone(plan, stack->members[i].tensor, error);
    HASH_DELETE(hh, plan->blocks, stack);
    free_block(stack);
    return code;
}

/* A tensor that no op reads, such as an input scale, need not be the same for every expert. */
static dcd_code shape_stacks(load_plan *plan, const json_t *counts, dcd_error *error) {
    for (block *stack = plan->blocks, *next; stack; stack = next) {
        next = stack->hh.next;
        if (!stack->split) continue;
        const json_t *experts = json_object_getn(counts, stack->name, stack->split);
        const dcd_code code = shape_stack(stack, (size_t)json_integer_value(experts), error);
        if (code == DCD_OK)
            plan->stacks++;
        else
            TRY(is_layer_part(stack->name) ? code : unstack(plan, stack, error));
    }
    return DCD_OK;
}

dcd_code plan_tensors(load_plan *plan, const checkpoint *files, bool stack_experts,
                      dcd_error *error) {
    for (const safetensors *file = files->files; file < files->files + files->count; file++)
        for (size_t i = 0; i < file->count; i++)
            TRY((stack_experts ? add_tensor : add_alone)(plan, &file->tensors[i], error));
    json_t *counts = count_experts(plan);
    const dcd_code code = shape_stacks(plan, counts, error);
    json_decref(counts);
    TRY(code);
    for (const block *each = plan->blocks; each; each = each->hh.next)
        TRY(plan_label(plan, each, each->name, error));
    return DCD_OK;
}
