/* Building a call by name, and working out the layouts of its outputs. */
#include "client/lib/call.h"

#include "proto/layout.h"
#include "proto/ops/layers.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

dcd_code check_published_name(const char *name, dcd_error *error) {
    REQUIRE(name);
    const wire_bytes text = {name, strlen(name)};
    if (text.size == 0 || text.size > WIRE_MAX_NAME)
        return fail(error, DCD_BAD_ARGUMENT, "the name '%.*s' has %zu bytes, and needs 1 to %d",
                    WIRE_QUOTE(text), text.size, WIRE_MAX_NAME);
    for (size_t at = 0, length; at < text.size; at += length) {
        length = utf8_length(name + at, text.size - at);
        if (length == 0) return fail(error, DCD_BAD_ARGUMENT, "the name '%s' is not UTF-8", name);
    }
    return DCD_OK;
}

static wire_tensor in_buffer(const dcd_tensor *tensor) {
    return (wire_tensor){.place = WIRE_BUFFER,
                         .layout = tensor->layout,
                         .buffer = tensor->buffer,
                         .offset = tensor->offset};
}

dcd_code tensor_to_wire(const dcd_tensor *tensor, wire_tensor *wire, dcd_error *error) {
    TRY(layout_check(&tensor->layout, error));
    *wire = in_buffer(tensor);
    return DCD_OK;
}

static dcd_code start_call(dcd_call *call, const char *op, dcd_error *error) {
    REQUIRE(op);
    TRY(op_find(op, strlen(op), &call->wire.op, error));
    const op_info *info = &op_table[call->wire.op];
    for (int i = 0; i < info->option_count; i++) call->wire.options[i] = info->options[i].initial;
    return DCD_OK;
}

dcd_call *dcd_call_new(const char *op) {
    dcd_call *call = calloc(1, sizeof *call);
    if (call) start_call(call, op, &call->mistake);
    return call;
}

static void clear_tensor(wire_tensor *tensor) {
    free((void *)tensor->name.data);
    *tensor = (wire_tensor){0};
}

void dcd_call_free(dcd_call *call) {
    if (!call) return;
    for (int i = 0; i < OP_MAX_TENSORS; i++) clear_tensor(&call->wire.tensors[i]);
    free(call);
}

dcd_code dcd_call_error(const dcd_call *call, dcd_error *error) {
    if (!call) return fail(error, DCD_OUT_OF_MEMORY, "the call is NULL: no host memory for it");
    if (error && call->mistake.code != DCD_OK) *error = call->mistake;
    return call->mistake.code;
}

static dcd_code find_tensor(const dcd_call *call, const char *argument, int *index,
                            dcd_error *error) {
    REQUIRE(argument);
    return op_find_tensor(call->wire.op, argument, strlen(argument), index, error);
}

/* Every tensor setter starts here. */
static dcd_code empty_slot(dcd_call *call, const char *argument, int *index) {
    TRY(dcd_call_error(call, NULL));
    TRY(find_tensor(call, argument, index, &call->mistake));
    clear_tensor(&call->wire.tensors[*index]);
    return DCD_OK;
}

static dcd_code blame(dcd_call *call, const char *argument, dcd_code code) {
    if (code != DCD_OK) error_prefix(&call->mistake, "%s", argument);
    return code;
}

dcd_code dcd_set_tensor(dcd_call *call, const char *argument, const dcd_tensor *tensor) {
    int index;
    TRY(empty_slot(call, argument, &index));
    if (!tensor) return DCD_OK;
    TRY(blame(call, argument, layout_check_open(&tensor->layout, &call->mistake)));
    call->wire.tensors[index] = in_buffer(tensor);
    return DCD_OK;
}

dcd_code dcd_set_published(dcd_call *call, const char *argument, const char *name) {
    int index;
    TRY(empty_slot(call, argument, &index));
    TRY(blame(call, argument, check_published_name(name, &call->mistake)));
    const char *copy = strdup(name);
    if (!copy) return fail_no_memory(&call->mistake);
    call->wire.tensors[index] = (wire_tensor){.place = WIRE_NAME, .name = {copy, strlen(copy)}};
    return DCD_OK;
}

static dcd_code check_inline(dcd_role role, const void *data, const dcd_layout *layout,
                             dcd_error *error) {
    REQUIRE(layout);
    TRY(layout_check(layout, error));
    if (layout_count(layout) > 0) REQUIRE(data);
    if (role != DCD_INPUT && layout_overlaps_itself(layout))
        return fail(error, DCD_BAD_ARGUMENT, "with strides %s, it overlaps itself",
                    dims_to_text(layout->ndim, layout->strides).text);
    return DCD_OK;
}

dcd_code dcd_set_inline(dcd_call *call, const char *argument, const void *data,
                        const dcd_layout *layout) {
    int index;
    TRY(empty_slot(call, argument, &index));
    const dcd_role role = op_table[call->wire.op].tensors[index].role;
    TRY(blame(call, argument, check_inline(role, data, layout, &call->mistake)));
    call->wire.tensors[index] = (wire_tensor){
        .place = WIRE_INLINE,
        .layout = *layout,
        .data = {data ? data : "", (size_t)layout_bytes(layout)},
    };
    return DCD_OK;
}

/* From `text` if there is one, else from `value`. */
static dcd_code set_option(dcd_call *call, const char *option, const char *text, double value,
                           dcd_error *error) {
    REQUIRE(option);
    int index;
    op_call settings = {.op = call->wire.op};
    TRY(op_find_option(settings.op, option, strlen(option), &index, error));
    TRY(text ? op_set_text(&settings, index, text, strlen(text), error)
             : op_set_number(&settings, index, value, error));
    call->wire.options[index] = settings.options[index];
    return DCD_OK;
}

dcd_code dcd_set_number(dcd_call *call, const char *option, double value) {
    TRY(dcd_call_error(call, NULL));
    return set_option(call, option, NULL, value, &call->mistake);
}

dcd_code dcd_set_text(dcd_call *call, const char *option, const char *text) {
    TRY(dcd_call_error(call, NULL));
    return set_option(call, option, text ? text : "", 0, &call->mistake);
}

/* A name that is not there leaves `layout` as it is. */
static dcd_code look_up(dcd_client *client, const char *name, const char *part, dcd_layout *layout,
                        dcd_error *error) {
    char full[WIRE_MAX_NAME + 1];
    if ((size_t)snprintf(full, sizeof full, "%s%s%s", name, part ? ":" : "", part ? part : "") >=
        sizeof full)
        return DCD_OK;
    dcd_tensor tensor;
    const dcd_code code = dcd_lookup(client, full, &tensor, error);
    if (code == DCD_OK) *layout = tensor.layout;
    return code == DCD_NOT_FOUND ? DCD_OK : code;
}

static dcd_code resolve_name(dcd_client *client, const dcd_call *call, int index, op_call *shapes,
                             dcd_error *error) {
    const op_info *info = &op_table[call->wire.op];
    const char *name = call->wire.tensors[index].name.data;
    dcd_layout *layout = &shapes->tensors[index].layout;
    const char *argument = info->tensors[index].name;
    if (index == op_layer_lead(call->wire.op)) TRY(look_up(client, name, argument, layout, error));
    if (layout->dtype == DCD_NO_DTYPE) {
        TRY(look_up(client, name, NULL, layout, error));
        if (layout->dtype != DCD_NO_DTYPE) return DCD_OK;
        return fail(error, DCD_NOT_FOUND, "%s: no tensor or layer is published as '%s'", argument,
                    name);
    }
    for (int i = 0; i < info->tensor_count; i++)
        if (call->wire.tensors[i].place == WIRE_ABSENT && info->tensors[i].role == DCD_INPUT)
            TRY(look_up(client, name, info->tensors[i].name, &shapes->tensors[i].layout, error));
    return DCD_OK;
}

static dcd_code output_layout_at(const op_call *open, dcd_sizes sizes, int index,
                                 dcd_layout *layout, dcd_error *error) {
    op_call call = *open;
    dcd_layout outputs[OP_MAX_TENSORS];
    for (op_tensor *t = call.tensors; t < call.tensors + OP_MAX_TENSORS; t++)
        t->layout = layout_at(&t->layout, sizes);
    TRY(op_output_layouts(&call, outputs, error));
    *layout = outputs[index];
    return DCD_OK;
}

/* An extent is open if it grows with a count. */
static dcd_code open_output_layout(const op_call *call, int index, dcd_layout *layout,
                                   dcd_error *error) {
    bool open = false;
    for (int i = 0; i < OP_MAX_TENSORS; i++) open |= layout_is_open(&call->tensors[i].layout);
    TRY(output_layout_at(call, (dcd_sizes){2, 2}, index, layout, error));
    if (!open) return DCD_OK;
    dcd_layout more_tokens, more_of_both;
    TRY(output_layout_at(call, (dcd_sizes){3, 2}, index, &more_tokens, error));
    TRY(output_layout_at(call, (dcd_sizes){3, 3}, index, &more_of_both, error));
    for (int axis = 0; axis < layout->ndim; axis++) {
        const int64_t each = more_tokens.shape[axis] - layout->shape[axis];
        if (each > 0) layout->shape[axis] = DCD_TOKENS_TIMES(each);
        if (more_of_both.shape[axis] > more_tokens.shape[axis]) layout->shape[axis] = DCD_SEQUENCES;
    }
    *layout = dcd_dense(layout->dtype, layout->ndim, layout->shape);
    return DCD_OK;
}

dcd_code dcd_output_layout(dcd_client *client, const dcd_call *call, const char *argument,
                           dcd_layout *layout, dcd_error *error) {
    REQUIRE(layout);
    int index;
    TRY(dcd_call_error(call, error));
    TRY(find_tensor(call, argument, &index, error));
    const op_info *info = &op_table[call->wire.op];
    if (info->tensors[index].role != DCD_OUTPUT)
        return fail(error, DCD_BAD_ARGUMENT, "%s is not an output of %s", argument, info->name);

    op_call shapes = {.op = call->wire.op};
    memcpy(shapes.options, call->wire.options, sizeof shapes.options);
    for (int i = 0; i < info->tensor_count; i++)
        shapes.tensors[i].layout = call->wire.tensors[i].layout;
    for (int i = 0; i < info->tensor_count; i++)
        if (call->wire.tensors[i].place == WIRE_NAME)
            TRY(resolve_name(client, call, i, &shapes, error));
    return open_output_layout(&shapes, index, layout, error);
}
