/* The requests that carry work: calls, lists of calls and steps. */
#include "client/lib/call.h"
#include "client/lib/request.h"
#include "proto/layout.h"

#include <inttypes.h>
#include <stdlib.h>

/* Counts a request's tensor data against the daemon's limit, before any of it is copied. */
typedef struct allowance {
    uint64_t used, limit;
} allowance;

static allowance allowance_of(dcd_client *client) {
    return (allowance){.limit = client_limits_now(client).inline_bytes};
}

static dcd_code spend(allowance *data, uint64_t size, const char *what, dcd_error *error) {
    if (size > data->limit - data->used)
        return fail(error, DCD_LIMIT,
                    "%s: %" PRIu64
                    " bytes take the request past the daemon's inline_bytes (%" PRIu64
                    "); put large tensors in buffers",
                    what, size, data->limit);
    data->used += size;
    return DCD_OK;
}

/* Turns the caller's view of an inline tensor into the wire's. `*copy` is the caller's to free. */
static dcd_code pack_inline(dcd_request *request, uint32_t position, const dcd_tensor_info *info,
                            wire_tensor *tensor, char **copy, dcd_error *error) {
    const dcd_layout layout = tensor->layout;
    if (info->role != DCD_INPUT) {
        const output item = {position, info->name, info->role == DCD_UPDATED,
                             (void *)tensor->data.data, layout};
        TRY(outputs_add(&request->outputs, item, error));
    }
    tensor->layout = dcd_dense(layout.dtype, layout.ndim, layout.shape);
    if (info->role == DCD_OUTPUT) {
        tensor->data = (wire_bytes){0};
    } else if (!layout_is_dense(&layout)) {
        *copy = malloc(tensor->data.size);
        if (!*copy) return fail_no_memory(error);
        gather(*copy, tensor->data.data, &layout);
        tensor->data.data = *copy;
    }
    return DCD_OK;
}

static dcd_code put_call(dcd_request *request, const dcd_call *call, uint32_t position,
                         allowance *data, dcd_error *error) {
    TRY(dcd_call_error(call, error));
    wire_call wire = call->wire;
    const op_info *op = &op_table[wire.op];
    char *copies[OP_MAX_TENSORS] = {0};
    dcd_code code = DCD_OK;
    for (int i = 0; i < op->tensor_count && code == DCD_OK; i++) {
        const dcd_tensor_info *info = &op->tensors[i];
        wire_tensor *tensor = &wire.tensors[i];
        if (tensor->place == WIRE_ABSENT && info->role == DCD_OUTPUT && !info->optional)
            code = fail(error, DCD_BAD_ARGUMENT, "%s: missing; %s needs %s", info->name, op->name,
                        info->help);
        if (tensor->place != WIRE_INLINE) continue;
        code = spend(data, tensor->data.size, info->name, error);
        if (code == DCD_OK) code = pack_inline(request, position, info, tensor, &copies[i], error);
    }
    if (code == DCD_OK) wire_put_call(&request->message, &wire);
    for (int i = 0; i < op->tensor_count; i++) free(copies[i]);
    return code;
}

static dcd_code put_list(dcd_request *request, dcd_call *const *calls, size_t count,
                         dcd_error *error) {
    allowance data = allowance_of(request->client);
    wire_open_list(&request->message, "calls");
    for (size_t i = 0; i < count; i++) {
        wire_open_map(&request->message, NULL);
        const dcd_code code = put_call(request, calls[i], (uint32_t)i, &data, error);
        if (code != DCD_OK) {
            error_prefix(error, "call %zu", i);
            return code;
        }
        wire_close(&request->message);
    }
    wire_close(&request->message);
    return DCD_OK;
}

/* Sends a request whose fields were written with `code`, and hands it over or frees it. */
static dcd_code hand_over(dcd_request *made, dcd_code code, uint32_t deadline_us,
                          dcd_request **request, dcd_error *error) {
    if (code == DCD_OK && deadline_us) wire_put_uint(&made->message, "deadline_us", deadline_us);
    if (code == DCD_OK) code = request_send_reporting(made, error);
    if (code == DCD_OK)
        *request = made;
    else
        dcd_request_free(made);
    return code;
}

static dcd_code wait_and_free(dcd_request *request, dcd_error *error) {
    const dcd_code code = dcd_wait(request, request->client->timeout_ms, error);
    dcd_request_free(request);
    return code;
}

dcd_code dcd_submit(dcd_client *client, dcd_call *const *calls, size_t count, uint32_t deadline_us,
                    dcd_request **request, dcd_error *error) {
    REQUIRE(request);
    *request = NULL;
    if (count > 0) REQUIRE(calls);
    dcd_request *made;
    TRY(request_begin(client, count == 1 ? "call" : "calls", &made, error));
    if (count != 1)
        return hand_over(made, put_list(made, calls, count, error), deadline_us, request, error);
    allowance data = allowance_of(client);
    return hand_over(made, put_call(made, calls[0], 0, &data, error), deadline_us, request, error);
}

dcd_code dcd_execute(dcd_client *client, const dcd_call *call, dcd_error *error) {
    dcd_request *request;
    TRY(dcd_submit(client, (dcd_call *const *)&call, 1, 0, &request, error));
    return wait_and_free(request, error);
}

static dcd_code put_sizes(dcd_request *request, dcd_sizes sizes, dcd_error *error) {
    if (sizes.tokens < 0 || sizes.sequences < 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "got %d tokens and %d sequences, and neither may be negative", sizes.tokens,
                    sizes.sequences);
    wire_put_sizes(&request->message, sizes);
    return DCD_OK;
}

dcd_code dcd_prepare(dcd_client *client, dcd_call *const *calls, size_t count, dcd_step *step,
                     dcd_error *error) {
    return dcd_prepare_open(client, calls, count, (dcd_sizes){0}, step, error);
}

dcd_code dcd_prepare_open(dcd_client *client, dcd_call *const *calls, size_t count, dcd_sizes most,
                          dcd_step *step, dcd_error *error) {
    REQUIRE(step);
    if (count > 0) REQUIRE(calls);
    dcd_request *request;
    TRY(request_begin(client, "prepare", &request, error));
    dcd_code code = put_sizes(request, most, error);
    if (code == DCD_OK) code = put_list(request, calls, count, error);
    if (code != DCD_OK) {
        dcd_request_free(request);
        return code;
    }
    uint64_t number = 0;
    TRY(request_complete_for(request, "step", &number, error));
    *step = (dcd_step)number;
    return DCD_OK;
}

dcd_code dcd_release(dcd_client *client, dcd_step step, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(client, "release", &request, error));
    wire_put_uint(&request->message, "step", step);
    return request_complete(request, error);
}

static dcd_code check_transfers(dcd_client *client, const dcd_transfer *transfers, size_t count,
                                dcd_error *error) {
    allowance data = allowance_of(client);
    for (size_t i = 0; i < count; i++) {
        if (!transfers[i].write == !transfers[i].read)
            return fail(error, DCD_BAD_ARGUMENT, "transfer %zu needs exactly one of write and read",
                        i);
        TRY(spend(&data, transfers[i].size, "transfers", error));
    }
    return DCD_OK;
}

static dcd_code put_transfers(dcd_request *request, const dcd_transfer *transfers, size_t count,
                              bool reads, dcd_error *error) {
    wire_writer *message = &request->message;
    wire_open_list(message, reads ? "read" : "write");
    for (size_t i = 0; i < count; i++) {
        const dcd_transfer *transfer = &transfers[i];
        if ((transfer->read != NULL) != reads) continue;
        wire_open_map(message, NULL);
        wire_put_uint(message, "buffer", transfer->buffer);
        wire_put_uint(message, "offset", transfer->offset);
        if (reads) {
            wire_put_uint(message, "size", transfer->size);
            TRY(outputs_add_read(&request->outputs, (uint32_t)request->outputs.count,
                                 transfer->read, transfer->size, error));
        } else {
            wire_put_bytes(message, "data", transfer->write, transfer->size);
        }
        wire_close(message);
    }
    wire_close(message);
    return DCD_OK;
}

static dcd_code put_run(dcd_request *request, dcd_step step, dcd_sizes sizes,
                        const dcd_transfer *transfers, size_t count, dcd_error *error) {
    wire_put_uint(&request->message, "step", step);
    TRY(put_sizes(request, sizes, error));
    if (count == 0) return DCD_OK;
    REQUIRE(transfers);
    TRY(check_transfers(request->client, transfers, count, error));
    TRY(put_transfers(request, transfers, count, false, error));
    return put_transfers(request, transfers, count, true, error);
}

dcd_code dcd_submit_run(dcd_client *client, dcd_step step, const dcd_transfer *transfers,
                        size_t count, uint32_t deadline_us, dcd_request **request,
                        dcd_error *error) {
    return dcd_submit_run_at(client, step, (dcd_sizes){0}, transfers, count, deadline_us, request,
                             error);
}

dcd_code dcd_submit_run_at(dcd_client *client, dcd_step step, dcd_sizes sizes,
                           const dcd_transfer *transfers, size_t count, uint32_t deadline_us,
                           dcd_request **request, dcd_error *error) {
    REQUIRE(request);
    *request = NULL;
    dcd_request *made;
    TRY(request_begin(client, "run", &made, error));
    return hand_over(made, put_run(made, step, sizes, transfers, count, error), deadline_us,
                     request, error);
}

dcd_code dcd_run(dcd_client *client, dcd_step step, const dcd_transfer *transfers, size_t count,
                 dcd_error *error) {
    return dcd_run_at(client, step, (dcd_sizes){0}, transfers, count, error);
}

dcd_code dcd_run_at(dcd_client *client, dcd_step step, dcd_sizes sizes,
                    const dcd_transfer *transfers, size_t count, dcd_error *error) {
    dcd_request *request;
    TRY(dcd_submit_run_at(client, step, sizes, transfers, count, 0, &request, error));
    return wait_and_free(request, error);
}
