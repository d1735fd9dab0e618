// The kernel for a single token, which is most of a model's step at batch 1. There a product is so
// short that what counts is the time from the previous kernel's end to its own. So rows are shared
// out in pairs and not in tiles, which gives every SM some of even a small matrix, and all that can
// be is done before the wait. Each way to start has a kernel of its own, and rare forms are left to
// few.cuh, since an instruction that must be fetched behind a stream of weights takes a
// microsecond.
//
// Unless x is rescaled, a term's product has the bits that few.cuh gives it, and the terms are
// added in the same order.
#ifndef DECODED_KERNELS_CUDA_GEMV_SINGLE_KERNEL_CUH
#define DECODED_KERNELS_CUDA_GEMV_SINGLE_KERNEL_CUH

#include "kernels/cuda/gemv/single/cells.cuh"
#include "kernels/gpu/route.cuh"

namespace gemv::single {

// SUM_LANES lanes add up a pair, and the first two of them each finish one of its rows.
class Finisher {
  public:
    DEVICE Finisher(const Job &job, const Share &share) : job(job) {
        const int lane = threadIdx.x % SUM_LANES, upper = share.first_pair + pair();
        if (lane > 1 || pair() >= share.pairs) return;
        row = upper + lane * job.lower;
        // With an odd number of rows, the middle one is in two pairs.
        if (lane ? job.y.gated : upper >= job.lower) return;
        to = token_row(job.y.out, share.l, 0) + int64_t{row} * (job.y.out.dtype == DCD_F32 ? 4 : 2);
        pin(to);
    }

    DEVICE void load_alpha(int matrix) {
        if (row >= 0 && matrix >= 0) alpha = job.y.load_alpha(matrix, row);
    }
    DEVICE void load_residual(int l) {
        if (to && job.y.residual.data)
            residual = RawFloat::load(DCD_BF16, token_row(job.y.residual, l, 0), row);
    }

    // By a whole warp. `scale` multiplies the sums.
    DEVICE void finish(const float2 *products, int pairs, float scale, bool has_matrix) const {
        const int lane = threadIdx.x % SUM_LANES, parts = HAS_WGMMA ? SUM_LANES : job.parts;
        const int terms = pair() < pairs && lane < parts ? job.terms.value : 0;
        products += pair() * terms + lane;
        float2 sums = {};
#pragma unroll 1
        for (int left = terms - lane; left > 0; left -= 4 * parts, products += 4 * parts)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float2 product = i * parts < left ? products[i * parts] : float2{};
                sums = {sums.x + product.x, sums.y + product.y};
            }
        float sum = (lane % 2 ? sums.y : sums.x) + lane_xor(lane % 2 ? sums.x : sums.y, 1);
        sum += lane_xor(sum, 2);
        sum += lane_xor(sum, 4);
        float value = has_matrix ? fmaf(sum * scale, alpha, 0.0f) : 0;
        if (job.y.gated) value = swiglu(value, lane_xor(value, 1));
        if (to) store_value(job.y.out.dtype, to, 0, __fadd_rn(value, residual.widen(DCD_BF16)));
    }

  private:
    static DEVICE int pair() { return threadIdx.x / SUM_LANES; }

    const Job &job;
    int row = -1;
    char *to = nullptr;
    float alpha = 1;
    RawFloat residual = {};
};

DEVICE int picked_matrix(const Picks &picks, int pick) {
    return picks.ids.data ? picks.checked_expert(pick, Picks::entry<int>(picks.ids, 0, pick))
                          : pick;
}

// A term's product starts as its factors: its block scales and, of summed matrices, its pick's
// weight and alpha.
template <Format FORMAT, bool SUMMED>
DEVICE void weigh_terms(const Job &job, const Share &share, int matrix, float2 *products) {
    constexpr int AT_ONCE = SUMMED ? 1 : 2;
#pragma unroll AT_ONCE
    for (uint32_t i = threadIdx.x; i < share.pairs * job.terms.value; i += THREADS) {
        const uint32_t upper = share.first_pair + job.terms.quotient(i),
                       term = job.terms.remainder(i);
        const int pick = job.chunks.quotient(term), chunk = job.chunks.remainder(term);
        if (SUMMED) matrix = picked_matrix(job.picks, pick);
        const float weight = SUMMED ? job.picks.weight(0, pick) : 1;
        const auto factor = [&](uint32_t row) {
            const float outer = SUMMED ? weight * job.y.load_alpha(matrix, row) : 1;
            if (FORMAT != Format::E4M3_BLOCKS) return outer;
            return outer * load_once<float>(token_row(job.w_scale, matrix, row >> job.scale_shift) +
                                            chunk * sizeof(float));
        };
        products[i] = matrix < 0 ? float2{} : float2{factor(upper), factor(upper + job.lower)};
    }
}

// By one warp.
DEVICE void add_squares(const Job &job, Control &control) {
    const int lane = threadIdx.x % WARP_SIZE;
    const float4 four =
        lane < blockDim.x / 16 ? reinterpret_cast<const float4 *>(control.squares)[lane] : float4{};
    control.inverse_rms =
        job.norm.inverse_rms(lane_sum<WARP_SIZE>((four.x + four.y) + (four.z + four.w)));
}

template <Format FORMAT, bool NVFP4_X, Start START>
DEVICE void multiply_share(const Job &job, const route_args &route, uint32_t block, char *shared) {
    constexpr bool SUMMED = START == Start::SUMMED;
    if (!job.holds_next) start_next_grid();
    const int warp = lane_read(int(threadIdx.x / WARP_SIZE), 0), lane = threadIdx.x % WARP_SIZE;
    const bool last_warp = warp == blockDim.x / WARP_SIZE - 1;
    Control &control = *reinterpret_cast<Control *>(shared);
    float2 *products = reinterpret_cast<float2 *>(shared + job.layout.products_at);
    const Share share(job, block);
    Cells<FORMAT, NVFP4_X, SUMMED> cells(job, share, shared, warp);
    int matrix = SUMMED ? -1 : share.l;
    const auto fill_early = [&] {
        cells.aim(SUMMED && lane < job.picks.count ? picked_matrix(job.picks, lane) : matrix);
        cells.fill(0, job.layout.stages, MAY_START_EARLY && !SUMMED);
    };
    constexpr bool FILLS_EARLY = SUMMED || START == Start::EARLY;
    if constexpr (FILLS_EARLY && MAY_START_EARLY) fill_early();
    Token<FORMAT, NVFP4_X, !SUMMED> token(job, share.l, shared_address(shared));
    // Otherwise x is there already, and behind the weights it would come a microsecond later.
    if constexpr (FILLS_EARLY && !MAY_START_EARLY) token.load(), token.load_norm(), fill_early();
    Finisher finisher(job, share);
    const auto take_factors = [&] {
        finisher.load_alpha(matrix);
        if (is_weighed(FORMAT, SUMMED)) weigh_terms<FORMAT, SUMMED>(job, share, matrix, products);
    };
    const auto wait_and_load = [&] {
        wait_for_previous_grid();
        token.load();
        if (START != Start::ROUTED) finisher.load_residual(share.l);
    };

    // A team's leader can do nothing else until its copies are under way, so x goes between them.
    const auto fill_late = [&] {
        cells.aim(matrix);
        cells.fill(0, 1);
        token.store(control);
        take_factors();
        __syncthreads();
        cells.fill(1, job.layout.stages);
    };

    if constexpr (START == Start::ROUTED) {
        route::Chooser chooser(route,
                               *reinterpret_cast<route::Shared *>(shared + job.layout.route_at));
        chooser.load_bias(), token.load_norm();
        wait_and_load();
        chooser.load(0);
        chooser.choose();
        matrix = chooser.expert(share.l);
        // The next kernel reads the picks before this one has ended.
        if (last_warp && block == 0) chooser.store(0), __threadfence(), __syncwarp();
        if (last_warp) start_next_grid();
        fill_late();
    } else if constexpr (START == Start::LATE) {
        wait_and_load();
        if (job.holds_next) start_next_grid();
        token.load_norm();
        matrix = picked_matrix(job.picks, share.l);
        fill_late();
    } else {
        if constexpr (MAY_START_EARLY)
            token.load_norm(), take_factors(), wait_and_load();
        else
            finisher.load_residual(share.l), take_factors();
        token.store(control);
        __syncthreads();
    }
    if (last_warp && token.is_normed()) add_squares(job, control);
    cells.multiply();
    __syncthreads();
    if (warp * (WARP_SIZE / SUM_LANES) < share.pairs)
        finisher.finish(products, share.pairs,
                        cells.GAIN * (token.is_normed() ? control.inverse_rms : 1),
                        SUMMED || matrix >= 0);
}

// Whether a job that starts early may have another beside it.
__host__ __device__ constexpr bool has_room_beside(Format format, bool nvfp4_x) {
    return format != Format::BF16 && !nvfp4_x;
}

template <Format FORMAT, bool NVFP4_X, Start START>
__global__ void __launch_bounds__(THREADS, HAS_BULK_COPIES ? 2 : 1)
    multiply_single(const __grid_constant__ Launch launch) {
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    if (START != Start::EARLY || !has_room_beside(FORMAT, NVFP4_X) ||
        int(blockIdx.x) < launch.job.blocks)
        multiply_share<FORMAT, NVFP4_X, START>(launch.job, launch.route, blockIdx.x, shared);
    else
        multiply_share<Format::BF16, false, Start::EARLY>(launch.beside, launch.route,
                                                          blockIdx.x - launch.job.blocks, shared);
}

} // namespace gemv::single

#endif
