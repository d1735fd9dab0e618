// What gdn_decode's portable kernels have in common. In each, a block takes one value head of one
// request, and holds its state in registers.
#ifndef DECODED_KERNELS_GPU_GDN_HEAD_CUH
#define DECODED_KERNELS_GPU_GDN_HEAD_CUH

#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/gdn/math.cuh"
#include "kernels/gpu/gdn/requests.cuh"

// It needs the platform's keywords.
#include "kernels/gdn_log.h"

namespace gdn {

struct Mailbox;
struct Mixers;

struct Decode {
    Batch batch;
    operand qkv, a, b, a_log, dt_bias, state, gate, norm_weight, out, log;
    gdn_filter filter;
    gdn_decode_shape shape;
    float scale, norm_eps;
    Early early;
    int longest;           // of the requests that decode_tokens runs
    int resident_requests; // whose blocks of decode_logged the card holds at a time
    uint32_t *readers;     // for each request and key head; see tokens.cuh
    Mixers *mixers;        // see prompts.cuh
    operand convolved;     // a prompt's qkv, after the convolution if there is one
    Mailbox *mailboxes; // for each request, value head and token; see kernels/cuda/gdn/mailbox.cuh
};

// Fills all before `longest`. `verdict` is in the workspace.
static dcd_code start_decode(const gdn_decode_args &args, const op_context *context, void *verdict,
                             Decode *call, dcd_error *error) {
    *call = {{},           args.mixed_qkv, args.a,           args.b,           args.a_log,
             args.dt_bias, args.state,     args.output_gate, args.norm_weight, args.out,
             args.log,     args.filter,    args.shape,       args.scale,       args.norm_eps};
    TRY(start_batch(args.requests, context, verdict, &call->batch, error));
    const auto constant = [&](int index, const operand &tensor) {
        return is_constant(context, index, tensor);
    };
    call->early.weights = constant(GDN_A_LOG, args.a_log) && constant(GDN_DT_BIAS, args.dt_bias) &&
                          constant(GDN_NORM_WEIGHT, args.norm_weight) &&
                          constant(GDN_CONV_WEIGHT, args.filter.weight) &&
                          constant(GDN_CONV_BIAS, args.filter.bias);
    call->early.state = call->early.weights && !call->batch.verdict &&
                        constant(GDN_STATE_INDICES, args.requests.state_indices) &&
                        constant(GDN_CU_SEQLENS, args.requests.cu_seqlens) &&
                        constant(GDN_NUM_ACCEPTED, args.requests.num_accepted) &&
                        constant(GDN_STATE, args.state) && constant(GDN_LOG, args.log) &&
                        constant(GDN_CONV_STATE, args.filter.state);
    return DCD_OK;
}

// Where a head's tensors are.
struct Head {
    const Decode &call;
    int value, key;

    DEVICE Head(const Decode &call_, int value_)
        : call(call_), value(value_), key(value / (call.shape.value_heads / call.shape.key_heads)) {
    }

    // The first channel of q, k or v, for `part` 0, 1 or 2.
    DEVICE int channel(int part) const {
        return (part * call.shape.key_heads + (part == 2 ? value : key)) * GDN_HEAD;
    }
    // False for the q and k of all but one of the heads that share them.
    DEVICE bool owns(int part) const {
        return part == 2 || value == key * (call.shape.value_heads / call.shape.key_heads);
    }
    // Of qkv, a or b.
    static DEVICE const uint16_t *row(const operand &tensor, int token) {
        return reinterpret_cast<const uint16_t *>(tensor.data + token * tensor.stride[0]);
    }
    // Of gate or out.
    DEVICE uint16_t *vector(const operand &tensor, int token) const {
        return reinterpret_cast<uint16_t *>(tensor.data + token * tensor.stride[0] +
                                            value * tensor.stride[1]);
    }
    // Of state or log.
    DEVICE char *line(const operand &pool, int slot, int number) const {
        return pool.data + slot * pool.stride[0] + value * pool.stride[1] + number * pool.stride[2];
    }
    DEVICE uint16_t *log_row(int slot, int number) const {
        return reinterpret_cast<uint16_t *>(line(call.log, slot, number));
    }
    DEVICE uint32_t &counts(int slot) const {
        return *reinterpret_cast<uint32_t *>(log_row(slot, LOG_NOTES) + LOG_KEPT);
    }
};

// A head's decay, from the bf16 code of a token's `a`.
struct Decay {
    RawFloat a_log, dt_bias;

    Decay() = default;
    DEVICE explicit Decay(const Head &head)
        : a_log(RawFloat::load(head.call.a_log.dtype, head.call.a_log.data, head.value)),
          dt_bias(RawFloat::load(head.call.dt_bias.dtype, head.call.dt_bias.data, head.value)) {}

    DEVICE float of(const Decode &call, uint16_t a) const {
        return decay(a_log.widen(call.a_log.dtype),
                     bf16_to_float(a) + dt_bias.widen(call.dt_bias.dtype));
    }
};

// Four neighbouring values of a state's row. They are bits until `widen`, which keeps the load in
// flight.
struct Quad {
    float value[4];

    template <bool F32> DEVICE void load(const char *row, int column) {
        uint4 words = {};
        if constexpr (F32) {
            words = __ldcg(reinterpret_cast<const uint4 *>(row + 4 * column));
        } else {
            const uint2 pairs = __ldcg(reinterpret_cast<const uint2 *>(row + 2 * column));
            words = {pairs.x, pairs.y, 0, 0};
        }
        *this = {{__uint_as_float(words.x), __uint_as_float(words.y), __uint_as_float(words.z),
                  __uint_as_float(words.w)}};
    }

    template <bool F32> DEVICE void widen(dcd_dtype dtype) {
        if constexpr (F32) return;
        const Octet octet =
            Octet::unpack(dtype, {__float_as_uint(value[0]), __float_as_uint(value[1]), 0, 0});
        *this = {{octet.value[0], octet.value[1], octet.value[2], octet.value[3]}};
    }

    template <bool F32> DEVICE void store(dcd_dtype dtype, char *row, int column) const {
        const auto pair = [&](int i) {
            return dtype == DCD_F16 ? pack_pair<__half>(value[i], value[i + 1])
                                    : pack_pair<bf16>(value[i], value[i + 1]);
        };
        if constexpr (F32)
            *reinterpret_cast<uint4 *>(row + 4 * column) = {
                __float_as_uint(value[0]), __float_as_uint(value[1]), __float_as_uint(value[2]),
                __float_as_uint(value[3])};
        else
            *reinterpret_cast<uint2 *>(row + 2 * column) = {pair(0), pair(2)};
    }
};

// Thread 0 asks for a log's counts before the state's loads, and shares them after.
struct LogLength {
    uint32_t counts = 0;

    DEVICE LogLength(const Head &head, const Request &request) {
        if (head.call.log.dtype && request.live && threadIdx.x == 0)
            counts = load_once<int>(&head.counts(request.source));
    }

    // The entries that count, for all threads. If there is a fault, the task is no longer live.
    DEVICE int share(const Head &head, int index, Task &task) const {
        __shared__ int entries;
        if (!head.call.log.dtype) return 0;
        if (threadIdx.x == 0)
            entries = log_entries(counts, index, task.request.source, task.request.accepted,
                                  &task.offence);
        __syncthreads();
        return entries;
    }
};

// The rare work, after the wait for the previous kernel: faults, and the zeros of idle tokens.
DEVICE void finish_idle(const Head &head, int index, const Task &task, bool live) {
    constexpr int LANES = GDN_HEAD / 8;
    const Batch &batch = head.call.batch;
    if (live && task.entries.batch_first == 0 && task.entries.batch_end == batch.tokens) return;
    task.report_fault(batch);
    Request request = task.request;
    request.live = live;
    const auto clear = [&](int token) {
        reinterpret_cast<uint4 *>(head.vector(head.call.out, token))[threadIdx.x % LANES] = {};
    };
    for_each_idle_token(batch, index, task.entries, request, task.bad, clear, threadIdx.x / LANES,
                        blockDim.x / LANES);
}

} // namespace gdn

#endif
