/* Looks for a linear layer under every name that could be one, and labels its tensors
 * LAYER:ARGUMENT, or refuses it. The layers of all experts also make a layer of their stack. */
#include "client/checkpoint/plan.h"

#include "proto/layout.h"

#define FUSED_BLOCKS "_blocks" /* GPT-OSS's MXFP4 */

enum { STORED_ARGUMENTS = 3 };
static const char *const argument_names[STORED_ARGUMENTS] = {"w", "w_scale", "bias"};

static const stored_tensor *stored_argument(const linear *layer, int argument) {
    return (const stored_tensor *[]){layer->weights, layer->scales, layer->bias}[argument];
}

static label place_of(const load_plan *plan, const stored_tensor *tensor) {
    return plan->places[tensor - plan->files->tensors];
}

/* The layer of which this may be the weights or a scale; NULL if none. Fused experts in 16 bits
 * are left as tensors, since nothing tells whether they are stored transposed. */
static const char *layer_of(load_plan *plan, const stored_tensor *tensor) {
    const char *name = tensor->name, *dot = strrchr(name, '.');
    arena *memory = &plan->memory;
    if (dot && dot > name && (has_prefix(dot + 1, "weight") || is_one_of(dot + 1, FOREIGN_WEIGHTS)))
        return arena_text(memory, "%.*s", (int)(dot - name), name);
    if (has_suffix(name, "_proj" FUSED_BLOCKS))
        return arena_text(memory, "%.*s", (int)(strlen(name) - strlen(FUSED_BLOCKS)), name);
    const bool quantised = tensor->layout.ndim == 3 && dcd_dtype_size(tensor->layout.dtype) == 1;
    if (quantised && (has_suffix(name, "_proj") ||
                      checkpoint_find(plan->files, arena_text(memory, "%s_weight_scale", name))))
        return name;
    return NULL;
}

/* Keeps each name once, with its layer or its cause, and drops what is no linear layer. */
static dcd_code judge(load_plan *plan, member *members, size_t *count, dcd_error *error) {
    const size_t candidates = *count;
    const char *last = "";
    *count = 0;
    for (size_t i = 0; i < candidates; i++) {
        member one = members[i];
        if (strcmp(one.name, last) == 0) continue;
        last = one.name;
        linear *layer;
        ALLOCATE(&plan->memory, layer, 1);
        dcd_error cause;
        const dcd_code code = linear_find_alone(plan->files, one.name, layer, &cause);
        if (code == DCD_NOT_FOUND) continue;
        if (code == DCD_OK)
            one.layer = layer;
        else if (code == DCD_BAD_ARGUMENT)
            one.cause = arena_text(&plan->memory, "%s", cause.message);
        else
            return fail(error, code, "%s", cause.message);
        members[(*count)++] = one;
    }
    return DCD_OK;
}

static void refuse_layer(load_plan *plan, const char *name, const char *cause) {
    plan->refusals[plan->refusal_count++] =
        (dcd_refusal){arena_text(&plan->memory, "%s%s", plan->prefix, name), cause};
}

/* `factors` says where the layer's are. For a `stack`, each argument is its member's whole block.
 */
static void label_layer(load_plan *plan, const char *name, const linear *layer, label factors,
                        bool stack) {
    for (int argument = 0; argument < STORED_ARGUMENTS; argument++) {
        const stored_tensor *tensor = stored_argument(layer, argument);
        if (!tensor) continue;
        label place = place_of(plan, tensor);
        place.block->has_scales |= tensor == layer->scales;
        if (stack) place.index = NO_EXPERT;
        plan_label(plan, name, argument_names[argument], place);
    }
    if (layer->factors.tensor) plan_label(plan, name, linear_factor_argument(layer), factors);
}

static bool lie_in_one_stack(const load_plan *plan, const linear *a, const linear *b) {
    for (int argument = 0; argument < STORED_ARGUMENTS; argument++) {
        const stored_tensor *one = stored_argument(a, argument),
                            *other = stored_argument(b, argument);
        if (!one != !other) return false;
        if (one && (place_of(plan, one).block != place_of(plan, other).block ||
                    place_of(plan, one).index == NO_EXPERT))
            return false;
    }
    return !a->experts && a->factors.down == b->factors.down &&
           a->factors.across == b->factors.across;
}

/* Why the experts' layers make no layer together, or NULL. */
static const char *stack_flaw(load_plan *plan, const member *run, size_t count) {
    arena *memory = &plan->memory;
    const long missing = missing_expert(plan, run, count);
    if (missing != NO_EXPERT)
        return arena_text(memory, "'%.*s.%ld%s' is missing, and other experts have it",
                          (int)run->experts_length, run->stack, missing,
                          run->stack + run->experts_length);
    for (const member *one = run; one < run + count; one++)
        if (!one->layer) return arena_text(memory, "expert %ld: %s", one->expert, one->cause);
    for (const member *one = run + count - 1; one >= run; one--)
        if (!lie_in_one_stack(plan, run->layer, one->layer))
            return arena_text(memory,
                              "its experts differ in format or shape, so use each by its "
                              "own name, such as '%s'",
                              one->name);
    return NULL;
}

static dcd_code add_factors(load_plan *plan, const member *run, size_t count, bool stacked,
                            label *factors, dcd_error *error) {
    *factors = (label){.index = NO_EXPERT};
    if (!run->layer->factors.tensor) return DCD_OK;
    return plan_block(plan, run, count, linear_factor_layout(run->layer), stacked, &factors->block,
                      error);
}

static dcd_code add_run(load_plan *plan, const member *run, size_t count, dcd_error *error) {
    const bool of_experts = run->expert != NO_EXPERT;
    const char *flaw = of_experts ? stack_flaw(plan, run, count) : NULL;
    const bool stacked = of_experts && !flaw;
    label factors = {0};
    if (flaw) refuse_layer(plan, run->stack, flaw);
    if (stacked) {
        TRY(add_factors(plan, run, count, true, &factors, error));
        label_layer(plan, run->stack, run->layer, factors, true);
        plan->layers++;
    }
    for (const member *one = run; one < run + count; one++) {
        if (!one->layer) {
            refuse_layer(plan, one->name, one->cause);
            continue;
        }
        if (stacked)
            factors.index = one->expert;
        else
            TRY(add_factors(plan, one, 1, false, &factors, error));
        label_layer(plan, one->name, one->layer, factors, false);
        plan->layers += !stacked;
    }
    return DCD_OK;
}

dcd_code plan_layers(load_plan *plan, dcd_error *error) {
    const checkpoint *files = plan->files;
    member *members;
    size_t count = 0;
    ALLOCATE(&plan->memory, members, files->count);
    for (size_t i = 0; i < files->count; i++) {
        const char *name = layer_of(plan, &files->tensors[i]);
        if (name) members[count++] = plan_member(plan, name);
    }
    sort_members(members, count);
    TRY(judge(plan, members, &count, error));
    ALLOCATE(&plan->memory, plan->refusals, 2 * count);
    for (const member *run = members, *end = members + count; run < end;) {
        const size_t length = run_length(run, end);
        TRY(add_run(plan, run, length, error));
        run += length;
    }
    return DCD_OK;
}
