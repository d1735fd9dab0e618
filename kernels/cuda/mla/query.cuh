// Converting a piece's queries to wgmma's B operand, for a quantised cache. A warp takes eight
// query rows at a time, and lane 4 g + t holds the columns of row g that it will hold of a key.
#ifndef DECODED_KERNELS_CUDA_MLA_QUERY_CUH
#define DECODED_KERNELS_CUDA_MLA_QUERY_CUH

#include "kernels/cuda/parts/tiles.cuh"
#include "kernels/gpu/attention/params.h"
#include "kernels/gpu/formats.cuh"

namespace mla {

template <class Format> class QueryPart {
  public:
    static constexpr int RUNS = MLA_KEY / 8 / 4; // of eight columns

    DEVICE QueryPart(const Params &p, const char *query, int t) {
        if (p.q.dtype == DCD_E4M3) {
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                const uint2 codes =
                    *reinterpret_cast<const uint2 *>(query + Format::key_column(t, run));
                const uint2 low = e4m3x4_to_f16(codes.x), high = e4m3x4_to_f16(codes.y);
                runs[run] = {low.x, low.y, high.x, high.y};
                if (stays_bf16(run)) repack<__half>(run, 1);
            }
            return;
        }
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            runs[run] = *reinterpret_cast<const uint4 *>(query + 2 * Format::key_column(t, run));
        if (p.q.dtype == DCD_BF16) convert_bf16();
    }

    // What a dot product with the converted row must be multiplied by.
    DEVICE float scale() const { return undo; }

    template <int BLOCKS> DEVICE void store(Block (*queries)[BLOCKS], int block, int lane) const {
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            store_matrices(&queries[4 * run + lane / 8][block].line[lane % 8],
                           Format::order(runs[run]));
    }

  private:
    uint4 runs[RUNS];
    float undo = 1;

    DEVICE static bool stays_bf16(int run) {
        return Format::ID == KV_FP8_DS && run >= MLA_VALUE / 8 / 4;
    }

    DEVICE static uint32_t pack(int run, float2 pair, float factor) {
        if (stays_bf16(run)) return pack_pair<__nv_bfloat16>(pair.x * factor, pair.y * factor);
        return pack_pair<__half>(pair.x * factor, pair.y * factor);
    }

    template <class Half> DEVICE void repack(int run, float factor) {
        uint4 &x = runs[run];
        x = {pack(run, unpack_pair<Half>(x.x), factor), pack(run, unpack_pair<Half>(x.y), factor),
             pack(run, unpack_pair<Half>(x.z), factor), pack(run, unpack_pair<Half>(x.w), factor)};
    }

    // A power of two puts the row's largest value in [2^14, 2^15), so that f16 holds every value
    // down to 2^-31 of it exactly.
    DEVICE void convert_bf16() {
        constexpr uint32_t MAGNITUDES = 0x7fff7fff;
        uint32_t top = 0;
#pragma unroll
        for (const uint4 &x : runs) {
            top = __vimax3_u16x2(top, x.x & MAGNITUDES, x.y & MAGNITUDES);
            top = __vimax3_u16x2(top, x.z & MAGNITUDES, x.w & MAGNITUDES);
        }
        top = max(top >> 16, top & 0xffff);
        top = max(top, __shfl_xor_sync(ALL_LANES, top, 1));
        top = max(top, __shfl_xor_sync(ALL_LANES, top, 2));
        const int shift = min(14 - (static_cast<int>(top >> 7) - 127), 126);
        undo = power_of_two(-shift);
#pragma unroll
        for (int run = 0; run < RUNS; run++) repack<__nv_bfloat16>(run, power_of_two(shift));
    }
};

} // namespace mla

#endif
