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
            load_index(batch.num_accepted, request),
            load_index(batch.state_indices, request, min(lane, batch.width - 1)),
            load_index(batch.cu_seqlens, 0),
            load_index(batch.cu_seqlens, batch.batch)};
}

DEVICE bool scan_cu_seqlens(const Batch &batch) {
    bool bad = false;
#pragma unroll 1
    for (int r = threadIdx.x; r < batch.batch; r += blockDim.x) {
        const int first = load_index(batch.cu_seqlens, r);
        const int end = load_index(batch.cu_seqlens, r + 1);
        if (is_range(first, end, batch.tokens, batch.width)) continue;
        bad = true;
        if (first < 0 || first > batch.tokens)
            report_bad_index(batch.fault, GDN_CU_SEQLENS, r, first);
        else
            report_bad_index(batch.fault, GDN_CU_SEQLENS, r + 1, end);
    }
    return bad;
}

// This thread's share of the check; the block joins the shares with __syncthreads_or.
DEVICE bool sees_bad_cu_seqlens(const Batch &batch) {
    return batch.verdict ? load_once<int>(batch.verdict) : scan_cu_seqlens(batch);
}

// A whole warp calls this. gdn_conv uses a request's first slot alone.
template <bool FIRST_SLOT_ONLY>
DEVICE Request check_request(const Batch &batch, const Entries &entries) {
    const int lane = threadIdx.x % WARP_SIZE;
    const bool ranged = is_range(entries.first, entries.end, batch.tokens, batch.width);
    const bool counted = entries.accepted >= 1 && entries.accepted <= batch.width;
    const int source_lane = FIRST_SLOT_ONLY || !counted ? 0 : entries.accepted - 1;

    Request checked;
    checked.first = entries.first;
    checked.count = ranged ? entries.end - entries.first : 0;
    checked.accepted = entries.accepted;
    checked.source = lane_read(entries.slot, source_lane);
    checked.destination = entries.slot >= batch.first_live_slot ? entries.slot : -1;

    const bool runs = checked.count > 0 && counted && checked.source >= batch.first_live_slot;
    const bool used = lane == source_lane || (!FIRST_SLOT_ONLY && lane < checked.count);
    checked.bad_accepted = checked.count > 0 && !counted;
    checked.bad_slot = runs && used && checked.destination >= batch.slots;
    checked.live = !any_lane(checked.bad_slot) && runs;
    return checked;
}

// Once cu_seqlens is known to be good; until then it is not known which entries are in use.
DEVICE void report_offence(const Batch &batch, int request, const Request &checked) {
    const int position = request * batch.width + threadIdx.x % WARP_SIZE;
    if (checked.bad_accepted)
        report_bad_index(batch.fault, GDN_NUM_ACCEPTED, request, checked.accepted);
    if (checked.bad_slot)
        report_bad_index(batch.fault, GDN_STATE_INDICES, position, checked.destination);
}

// The tokens for which this request's blocks write zeros: its own unless it is live, and every
// batch-th of those that no request owns, which is all of them if cu_seqlens is bad.
template <class Visit>
DEVICE void for_each_idle_token(const Batch &batch, int request, const Entries &entries,
                                const Request &checked, bool bad_cu_seqlens, Visit visit) {
    const int before = bad_cu_seqlens ? batch.tokens : min(entries.batch_first, batch.tokens);
#pragma unroll 1
    for (int token = request; token < before; token += batch.batch) visit(token);
    if (bad_cu_seqlens) return;
    const int after = max(0, min(entries.batch_end, batch.tokens));
#pragma unroll 1
    for (int token = after + request; token < batch.tokens; token += batch.batch) visit(token);
    if (checked.live) return;
#pragma unroll 1
    for (int t = 0; t < checked.count; t++) visit(checked.first + t);
}

static __global__ void judge_cu_seqlens(const __grid_constant__ Batch batch) {
    const int bad = __syncthreads_or(scan_cu_seqlens(batch));
    if (threadIdx.x == 0) *batch.verdict = bad;
}

static dcd_code plan_batch(const device_info *device, int batch, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = batch > LARGE_BATCH ? sizeof(int) : 0;
    return prepare_kernel(judge_cu_seqlens, device, error);
}

// Fills `batch` for the op's own kernel, which is launched next.
static dcd_code start_batch(const gdn_requests &requests, const op_context *context, Batch *batch,
                            dcd_error *error) {
    *batch = {requests, context->fault, nullptr};
    if (requests.batch <= LARGE_BATCH) return DCD_OK;
    batch->verdict = static_cast<int *>(context->workspace);
    return launch_kernel(judge_cu_seqlens, {1, 1024}, context->stream, error, *batch);
}

} // namespace gdn

#endif
