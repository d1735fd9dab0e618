// mla_append. A block takes a token, and thread i its values 8 i to 8 i + 7, so an mxfp4 block is 4
// neighbouring lanes and an fp8_ds tile 16. Threads past the row hold zeros and store nothing.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/indices.cuh"

namespace mla_append {

constexpr int OCTETS = MLA_KEY / 8, THREADS = divide_up(OCTETS, WARP_SIZE) * WARP_SIZE;

template <class Word> DEVICE void store(char *words, int index, Word word) {
    if (threadIdx.x < OCTETS) reinterpret_cast<Word *>(words)[index] = word;
}

DEVICE void write_mxfp4(const Octet &octet, char *row, char *scales) {
    constexpr int LANES = 32 / 8;
    // Adding a quarter of the mantissa carries into the exponent from 1.75 up. e2m1's largest
    // exponent is 2, and e8m0 has the bias of f32.
    const uint32_t largest = __float_as_uint(lane_max<LANES>(octet.largest_magnitude()));
    const int exponent = max(static_cast<int>((largest + 0x200000) >> 23) - 2, 0);
    const uint8_t code = lane_max<LANES>(octet.has_nan()) > 0 ? 0xFF : exponent;
    store(row, threadIdx.x, octet.divided_by(e8m0_to_float(code)).pack_e2m1());
    if (threadIdx.x % LANES == 0) store(scales, threadIdx.x / LANES, code);
}

DEVICE void write_fp8_ds(const Octet &octet, char *row) {
    constexpr int LANES = 128 / 8, FP8_OCTETS = MLA_VALUE / 8;
    constexpr int SCALES_AT = MLA_VALUE, ROPE_AT = SCALES_AT + 4 * sizeof(float);
    const float least = fmaxf(lane_max<LANES>(octet.largest_magnitude()) / E4M3_MAX, 1e-4f);
    // Any mantissa bit carries into the exponent, which rounds up to a power of two.
    const float scale = __uint_as_float((__float_as_uint(least) + 0x7FFFFF) & 0x7F800000);
    if (threadIdx.x >= FP8_OCTETS) {
        store(row + ROPE_AT, threadIdx.x - FP8_OCTETS, octet.pack<__nv_bfloat16>());
        return;
    }
    store(row, threadIdx.x, octet.divided_by(scale).pack_e4m3());
    if (threadIdx.x % LANES == 0) store(row + SCALES_AT, threadIdx.x / LANES, scale);
}

static __global__ void __launch_bounds__(THREADS)
    append(const __grid_constant__ mla_append_args args, uint64_t *fault) {
    const paged_cache &cache = args.cache;
    start_next_grid(); // mla_decode comes next, and plans meanwhile
    const int token = blockIdx.x, slot = load_index(args.slots, token);
    const char *source = args.rows.data + token * args.rows.stride[0];
    const uint4 words =
        threadIdx.x < OCTETS ? load_once<uint4>(source + 16 * threadIdx.x) : uint4{};
    const float fp8_scale = args.shape.format == KV_FP8 ? load_once<float>(cache.scale.data) : 1;
    if (slot < 0) return;
    if (slot >= int64_t{cache.pages} * cache.page_size) {
        report_bad_index(fault, APPEND_SLOTS, token, slot);
        return;
    }

    const int page = slot / cache.page_size, offset = slot % cache.page_size;
    const auto row_in = [&](const operand &tensor) {
        return tensor.data + page * tensor.stride[0] + offset * tensor.stride[1];
    };
    const Octet octet = Octet::unpack(args.shape.rows_dtype, words);
    switch (args.shape.format) {
    case KV_BF16:
        return store(row_in(cache.kv), threadIdx.x, octet.pack<__nv_bfloat16>());
    case KV_F16:
        return store(row_in(cache.kv), threadIdx.x, octet.clamped(F16_MAX).pack<__half>());
    case KV_FP8:
        return store(row_in(cache.kv), threadIdx.x, octet.divided_by(fp8_scale).pack_e4m3());
    case KV_MXFP4:
        return write_mxfp4(octet, row_in(cache.kv), row_in(cache.scale));
    case KV_FP8_DS:
        return write_fp8_ds(octet, row_in(cache.kv));
    }
}

static dcd_code plan(const device_info *device, const op_shape *, op_plan *plan, dcd_error *error) {
    plan->workspace_bytes = 0;
    return prepare_kernel(append, device, error);
}

static dcd_code launch(const op_plan *, const op_args *all, const op_context *context,
                       dcd_error *error) {
    const mla_append_args &args = all->mla_append;
    return launch_kernel(append, {dim3(args.tokens), THREADS}, context->stream, error, args,
                         context->fault);
}

} // namespace mla_append

PORTABLE_KERNEL(mla_append, mla_append::plan, mla_append::launch);
