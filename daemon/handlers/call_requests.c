#include "daemon/handlers/call_requests.h"

#include "daemon/handlers/resolve.h"

#include <stdlib.h>

/* A checked call is some kilobytes, so a client's later requests wait unchecked past this. */
enum { MAX_STARTED_CALLS = 2 * MAX_CALLS };

typedef struct call_state {
    resolution resolved;
    call_list list;
    bool is_list;
    copy_span up, down;
} call_state;

static void free_call_state(request *r) {
    call_state *state = r->state;
    r->client->holdings->started_calls -= (uint64_t)state->resolved.count;
    resolve_release(&state->resolved);
    call_list_free(&state->list);
    free(state);
}

static bool comes_back(const call_state *state, int call, int tensor) {
    return state->resolved.calls[call].wire.tensors[tensor].place == WIRE_INLINE &&
           (state->list.calls[call].checked.written & 1U << tensor);
}

/* Fills the staged bytes, and sets the copies that take them to the device and back. */
static void stage_inline(request *r, call_state *state) {
    uint64_t first = UINT64_MAX, end = 0;
    for (int call = 0; call < state->resolved.count; call++) {
        for (int i = 0; i < OP_MAX_TENSORS; i++) {
            const wire_tensor *tensor = &state->resolved.calls[call].wire.tensors[i];
            if (tensor->place != WIRE_INLINE) continue;
            char *host = staging_at(&r->room, tensor->offset).host;
            if (tensor->data.data)
                memcpy(host, tensor->data.data, tensor->data.size);
            else
                memset(host, 0, tensor->data.size);
            if (!comes_back(state, call, i)) continue;
            if (first == UINT64_MAX) first = tensor->offset;
            end = tensor->offset + tensor->data.size;
        }
    }
    const staging_place all = staging_at(&r->room, 0);
    if (all.device == all.pinned) return;
    state->up = (copy_span){all.device, all.pinned, state->resolved.staged_bytes};
    r->job.before = (copy_list){&state->up, 1};
    if (end == 0) return;
    state->down = (copy_span){all.pinned + first, all.device + first, end - first};
    r->job.after = (copy_list){&state->down, 1};
}

static void put_outputs(request *r, const call_state *state, int call, const char *key) {
    const wire_call *wire = &state->resolved.calls[call].wire;
    wire_open_map(&r->reply, key);
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        if (!comes_back(state, call, i)) continue;
        wire_tensor tensor = wire->tensors[i];
        tensor.data.data = staging_at(&r->room, tensor.offset).host;
        wire_put_tensor(&r->reply, op_table[wire->op].tensors[i].name, &tensor);
    }
    wire_close(&r->reply);
}

static dcd_code on_calls_done(request *r, dcd_error *error) {
    const call_state *state = r->state;
    const dcd_code code = request_outcome(r, error);
    if (code != DCD_OK && state->is_list) blame_call(r->job.failed_call, &r->reply, error);
    if (code != DCD_OK && code != DCD_BAD_INDEX) return code;
    request_put_times(r);
    if (!state->is_list) {
        put_outputs(r, state, 0, "outputs");
        return code;
    }
    wire_open_list(&r->reply, "outputs");
    for (int call = 0; call < state->resolved.count; call++) put_outputs(r, state, call, NULL);
    wire_close(&r->reply);
    return code;
}

static dcd_code check_calls(request *r, call_state *state, msgpack_object_array calls,
                            dcd_error *error) {
    resolution *res = &state->resolved;
    *res = (resolution){.services = r->services, .account = &r->client->account, .pins = &r->pins};
    const dcd_code code = resolve_read(res, calls, state->is_list ? CALL_FIELDS : NULL, error);
    r->client->holdings->started_calls += (uint64_t)res->count;
    TRY(code);
    TRY(staging_take(&r->room, res->inline_bytes, res->staged_bytes, error));
    return resolve_list(res, staging_at(&r->room, 0).device, &state->list, error);
}

static dcd_code start_calls(request *r, msgpack_object_array calls, bool is_list,
                            dcd_error *error) {
    if (r->client->holdings->started_calls >= MAX_STARTED_CALLS) return DCD_BUSY;
    TRY(request_read_deadline(r, error));
    call_state *state = r->state = calloc(1, sizeof *state);
    if (!state) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a request");
    r->free_state = free_call_state;
    state->is_list = is_list;
    const dcd_code code = check_calls(r, state, calls, error);
    if (code != DCD_OK && is_list) blame_call(state->resolved.failed_call, &r->reply, error);
    TRY(code);
    if (state->resolved.staged_bytes > 0) stage_inline(r, state);
    r->job.calls = &state->list;
    r->job.on_published_weights = resolve_is_shared_gemv(&state->resolved);
    request_submit(r, JOB_RUN, on_calls_done);
    return DCD_OK;
}

dcd_code handle_call(request *r, dcd_error *error) {
    return start_calls(r, (msgpack_object_array){1, &r->message.root}, false, error);
}

dcd_code handle_calls(request *r, dcd_error *error) {
    msgpack_object_array calls = {0};
    TRY(wire_get_list(r->fields, "calls", WIRE_REQUIRED, &calls, error));
    return start_calls(r, calls, true, error);
}
