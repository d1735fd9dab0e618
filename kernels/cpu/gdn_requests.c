/* The workspace holds the requests, then the copy of cu_seqlens. */
#include "kernels/cpu/gdn_requests.h"

uint64_t gdn_workspace_bytes(int32_t batch) {
    return batch * sizeof(gdn_request) + (batch + 1) * sizeof(int32_t);
}

/* Gives NO_SLOT for padding. False for a bad index. */
static bool read_slot(const cpu_call *call, const gdn_requests *indices, int64_t request,
                      int column, int32_t *slot) {
    const int32_t value = read_index(&indices->state_indices, request, column);
    *slot = value < indices->first_live_slot ? NO_SLOT : value;
    return *slot < indices->slots ||
           report_index(call, GDN_STATE_INDICES, request * indices->columns + column, value);
}

/* False unless the request is to be computed. */
static bool read_request(const cpu_call *call, const gdn_requests *indices, int32_t number,
                         gdn_request *request) {
    if (request->tokens == 0) return false;
    request->accepted = indices->drafts ? read_index(&indices->num_accepted, number, 0) : 1;
    if (request->accepted < 1 || request->accepted > indices->width)
        return report_index(call, GDN_NUM_ACCEPTED, number, request->accepted);

    const int column = indices->slot_for_each ? request->accepted - 1 : 0;
    if (!read_slot(call, indices, number, column, &request->source)) return false;
    if (request->source == NO_SLOT) return false;
    for (int t = 0; indices->slot_for_each && t < request->tokens; t++)
        if (!read_slot(call, indices, number, t, &request->destinations[t])) return false;
    return true;
}

static void clear_tokens(const operand *out, int32_t first, int32_t end, int rows,
                         size_t row_bytes) {
    for (int32_t token = first; token < end; token++)
        for (int row = 0; row < rows; row++) memset(address(out, token, row), 0, row_bytes);
}

void read_gdn_requests(const cpu_call *call, const gdn_requests *indices, const operand *out,
                       int rows, size_t row_bytes) {
    gdn_request *requests = call->workspace;
    int32_t *offsets = (int32_t *)(requests + indices->batch);
    read_token_offsets(call, &indices->cu_seqlens, GDN_CU_SEQLENS, indices->batch, indices->tokens,
                       indices->most_tokens, offsets);

    int32_t handled = 0;
    for (int32_t i = 0; i < indices->batch; i++) {
        requests[i] =
            (gdn_request){.first_token = offsets[i], .tokens = offsets[i + 1] - offsets[i]};
        if (read_request(call, indices, i, &requests[i])) {
            clear_tokens(out, handled, offsets[i], rows, row_bytes);
            handled = offsets[i + 1];
        } else {
            requests[i].tokens = 0;
        }
    }
    clear_tokens(out, handled, indices->tokens, rows, row_bytes);
}
