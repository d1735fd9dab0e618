// mla_decode's choice of kernel. kernels/gpu/attention/plan.cuh has the rest of the host side.
#include "kernels/gpu/attention/plan.cuh"
#include "kernels/hip/mla/attention.cuh"

namespace mla {
namespace {

constexpr int WIDE = 4; // tiles of query rows in a block of the wide kernel
// From this many query rows in a call, q_fp8=auto quantises: a batch of 64 with 16 heads.
constexpr int LARGE_CALL = 1024;

template <class Format, int ROW_TILES = 1> AttentionKernel describe() {
    using T = Tiling<Format, ROW_TILES>;
    static_assert(sizeof(Shared<T>) + sizeof(Params) < 63 << 10, "gfx942 has no more LDS");
    return {attend<T>, THREADS, sizeof(Shared<T>), ROW_TILES * LINES, T::TOKENS == 32 ? 5 : 6};
}

AttentionKernel choose_kernel(const mla_decode_shape &shape, dcd_dtype q) {
    const bool wide = usual_rows(shape) > 2 * LINES;
    switch (shape.format) {
    case KV_BF16:
        return wide ? describe<Plain<bf16>, WIDE>() : describe<Plain<bf16>>();
    case KV_F16:
        return describe<Plain<__half>>();
    case KV_FP8:
        if (q == DCD_E4M3) return wide ? describe<Fp8Fp8, WIDE>() : describe<Fp8Fp8>();
        return wide && q == DCD_BF16 ? describe<Fp8, WIDE>() : describe<Fp8>();
    case KV_MXFP4:
        return describe<Mxfp4>();
    default:
        return describe<Fp8Ds>();
    }
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const mla_decode_shape &shape = op->mla_decode;
    const bool large = shape.tokens * shape.heads >= LARGE_CALL;
    Choice choice = {};
    choice.quantizes_q = shape.q_fp8 == Q_FP8_ALWAYS || (shape.q_fp8 == Q_FP8_AUTO && large);
    choice.attention = choose_kernel(shape, choice.quantizes_q ? DCD_E4M3 : shape.q_dtype);
    return finish_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace mla

VENDOR_KERNEL(mla_decode, mla::plan_decode, attention::launch_decode);
