// The kernel for a single token, which is most of a model's step at batch 1. There a product is so
// short that what counts is the time from the previous kernel's end to its own. So rows are shared
// out in pairs and not in tiles, which gives every SM some of even a small matrix, and all that can
// be is done before the wait.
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
    DEVICE Finisher(const Job &job, const Share &share, int pair) : job(job), pair(pair) {
        const int lane = threadIdx.x % SUM_LANES, upper = share.first_pair + pair;
        if (lane > 1 || pair >= share.pairs) return;
        row = upper + lane * job.lower;
        // With an odd number of rows, the middle one is in two pairs.
        if (lane ? job.y.gated : upper >= job.lower) return;
        to = token_row(job.y.out, share.l, 0) + int64_t{row} * (job.y.out.dtype == DCD_F32 ? 4 : 2);
        pin(to);
    }

    DEVICE void load_weights(int matrix) {
        if (row < 0 || matrix < 0) return;
        alpha = job.y.load_alpha(matrix, row);
        bias = job.y.load_bias(matrix, row);
    }
    DEVICE void load_residual(int l) {
        if (to && job.y.residual.data)
            residual = RawFloat::load(job.y.residual.dtype, token_row(job.y.residual, l, 0), row);
    }

    // By a whole warp. `scale` multiplies the sums.
    DEVICE void finish(const float2 *products, int pairs, float scale, bool has_matrix) const {
        const int lane = threadIdx.x % SUM_LANES, terms = pair < pairs ? job.terms.value : 0;
        products += pair * terms + lane;
        float2 sums = {};
#pragma unroll 1
        for (int left = terms - lane; left > 0; left -= 4 * SUM_LANES, products += 4 * SUM_LANES)
#pragma unroll
            for (int i = 0; i < 4 * SUM_LANES; i += SUM_LANES) {
                const float2 product = i < left ? products[i] : float2{};
                sums = {sums.x + product.x, sums.y + product.y};
            }
        float sum = (lane % 2 ? sums.y : sums.x) + lane_xor(lane % 2 ? sums.x : sums.y, 1);
        sum += lane_xor(sum, 2);
        sum += lane_xor(sum, 4);
        float value = has_matrix ? fmaf(sum * scale, alpha, bias.widen(job.y.bias.dtype)) : 0;
        if (job.y.gated) value = swiglu(value, lane_xor(value, 1));
        if (to)
            store_value(job.y.out.dtype, to, 0,
                        __fadd_rn(value, residual.widen(job.y.residual.dtype)));
    }

  private:
    const Job &job;
    int pair, row = -1;
    char *to = nullptr;
    float alpha = 1;
    RawFloat bias = {}, residual = {};
};

DEVICE int picked_matrix(const Picks &picks, int pick) {
    return picks.ids.data ? picks.checked_expert(pick, Picks::entry<int>(picks.ids, 0, pick))
                          : pick;
}

// A term's product starts as its factors: its block scales and, of summed matrices, its pick's
// weight and alpha.
template <bool SUMMED>
DEVICE void weigh_terms(const Job &job, const Share &share, int matrix, float2 *products) {
#pragma unroll 2
    for (uint32_t i = threadIdx.x; i < share.pairs * job.terms.value; i += THREADS) {
        const uint32_t upper = share.first_pair + job.terms.quotient(i),
                       term = job.terms.remainder(i);
        const int pick = job.chunks.quotient(term), chunk = job.chunks.remainder(term);
        if (SUMMED) matrix = picked_matrix(job.picks, pick);
        const float weight = SUMMED ? job.picks.weight(0, pick) : 1;
        const auto factor = [&](uint32_t row) {
            const float outer = SUMMED ? weight * job.y.load_alpha(matrix, row) : 1;
            if (job.format != Format::E4M3_BLOCKS) return outer;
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

// `route` may be null.
template <Format FORMAT, bool NVFP4_X, bool SUMMED>
DEVICE void multiply_share(const Job &job, const route_args *route, uint32_t block, char *shared) {
    if (!job.holds_next) start_next_grid();
    const int warp = lane_read(int(threadIdx.x / WARP_SIZE), 0), lane = threadIdx.x % WARP_SIZE;
    const bool last_warp = warp == blockDim.x / WARP_SIZE - 1;
    Control &control = *reinterpret_cast<Control *>(shared);
    float2 *products = reinterpret_cast<float2 *>(shared + job.layout.products_at);
    const Share share(job, block);
    Cells<FORMAT, NVFP4_X, SUMMED> cells(job, share, shared, warp);
    const bool early = SUMMED || job.early;
    int matrix = -1;
    const auto take_picks = [&] {
        if (!SUMMED) matrix = picked_matrix(job.picks, share.l);
        cells.aim(SUMMED && lane < job.picks.count ? picked_matrix(job.picks, lane) : matrix);
    };
    if (early) take_picks(), cells.fill(0, job.layout.stages, !SUMMED);
    Token<FORMAT, NVFP4_X> token(job, share.l, shared_address(shared));
    Finisher finisher(job, share, threadIdx.x / SUM_LANES);
    const auto take_factors = [&] {
        finisher.load_weights(matrix);
        if (SUMMED || (rescales(FORMAT) && job.weighed))
            weigh_terms<SUMMED>(job, share, matrix, products);
    };
    const auto take_inputs = [&] {
        wait_for_previous_grid();
        token.load();
        finisher.load_residual(share.l);
    };

    bool has_picks = false; // for the next kernel, which reads them before this one has ended
    if (early) {
        if (!SUMMED) token.load_norm();
        take_factors();
        take_inputs();
    } else if (route && route->tokens) {
        route::Chooser chooser(*route,
                               *reinterpret_cast<route::Shared *>(shared + job.layout.route_at));
        chooser.load_bias(), token.load_norm();
        take_inputs();
        chooser.choose(0);
        cells.aim(matrix = chooser.expert(share.l));
        has_picks = last_warp && block == 0;
        if (has_picks) chooser.store(0);
    } else {
        take_inputs();
        token.load_norm();
        take_picks();
    }
    if (!early) cells.fill(0, 1);

    const float squares = token.store();
    if (threadIdx.x % 4 == threadIdx.x % WARP_SIZE / 8) control.squares[threadIdx.x / 4] = squares;
    if (has_picks) __threadfence();
    if (!early) take_factors();
    __syncthreads();
    if (job.holds_next) start_next_grid();
    if (!early) cells.fill(1, job.layout.stages);
    if (last_warp && job.norm.dtype) add_squares(job, control);
    cells.multiply();
    __syncthreads();

    if (warp * (WARP_SIZE / SUM_LANES) >= share.pairs) return;
    const float scale = cells.GAIN * (job.norm.dtype ? control.inverse_rms : 1);
    const bool has_matrix = SUMMED || matrix >= 0;
    finisher.finish(products, share.pairs, scale, has_matrix);
#pragma unroll 1
    for (int first = THREADS / SUM_LANES; first < share.pairs; first += THREADS / SUM_LANES) {
        Finisher later(job, share, first + threadIdx.x / SUM_LANES);
        later.load_weights(matrix), later.load_residual(share.l);
        later.finish(products, share.pairs, scale, has_matrix);
    }
}

template <Format FORMAT, bool NVFP4_X, bool SUMMED>
__global__ void __launch_bounds__(THREADS, 2)
    multiply_single(const __grid_constant__ Launch launch) {
    extern __shared__ __align__(BOX_ALIGN) char shared[];
    constexpr bool PLAIN = NVFP4_X || SUMMED;
    if (PLAIN || int(blockIdx.x) < launch.job.blocks)
        multiply_share<FORMAT, NVFP4_X, SUMMED>(launch.job, PLAIN ? nullptr : &launch.route,
                                                blockIdx.x, shared);
    else
        multiply_share<Format::BF16, false, false>(launch.beside, nullptr,
                                                   blockIdx.x - launch.job.blocks, shared);
}

} // namespace gemv::single

#endif
