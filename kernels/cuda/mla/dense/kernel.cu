// The attention kernel for many query rows on a 16-bit cache. Such rows need no widening, so wgmma
// reads them straight from shared memory, and 64 query rows are its M dimension.
//
//             64 cache rows              and their weights
//     loader  ------------->  scorer  -------------------->  accumulators
//       ^                                                         |
//       +----------------------  the stage is free  --------------+
//
// Each role is a warpgroup with a file of its own, which says what its lanes hold.
#include "kernels/cuda/mla/dense/accumulate.cuh"
#include "kernels/cuda/mla/dense/load.cuh"
#include "kernels/cuda/mla/dense/score.cuh"
#include "kernels/cuda/mla/kernels.h"

namespace mla {
namespace dense {
namespace {

constexpr int THREADS = (2 + SIDES) * GROUP_THREADS;
constexpr int SCORER_REGISTERS = 144, LOADER_REGISTERS = 48, ACCUMULATOR_REGISTERS = 160;
static_assert(sizeof(Shared) <= MOST_SHARED_BYTES);

template <class Half>
__global__ void __launch_bounds__(THREADS, 1) mla_dense(const __grid_constant__ Params p) {
    only_if<HAS_WGMMA>();
    extern __shared__ Slab memory[];
    Shared &s = *reinterpret_cast<Shared *>(memory);
    const int group = open_in_groups(p, s);
    if (group == 0) {
        grow_registers<SCORER_REGISTERS>();
        Scorer<Half>(p, s).run();
    } else if (group == 1 + SIDES) {
        shrink_registers<LOADER_REGISTERS>();
        Loader(p, s).run();
    } else {
        grow_registers<ACCUMULATOR_REGISTERS>();
        Accumulator<Half>(p, s, group - 1).run();
    }
}

} // namespace
} // namespace dense

AttentionKernel dense_kernel(const mla_decode_shape &shape) {
    using namespace dense;
    return {shape.format == KV_BF16 ? mla_dense<__nv_bfloat16> : mla_dense<__half>, THREADS,
            sizeof(Shared), ROWS, ROWS_SHIFT};
}

} // namespace mla
