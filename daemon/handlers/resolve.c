#include "daemon/handlers/resolve.h"

#include "proto/layout.h"

#include <stdlib.h>

/* More than any request may carry; it keeps the sums of inline sizes from overflowing. */
#define HUGE_INLINE_BYTES (UINT64_C(1) << 40)

static dcd_code locate(resolution *res, resolved_call *rc, int index, dcd_error *error) {
    wire_tensor *tensor = &rc->wire.tensors[index];
    const dcd_tensor_info *info = &op_table[rc->wire.op].tensors[index];
    if (tensor->place == WIRE_ABSENT && info->role == DCD_OUTPUT && !info->optional)
        tensor->place = WIRE_INLINE;
    if (tensor->place == WIRE_NAME) {
        const name *n;
        TRY(name_get(res->services->names, tensor->name, &n, error));
        *tensor = n->tensor;
    }
    rc->call.tensors[index].layout = tensor->layout;
    if (tensor->place == WIRE_INLINE && !tensor->data.data && info->role != DCD_OUTPUT)
        return fail(error, DCD_BAD_ARGUMENT, "needs a buffer, a name or inline data");
    if (tensor->place != WIRE_BUFFER) return DCD_OK;

    buffer *b;
    TRY(buffer_find(res->services->heap, res->account, tensor->buffer, &b, error));
    const dcd_layout largest = layout_at(&tensor->layout, res->most);
    TRY(layout_check(&largest, error));
    TRY(buffer_check_access(b, res->account, tensor->offset, (uint64_t)dcd_layout_span(&largest),
                            error));
    res->may_alias |= b->slab->pool == POOL_IMPORT && !b->slab->by_ipc;
    rc->call.tensors[index].data = buffer_address(b) + tensor->offset;
    if (b->sealed) rc->sealed |= 1U << index;
    return pins_add(res->pins, b, error);
}

static dcd_code place_inline(resolution *res, resolved_call *rc, dcd_error *error) {
    dcd_layout outputs[OP_MAX_TENSORS];
    bool inferred = false;
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        wire_tensor *tensor = &rc->wire.tensors[i];
        if (tensor->place != WIRE_INLINE) continue;
        if (tensor->layout.dtype == DCD_NO_DTYPE) {
            if (!inferred) TRY(op_output_layouts(&rc->call, outputs, error));
            inferred = true;
            rc->call.tensors[i].layout = tensor->layout = outputs[i];
        }
        uint64_t bytes = (uint64_t)dcd_layout_span(&tensor->layout);
        if (bytes > HUGE_INLINE_BYTES) bytes = HUGE_INLINE_BYTES;
        tensor->offset = res->staged_bytes;
        tensor->data.size = bytes;
        res->inline_bytes += bytes;
        res->staged_bytes += round_up(bytes, EXTENT_ALIGNMENT);
    }
    return DCD_OK;
}

static dcd_code locate_all(resolution *res, resolved_call *rc, dcd_error *error) {
    const op_info *info = &op_table[rc->wire.op];
    rc->call.op = rc->wire.op;
    memcpy(rc->call.options, rc->wire.options, sizeof rc->call.options);
    TRY(names_expand_layer(res->services->names, &rc->wire, error));
    for (int i = 0; i < info->tensor_count; i++) {
        const dcd_code code = locate(res, rc, i, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%s", info->tensors[i].name);
        return code;
    }
    return place_inline(res, rc, error);
}

static dcd_code counted(const resolution *res, const resolved_call *rc, dcd_code code) {
    if (code != DCD_OK) count_up(&res->services->device_stats->ops[rc->wire.op].errors[code], 1);
    return code;
}

dcd_code resolve_read(resolution *res, msgpack_object_array calls, const char *fields,
                      dcd_error *error) {
    res->failed_call = -1;
    if (calls.size > MAX_CALLS)
        return fail(error, DCD_LIMIT, "got %u calls, and a list or step may have %d", calls.size,
                    MAX_CALLS);
    res->calls = calloc(calls.size ? calls.size : 1, sizeof *res->calls);
    if (!res->calls) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the calls");
    res->count = (int)calls.size;
    for (int i = 0; i < res->count; i++) {
        resolved_call *rc = &res->calls[i];
        res->failed_call = i;
        if (fields) TRY(wire_only(&calls.ptr[i], fields, error));
        TRY((res->is_step ? wire_read_open_call : wire_read_call)(&calls.ptr[i], &rc->wire, error));
        TRY(counted(res, rc, locate_all(res, rc, error)));
    }
    res->failed_call = -1;
    return DCD_OK;
}

static dcd_code check_writes(const resolved_call *rc, uint32_t written, dcd_error *error) {
    const uint32_t forbidden = written & rc->sealed;
    if (!forbidden) return DCD_OK;
    return fail(error, DCD_DENIED, "%s: is published, and so cannot be written",
                op_table[rc->call.op].tensors[__builtin_ctz(forbidden)].name);
}

static dcd_code check_work(const resolution *res, double work, dcd_error *error) {
    const double most = (double)res->services->settings->max_work;
    if (work <= most) return DCD_OK;
    return fail(error, DCD_LIMIT, "this could work through %.3g bytes, and --max-work is %.3g",
                work, most);
}

/* Earlier requests may still be running, so only published tensors are constant. */
static dcd_code add_call(resolved_call *rc, char *inline_base, call_list *list, dcd_error *error) {
    for (int i = 0; i < OP_MAX_TENSORS; i++)
        if (rc->wire.tensors[i].place == WIRE_INLINE)
            rc->call.tensors[i].data = inline_base + rc->wire.tensors[i].offset;
    TRY(call_list_add(list, &rc->call, rc->sealed, error));
    return check_writes(rc, list->calls[list->count - 1].checked.written, error);
}

dcd_code resolve_list(resolution *res, char *inline_base, call_list *out, dcd_error *error) {
    for (res->failed_call = 0; res->failed_call < res->count; res->failed_call++) {
        resolved_call *rc = &res->calls[res->failed_call];
        TRY(counted(res, rc, add_call(rc, inline_base, out, error)));
    }
    res->failed_call = -1;
    return check_work(res, out->totals.work, error);
}

dcd_code resolve_program(resolution *res, program **out, dcd_error *error) {
    program_call *calls = calloc((size_t)res->count + 1, sizeof *calls);
    if (!calls) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the calls");
    for (int i = 0; i < res->count; i++) calls[i].call = res->calls[i].call;
    const dcd_code code =
        program_create(calls, res->count, res->most, out, &res->failed_call, error);
    if (res->failed_call >= 0) counted(res, &res->calls[res->failed_call], code);
    TRY(code);
    for (res->failed_call = 0; res->failed_call < res->count; res->failed_call++) {
        const int i = res->failed_call;
        TRY(counted(res, &res->calls[i], check_writes(&res->calls[i], (*out)->written[i], error)));
        if (res->may_alias) (*out)->constants[i] &= res->calls[i].sealed;
    }
    res->failed_call = -1;
    return check_work(res, (*out)->work, error);
}

bool resolve_is_shared_gemv(const resolution *res) {
    const resolved_call *only = res->count == 1 ? res->calls : NULL;
    return only && op_is_gemv(only->wire.op) && (only->sealed & 1U << GEMV_W);
}

void resolve_release(resolution *res) {
    free(res->calls);
    res->calls = NULL;
}

void blame_call(int position, wire_writer *reply, dcd_error *error) {
    if (position < 0) return;
    wire_put_int(reply, "call", position);
    error_prefix(error, "call %d", position);
}
