// The three index tensors of gdn_decode and gdn_conv, and their rules.
//
// A bad cu_seqlens stops every request, so no block may write before all of it has been checked.
// Each block does that itself, in the round trip that fetches its own request. That is quadratic
// in the batch, so for a large one a small kernel goes first and leaves its verdict.
#ifndef DECODED_KERNELS_GPU_GDN_REQUESTS_CUH
#define DECODED_KERNELS_GPU_GDN_REQUESTS_CUH

#include "kernels/gpu/indices.cuh"

namespace gdn {

constexpr int LARGE_BATCH = 512;

struct Batch : gdn_requests {
    uint64_t *fault;
    int *verdict; // of a large batch: whether cu_seqlens is bad
};

// What may be read before the previous kernel has ended: the weights; and with them the indices,
// the states and the logs.
struct Early {
    bool weights, state;
};

// The entries of one request as a warp loaded them, not yet checked.
struct Entries {
    int first, end, accepted;
    int slot;                   // lane t: state_indices[r, t]
    int batch_first, batch_end; // the tokens that any request owns
};

struct Request {
    int first, count; // tokens within T; count is 0 if there are none, or if the range is bad
    int accepted;
    int source;      // a slot of the state if `live`
    int destination; // lane t < count: likewise, or -1 for padding
    bool live;       // otherwise its outputs are zeros
    bool bad_accepted;
    bool bad_slot; // this lane's
};

DEVICE Entries load_entries(const Batch &batch, int request) {
    const int lane = threadIdx.x % WARP_SIZE;
    return {load_index(batch.cu_seqlens, request),
            load_index(batch.cu_seqlens, request + 1),
            batch.drafts ? load_index(batch.num_accepted, request) : 1,
            load_index(batch.state_indices, request, min(lane, batch.columns - 1)),
            load_index(batch.cu_seqlens, 0),
            load_index(batch.cu_seqlens, batch.batch)};
}

DEVICE bool scan_cu_seqlens(const Batch &batch, uint64_t *fault) {
    bool bad = false;
#pragma unroll 1
    for (int r = threadIdx.x; r < batch.batch; r += blockDim.x) {
        const int first = load_index(batch.cu_seqlens, r);
        const int end = load_index(batch.cu_seqlens, r + 1);
        if (is_range(first, end, batch.tokens, batch.most_tokens)) continue;
        bad = true;
        if (first < 0 || first > batch.tokens)
            report_bad_index(fault, GDN_CU_SEQLENS, r, first);
        else
            report_bad_index(fault, GDN_CU_SEQLENS, r + 1, end);
    }
    return bad;
}

// This thread's share of the check; the block joins the shares with __syncthreads_or.
DEVICE bool sees_bad_cu_seqlens(const Batch &batch, uint64_t *fault) {
    return batch.verdict ? load_once<int>(batch.verdict) : scan_cu_seqlens(batch, fault);
}

// A whole warp calls this.
DEVICE Request check_request(const Batch &batch, const Entries &entries, bool slot_for_each) {
    const int lane = threadIdx.x % WARP_SIZE;
    const bool ranged = is_range(entries.first, entries.end, batch.tokens, batch.most_tokens);
    const bool counted = entries.accepted >= 1 && entries.accepted <= batch.width;
    const int source_lane = slot_for_each && counted ? entries.accepted - 1 : 0;

    Request checked;
    checked.first = entries.first;
    checked.count = ranged ? entries.end - entries.first : 0;
    checked.accepted = entries.accepted;
    checked.source = lane_read(entries.slot, source_lane);
    checked.destination = entries.slot >= batch.first_live_slot ? entries.slot : -1;

    const bool runs = checked.count > 0 && counted && checked.source >= batch.first_live_slot;
    const bool used = lane == source_lane || (slot_for_each && lane < checked.count);
    checked.bad_accepted = checked.count > 0 && !counted;
    checked.bad_slot = runs && used && checked.destination >= batch.slots;
    checked.live = !any_lane(checked.bad_slot) && runs;
    return checked;
}

// Once cu_seqlens is known to be good; until then it is not known which entries are in use.
DEVICE void report_offence(const Batch &batch, int request, const Request &checked,
                           uint64_t *fault) {
    const int position = request * batch.columns + threadIdx.x % WARP_SIZE;
    if (checked.bad_accepted) report_bad_index(fault, GDN_NUM_ACCEPTED, request, checked.accepted);
    if (checked.bad_slot) report_bad_index(fault, GDN_STATE_INDICES, position, checked.destination);
}

// A request as a whole block sees it, so that barriers may depend on it.
struct Task {
    Entries entries;
    Request request; // not live if cu_seqlens is bad
    int destinations[GDN_MAX_DRAFTS];
    bool bad;
    uint64_t bad_cu_seqlens, offence; // fault words; 0 if there is nothing left to report

    DEVICE void report_fault(const Batch &batch) const {
        const uint64_t fault = bad ? bad_cu_seqlens : offence;
        if (threadIdx.x == 0 && fault) *batch.fault = fault;
    }
};

// All threads call this, once. It writes no global memory.
DEVICE Task &agree_on_task(const Batch &batch, int index) {
    __shared__ Task task;
    Entries entries = {};
    if (threadIdx.x < WARP_SIZE) entries = load_entries(batch, index);
    if (threadIdx.x == 0) task.offence = 0;
    if (threadIdx.x == 0 && batch.verdict) task.bad_cu_seqlens = 0;
    const bool bad = __syncthreads_or(sees_bad_cu_seqlens(batch, &task.bad_cu_seqlens));
    if (threadIdx.x < WARP_SIZE) {
        // Lanes check each other's slots, so they must agree on the rest.
        entries.first = lane_read(entries.first, 0);
        entries.end = lane_read(entries.end, 0);
        entries.accepted = lane_read(entries.accepted, 0);
        Request request = check_request(batch, entries, batch.slot_for_each);
        report_offence(batch, index, request, &task.offence);
        request.live = request.live && !bad;
        if (threadIdx.x < GDN_MAX_DRAFTS) task.destinations[threadIdx.x] = request.destination;
        if (threadIdx.x == 0) task.entries = entries, task.request = request, task.bad = bad;
    }
    __syncthreads();
    return task;
}

// The tokens for which this request's blocks write zeros: its own unless it is live, and every
// batch-th of those that no request owns, which is all of them if cu_seqlens is bad. They may be
// shared out among `parts` callers.
template <class Visit>
DEVICE void for_each_idle_token(const Batch &batch, int request, const Entries &entries,
                                const Request &checked, bool bad_cu_seqlens, Visit visit,
                                int part = 0, int parts = 1) {
    const int own = request + part * batch.batch, step = parts * batch.batch;
    const int before = bad_cu_seqlens ? batch.tokens : min(entries.batch_first, batch.tokens);
#pragma unroll 1
    for (int token = own; token < before; token += step) visit(token);
    if (bad_cu_seqlens) return;
    const int after = max(0, min(entries.batch_end, batch.tokens));
#pragma unroll 1
    for (int token = after + own; token < batch.tokens; token += step) visit(token);
    if (checked.live) return;
#pragma unroll 1
    for (int t = part; t < checked.count; t += parts) visit(checked.first + t);
}

static __global__ void judge_cu_seqlens(const __grid_constant__ Batch batch) {
    start_next_grid();
    wait_for_previous_grid();
    const int bad = __syncthreads_or(scan_cu_seqlens(batch, batch.fault));
    if (threadIdx.x == 0) *batch.verdict = bad;
}

static dcd_code plan_batch(const device_info *device, int batch, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = batch > LARGE_BATCH ? sizeof(int) : 0;
    return prepare_kernel(judge_cu_seqlens, device, error);
}

// Fills `batch` for the op's own kernel, which is launched next. `verdict` is in the workspace.
static dcd_code start_batch(const gdn_requests &requests, const op_context *context, void *verdict,
                            Batch *batch, dcd_error *error) {
    *batch = {requests, context->fault, nullptr};
    if (requests.batch <= LARGE_BATCH) return DCD_OK;
    batch->verdict = static_cast<int *>(verdict);
    return launch_kernel(judge_cu_seqlens, {1, 1024, 0, 1, true}, context->stream, error, *batch);
}

// Whether the tensor is absent, or may be read before the previous kernel has ended.
inline bool is_constant(const op_context *context, int index, const operand &tensor) {
    return !tensor.dtype || context->constants >> index & 1;
}

} // namespace gdn

#endif
