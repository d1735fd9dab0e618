/* Blocks, labels and the stacking of experts. */
#include "client/checkpoint/plan.h"

#include "proto/layout.h"
#include "proto/wire/wire.h"

#include <stdlib.h>

#define EXPERTS "experts."

enum { MAX_EXPERT_DIGITS = 6 };
/* A tensor has its own name and one in a layer, and a stack of one expert doubles both. */
enum { LABELS_FOR_A_TENSOR = 4 };

member plan_member(load_plan *plan, const char *name) {
    for (const char *at = strstr(name, EXPERTS); at; at = strstr(at + 1, EXPERTS)) {
        const char *number = at + strlen(EXPERTS);
        const size_t digits = strspn(number, "0123456789"), length = (size_t)(number - 1 - name);
        const bool plain = digits == 1 || (digits > 1 && number[0] != '0');
        if (!plain || digits > MAX_EXPERT_DIGITS || (number[digits] && number[digits] != '.'))
            continue;
        return (member){.name = name,
                        .stack =
                            arena_text(&plan->memory, "%.*s%s", (int)length, name, number + digits),
                        .expert = strtol(number, NULL, 10),
                        .experts_length = length};
    }
    return (member){.name = name, .stack = name, .expert = NO_EXPERT};
}

static int by_stack(const void *left, const void *right) {
    const member *a = left, *b = right;
    const int order = strcmp(a->stack, b->stack);
    return order ? order : (a->expert > b->expert) - (a->expert < b->expert);
}

void sort_members(member *members, size_t count) {
    qsort(members, count, sizeof *members, by_stack);
}

size_t run_length(const member *first, const member *end) {
    const member *next = first + 1;
    while (next < end && strcmp(next->stack, first->stack) == 0) next++;
    return (size_t)(next - first);
}

static json_int_t expert_count(const load_plan *plan, const member *one) {
    return json_integer_value(
        json_object_getn(plan->expert_counts, one->name, one->experts_length));
}

long missing_expert(const load_plan *plan, const member *run, size_t count) {
    for (size_t n = 0; n < count; n++)
        if (run[n].expert != (long)n) return (long)n;
    return (json_int_t)count < expert_count(plan, run) ? (long)count : NO_EXPERT;
}

dcd_code plan_block(load_plan *plan, const member *members, size_t count, dcd_layout layout,
                    bool stacked, block **added, dcd_error *error) {
    if (stacked) {
        int64_t shape[DCD_MAX_DIMS] = {(int64_t)count};
        memcpy(shape + 1, layout.shape, (size_t)layout.ndim * sizeof *shape);
        layout = dcd_dense(layout.dtype, layout.ndim + 1, shape);
        TRY(layout_check(&layout, error));
    }
    ALLOCATE(&plan->memory, *added, 1);
    **added = (block){.layout = layout, .members = members, .count = count};
    *(plan->last_block ? &plan->last_block->next : &plan->blocks) = *added;
    plan->last_block = *added;
    return DCD_OK;
}

void plan_label(load_plan *plan, const char *name, const char *argument, label place) {
    place.name = arena_text(&plan->memory, "%s%s%s%s", plan->prefix, name, argument ? ":" : "",
                            argument ? argument : "");
    plan->labels[plan->label_count++] = place;
}

dcd_tensor label_tensor(const label *named) {
    const block *whole = named->block;
    if (named->index == NO_EXPERT) return (dcd_tensor){whole->buffer, 0, whole->layout};
    const member *one = &whole->members[named->index];
    const dcd_layout layout = one->tensor ? one->tensor->layout : linear_factor_layout(one->layer);
    return (dcd_tensor){whole->buffer, (uint64_t)(named->index * layout_bytes(&layout)), layout};
}

/* Scalars are written as [] or as [1]; a stack of them is [E, 1]. */
static dcd_layout member_layout(const member *one) {
    const dcd_layout *layout = &one->tensor->layout;
    return layout->ndim == 0 ? DCD_LAYOUT(layout->dtype, 1) : *layout;
}

static bool can_stack(const load_plan *plan, const member *run, size_t count) {
    const dcd_layout layout = member_layout(run);
    for (size_t n = 0; n < count; n++) {
        const dcd_layout other = member_layout(&run[n]);
        if (!run[n].tensor->file || memcmp(&other, &layout, sizeof layout) != 0) return false;
    }
    return missing_expert(plan, run, count) == NO_EXPERT && layout.ndim < DCD_MAX_DIMS;
}

static dcd_code add_run(load_plan *plan, const member *run, size_t count, bool stacked,
                        dcd_error *error) {
    block *whole = NULL;
    if (stacked) {
        TRY(plan_block(plan, run, count, member_layout(run), true, &whole, error));
        plan_label(plan, run->stack, NULL, (label){.block = whole, .index = NO_EXPERT});
        plan->stacks++;
    }
    for (const member *one = run; one < run + count; one++) {
        if (!one->tensor->file) continue;
        if (!stacked) TRY(plan_block(plan, one, 1, one->tensor->layout, false, &whole, error));
        const label place = {.block = whole, .index = stacked ? one->expert : NO_EXPERT};
        plan->places[one->tensor - plan->files->tensors] = place;
        plan_label(plan, one->name, NULL, place);
    }
    return DCD_OK;
}

dcd_code plan_tensors(load_plan *plan, bool stack_experts, dcd_error *error) {
    const checkpoint *files = plan->files;
    member *members;
    ALLOCATE(&plan->memory, members, files->count);
    ALLOCATE(&plan->memory, plan->places, files->count);
    ALLOCATE(&plan->memory, plan->labels, files->count * LABELS_FOR_A_TENSOR);
    plan->expert_counts = json_object();
    for (size_t i = 0; i < files->count; i++) {
        member *one = &members[i];
        *one = plan_member(plan, files->tensors[i].name);
        one->tensor = &files->tensors[i];
        if (one->expert >= expert_count(plan, one) &&
            json_object_setn_new_nocheck(plan->expert_counts, one->name, one->experts_length,
                                         json_integer(one->expert + 1)) != 0)
            plan->memory.exhausted = true;
    }
    sort_members(members, files->count);
    for (const member *run = members, *end = members + files->count; run < end;) {
        const size_t count = run_length(run, end);
        TRY(add_run(plan, run, count, stack_experts && can_stack(plan, run, count), error));
        run += count;
    }
    return DCD_OK;
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const label *)left)->name, ((const label *)right)->name);
}

dcd_code plan_finish(load_plan *plan, dcd_error *error) {
    TRY(arena_check(&plan->memory, error));
    qsort(plan->labels, plan->label_count, sizeof *plan->labels, by_name);
    for (const label *each = plan->labels; each < plan->labels + plan->label_count; each++) {
        const size_t length = strlen(each->name);
        if (length == 0 || length > WIRE_MAX_NAME)
            return fail(error, DCD_BAD_ARGUMENT,
                        "the name '%.255s' has %zu bytes, and needs 1 to %d", each->name, length,
                        WIRE_MAX_NAME);
        if (each > plan->labels && by_name(each - 1, each) == 0)
            return fail(error, DCD_BAD_ARGUMENT, "two tensors would have the name '%s'",
                        each->name);
    }
    return DCD_OK;
}

bool plan_has_label(const load_plan *plan, const char *name) {
    return bsearch(&(label){.name = name}, plan->labels, plan->label_count, sizeof(label), by_name);
}

void plan_free(load_plan *plan) {
    json_decref(plan->expert_counts);
    arena_free(&plan->memory);
}
