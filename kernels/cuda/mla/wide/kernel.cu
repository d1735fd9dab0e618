// The attention kernel for many query rows on a quantised cache, on wgmma.
//
// Both products are transposed, so that the cache is wgmma's A operand: it goes from raw rows in
// shared memory through registers, where it is widened, and the query rows are the N dimension.
//
//             64 raw rows                    weights, 64 tokens x ROWS
//     loader  ----------->  scorer  ---------------------------------------->  accumulators
//       ^                                                                           |
//       +-------------------------------  16 rows are free  ------------------------+
//
// Each role is a warpgroup with a file of its own, which says what its lanes hold.
#include "kernels/cuda/mla/kernels.h"
#include "kernels/cuda/mla/wide/accumulate.cuh"
#include "kernels/cuda/mla/wide/load.cuh"
#include "kernels/cuda/mla/wide/score.cuh"

namespace mla {
namespace wide {
namespace {

constexpr int THREADS = 4 * GROUP_THREADS;

template <class S>
__global__ void __launch_bounds__(THREADS, 1) mla_wide(const __grid_constant__ Params p) {
    only_if<HAS_WGMMA>();
    extern __shared__ Block memory[];
    S &s = *reinterpret_cast<S *>(memory);
    // Each role has just what it needs, which depends on the scales that it handles.
    constexpr int SCORER_REGISTERS = S::Format::ID == KV_FP8_DS ? 128 : 112;
    constexpr int LOADER_REGISTERS = S::Format::ID == KV_MXFP4 ? 48 : 32;
    constexpr int ACCUMULATOR_REGISTERS = (512 - SCORER_REGISTERS - LOADER_REGISTERS) / 2;
    const int group = open_in_groups(p, s);
    if (group == 0) {
        shrink_registers<SCORER_REGISTERS>();
        Scorer<S>(p, s).run();
    } else if (group == 3) {
        shrink_registers<LOADER_REGISTERS>();
        Loader<S>(p, s).run();
    } else {
        grow_registers<ACCUMULATOR_REGISTERS>();
        Accumulator<S>(p, s, group - 1).run();
    }
}

template <class Format, int ROWS> AttentionKernel variant() {
    using S = Shared<Format, ROWS>;
    static_assert(sizeof(S) <= MOST_SHARED_BYTES);
    return {mla_wide<S>, THREADS, sizeof(S), ROWS, TILE_SHIFT};
}

template <class Format> AttentionKernel for_rows(int rows) {
    if (rows <= 32) return variant<Format, 32>();
    return variant<Format, 64>();
}

} // namespace
} // namespace wide

AttentionKernel wide_kernel(const mla_decode_shape &shape, int rows) {
    using namespace wide;
    switch (shape.format) {
    case KV_FP8:
        return for_rows<Fp8>(rows);
    case KV_MXFP4:
        return variant<Mxfp4, 64>();
    case KV_FP8_DS:
        // Its bf16 columns take no f16 query, and its f16 factors are too coarse for an f16 result.
        return shape.q_dtype == DCD_F16 ? AttentionKernel{} : for_rows<Fp8Ds>(rows);
    default:
        return {};
    }
}

} // namespace mla
