#include "kernels/program/program.h"

#include "kernels/program/footprint.h"
#include "kernels/program/temporaries.h"
#include "proto/layout.h"

#include <stdlib.h>

/* No memory has an address from here on, so temporaries that have none yet can stand there. */
#define NOWHERE ((uintptr_t)1 << 62)

static char *as_pointer(uintptr_t address) {
    return (char *)address; /* NOLINT(performance-no-int-to-ptr): it is only compared */
}

static dcd_code blame_tensor(const op_call *call, int tensor, dcd_error *error) {
    error_prefix(error, "%s", op_table[call->op].tensors[tensor].name);
    return DCD_BAD_ARGUMENT;
}

static dcd_code check_count(const char *name, int32_t given, int32_t most, dcd_error *error) {
    if (given >= 0 && given <= most) return DCD_OK;
    if (most == 0)
        return fail(error, DCD_BAD_ARGUMENT, "%s: got %d, but the step does not leave that open",
                    name, given);
    return fail(error, DCD_BAD_ARGUMENT, "%s: got %d, and the step was prepared for at most %d",
                name, given, most);
}

dcd_code program_check_sizes(const program *p, dcd_sizes sizes, dcd_error *error) {
    TRY(check_count("tokens", sizes.tokens, p->most.tokens, error));
    return check_count("sequences", sizes.sequences, p->most.sequences, error);
}

dcd_code program_require_sizes(const program *p, dcd_sizes sizes, dcd_error *error) {
    const bool tokens = p->most.tokens && !sizes.tokens;
    if (tokens || (p->most.sequences && !sizes.sequences))
        return fail(error, DCD_BAD_ARGUMENT,
                    "%s: the step leaves this open, so give it, from 1 to %d",
                    tokens ? "tokens" : "sequences", tokens ? p->most.tokens : p->most.sequences);
    return program_check_sizes(p, sizes, error);
}

op_call program_call_at(const program *p, int index, dcd_sizes sizes, char *temporaries) {
    const program_call *given = &p->calls[index];
    const uintptr_t start = temporaries ? (uintptr_t)temporaries : NOWHERE;
    op_call call = given->call;
    for (int i = 0; i < op_table[call.op].tensor_count; i++) {
        op_tensor *tensor = &call.tensors[i];
        tensor->layout = layout_at(&tensor->layout, sizes);
        if (given->temporary[i]) tensor->data = as_pointer(start + (uintptr_t)tensor->data);
    }
    return call;
}

dcd_code program_bind(const program *p, int index, dcd_sizes sizes, char *temporaries,
                      op_checked *checked, dcd_error *error) {
    const op_call call = program_call_at(p, index, sizes, temporaries);
    return op_check(&call, checked, error);
}

/* What the calls so far have done. */
typedef struct history {
    footprint written, written_in_part; /* the latter by open tensors */
    dcd_sizes followed;                 /* 1 for a count that some extent follows */
    temporary_table temporaries;
} history;

/* dcd_dense cannot know an open extent, so it gives the axes before it too small a stride. */
static bool strides_ignore_open_axis(const dcd_layout *open, const dcd_layout *largest) {
    for (int axis = 0; axis < open->ndim; axis++)
        for (int outer = 0; outer < axis && open->shape[axis] < 0; outer++)
            if (largest->shape[axis] > 1 && largest->shape[outer] > 1 && open->strides[axis] > 0 &&
                open->strides[outer] == open->strides[axis])
                return true;
    return false;
}

/* Gives a tensor its largest extents, and a temporary addresses of its own. */
static dcd_code close_tensor(op_tensor *tensor, uint16_t temporary, dcd_sizes most, history *past,
                             dcd_error *error) {
    const dcd_layout open = tensor->layout;
    const dcd_sizes follows = layout_follows(&open);
    if ((follows.tokens && !most.tokens) || (follows.sequences && !most.sequences))
        return fail(error, DCD_BAD_ARGUMENT, "has an open extent, so give the most %s",
                    follows.tokens && !most.tokens ? "tokens" : "sequences");
    past->followed.tokens |= follows.tokens;
    past->followed.sequences |= follows.sequences;
    tensor->layout = layout_at(&open, most);
    TRY(layout_check(&tensor->layout, error));
    if (strides_ignore_open_axis(&open, &tensor->layout))
        return fail(error, DCD_BAD_ARGUMENT, "got strides %s, needs those of its largest size, %s",
                    dims_to_text(open.ndim, open.strides).text,
                    dims_to_text(open.ndim, tensor->layout.shape).text);
    if (!temporary) return DCD_OK;
    const uintptr_t offset = (uintptr_t)tensor->data;
    if (offset > MAX_TEMPORARY_BYTES ||
        offset + (uint64_t)dcd_layout_span(&tensor->layout) > MAX_TEMPORARY_BYTES)
        return fail(error, DCD_BAD_ARGUMENT, "the temporary is larger than any memory");
    tensor->data = as_pointer(NOWHERE + temporary * MAX_TEMPORARY_BYTES + offset);
    return DCD_OK;
}

/* `call` is the program's call `index` at its largest, and has passed op_check. */
static dcd_code note_reads(program *p, int index, const op_call *call, history *past,
                           dcd_error *error) {
    const program_call *given = &p->calls[index];
    const op_info *info = &op_table[call->op];
    bool open = false;
    for (int i = 0; i < info->tensor_count; i++)
        open |= layout_is_open(&given->call.tensors[i].layout);
    for (int i = 0; i < info->tensor_count; i++) {
        if (!call->tensors[i].layout.dtype || info->tensors[i].role == DCD_OUTPUT) continue;
        const op_tensor *read = &call->tensors[i];
        const bool written = footprint_meets(&past->written, read);
        if (!written && !given->temporary[i]) p->constants[index] |= 1U << i;
        const op_tensor part = {given->call.tensors[i].data, read->layout};
        if (given->temporary[i] && !(p->written[index] & 1U << i) &&
            layout_count(&read->layout) > 0 &&
            !(written && temporaries_may_hold(&past->temporaries, given->temporary[i], &part)))
            return fail(error, DCD_BAD_ARGUMENT, "%s: no earlier call writes %s temporary",
                        info->tensors[i].name, written ? "some of this" : "this");
        if (!open && footprint_meets(&past->written_in_part, read))
            return fail(error, DCD_BAD_ARGUMENT,
                        "%s: an earlier call writes only as many of its rows as a run has, so it "
                        "needs an open extent here too",
                        info->tensors[i].name);
    }
    return DCD_OK;
}

static dcd_code note_uses(const program *p, int index, const op_call *call, history *past,
                          dcd_error *error) {
    const program_call *given = &p->calls[index];
    for (int i = 0; i < op_table[call->op].tensor_count; i++) {
        if (!call->tensors[i].layout.dtype) continue;
        const op_tensor *used = &call->tensors[i];
        const op_tensor *tensor = &given->call.tensors[i];
        const bool writes = p->written[index] & 1U << i;
        if (given->temporary[i])
            TRY(temporaries_note(&past->temporaries, given->temporary[i], index,
                                 &(op_tensor){tensor->data, used->layout}, writes, error));
        if (!writes) continue;
        TRY(footprint_add(&past->written, used, error));
        if (layout_is_open(&tensor->layout))
            TRY(footprint_add(&past->written_in_part, used, error));
    }
    return DCD_OK;
}

static dcd_code study_call(program *p, int index, history *past, dcd_error *error) {
    program_call *given = &p->calls[index];
    op_call call = given->call;
    for (int i = 0; i < op_table[call.op].tensor_count; i++) {
        if (!call.tensors[i].layout.dtype)
            given->temporary[i] = 0;
        else if (close_tensor(&call.tensors[i], given->temporary[i], p->most, past, error))
            return blame_tensor(&call, i, error);
    }
    op_checked checked;
    TRY(op_check(&call, &checked, error));
    p->written[index] = checked.written;
    if (!checked.empty) p->work += checked.work;
    TRY(note_reads(p, index, &call, past, error));
    return note_uses(p, index, &call, past, error);
}

static dcd_code study(program *p, history *past, int *failed_call, dcd_error *error) {
    for (*failed_call = 0; *failed_call < p->count; ++*failed_call)
        TRY(study_call(p, *failed_call, past, error));
    *failed_call = -1;
    if (!past->followed.tokens) p->most.tokens = 0;
    if (!past->followed.sequences) p->most.sequences = 0;

    TRY(temporaries_lay_out(&past->temporaries, &p->temporary_bytes, error));
    for (program_call *c = p->calls; c < p->calls + p->count; c++) {
        for (int i = 0; i < op_table[c->call.op].tensor_count; i++) {
            if (!c->temporary[i]) continue;
            void **data = &c->call.tensors[i].data;
            *data = as_pointer((uintptr_t)*data +
                               temporaries_offset(&past->temporaries, c->temporary[i]));
        }
    }
    return DCD_OK;
}

static dcd_code fill(program *p, int *failed_call, dcd_error *error) {
    if (p->count > PROGRAM_MAX_CALLS)
        return fail(error, DCD_LIMIT, "got %d calls, and a program may have %d", p->count,
                    PROGRAM_MAX_CALLS);
    if (p->most.tokens < 0 || p->most.sequences < 0)
        return fail(error, DCD_BAD_ARGUMENT, "the most tokens and sequences may not be negative");
    p->written = calloc((size_t)p->count + 1, sizeof *p->written);
    p->constants = calloc((size_t)p->count + 1, sizeof *p->constants);
    if (!p->written || !p->constants)
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a program");
    history past = {0};
    const dcd_code code = study(p, &past, failed_call, error);
    footprint_free(&past.written);
    footprint_free(&past.written_in_part);
    temporaries_free(&past.temporaries);
    return code;
}

dcd_code program_create(program_call *calls, int count, dcd_sizes most, program **created,
                        int *failed_call, dcd_error *error) {
    *failed_call = -1;
    program *p = malloc(sizeof *p);
    if (!p) {
        free(calls);
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a program");
    }
    *p = (program){.calls = calls, .count = count, .most = most};
    const dcd_code code = fill(p, failed_call, error);
    if (code == DCD_OK)
        *created = p;
    else
        program_free(p);
    return code;
}

void program_free(program *p) {
    if (!p) return;
    free(p->calls);
    free(p->written);
    free(p->constants);
    free(p);
}
