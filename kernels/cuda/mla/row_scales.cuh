// Reading the scales of an mxfp4 row, which may lie at any address.
#ifndef DECODED_KERNELS_CUDA_MLA_ROW_SCALES_CUH
#define DECODED_KERNELS_CUDA_MLA_ROW_SCALES_CUH

#include "kernels/cuda/ptx.cuh"
#include "proto/ops/args.h"

namespace mla {

// A row's 18 scales, read as four words and the two bytes before or after them.
class RowScales {
  public:
    static constexpr int WORDS = 4;

    DEVICE void load(const char *bytes) {
        const uint32_t misalignment = reinterpret_cast<uintptr_t>(bytes) % 4;
        if (misalignment % 2 == 0) {
            pair_first = misalignment != 0;
#pragma unroll
            for (int i = 0; i < WORDS; i++)
                words[i] = load_once<uint32_t>(bytes + misalignment + 4 * i);
            pair = load_once<uint16_t>(bytes + (pair_first ? 0 : sizeof words));
        } else {
#pragma unroll
            for (int i = 0; i < MLA_MXFP4_SCALES; i++)
                (i / 4 < WORDS ? words[i / 4] : pair) |= uint32_t{load_once<uint8_t>(bytes + i)}
                                                         << i % 4 * 8;
        }
    }

    DEVICE uint32_t word(int quarter) const {
        const uint32_t before = quarter ? words[quarter - 1] : pair << 16;
        return __funnelshift_rc(before, words[quarter], pair_first ? 16 : 32);
    }
    DEVICE uint32_t tail() const { return pair_first ? words[WORDS - 1] >> 16 : pair; }

  private:
    uint32_t words[WORDS] = {}, pair = 0;
    bool pair_first = false;
};

} // namespace mla

#endif
