// The convolution of one channel, for gdn_conv and for gdn_decode with the same bits.
#ifndef DECODED_KERNELS_GPU_GDN_FILTER_CUH
#define DECODED_KERNELS_GPU_GDN_FILTER_CUH

#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/gdn/math.cuh"

namespace gdn {

constexpr int HISTORY = CONV_WIDTH - 1;

struct Filter {
    float weight[CONV_WIDTH], bias; // as bits, until `widen`

    DEVICE void load(const gdn_filter &tensors, int64_t channel) {
        const auto raw = [](const operand &tensor, int64_t offset, int64_t index) {
            return __uint_as_float(RawFloat::load(tensor.dtype, tensor.data + offset, index).bits);
        };
#pragma unroll
        for (int j = 0; j < CONV_WIDTH; j++)
            weight[j] = raw(tensors.weight, channel * tensors.weight.stride[0], j);
        bias = tensors.bias.dtype ? raw(tensors.bias, 0, channel) : 0;
    }

    DEVICE void widen(const gdn_filter &tensors) {
#pragma unroll
        for (float &w : weight) w = RawFloat{__float_as_uint(w)}.widen(tensors.weight.dtype);
        bias = RawFloat{__float_as_uint(bias)}.widen(tensors.bias.dtype);
    }

    // The words hold pairs of channels; this one is in the high halves or the low ones.
    DEVICE float apply(const uint32_t (&history)[HISTORY], uint32_t newest, bool high) const {
        float sum = bias;
#pragma unroll
        for (int j = 0; j < CONV_WIDTH; j++) {
            const float2 pair = unpack_pair<bf16>(j < HISTORY ? history[j % HISTORY] : newest);
            sum = fmaf(weight[j], high ? pair.y : pair.x, sum);
        }
        return activate(GDN_SILU, sum);
    }
};

DEVICE void remember(uint32_t (&history)[HISTORY], uint32_t newest) {
#pragma unroll
    for (int i = 1; i < HISTORY; i++) history[i - 1] = history[i];
    history[HISTORY - 1] = newest;
}

// One token of two channels.
DEVICE uint32_t convolve_pair(const Filter (&filters)[2], uint32_t (&history)[HISTORY],
                              uint32_t pair) {
    const uint32_t result = pack_pair<bf16>(filters[0].apply(history, pair, false),
                                            filters[1].apply(history, pair, true));
    remember(history, pair);
    return result;
}

template <class Word>
DEVICE Word &state_word(const gdn_filter &tensors, int slot, int row, int64_t channel) {
    const operand &state = tensors.state;
    return *reinterpret_cast<Word *>(state.data + slot * state.stride[0] + row * state.stride[1] +
                                     channel * state.stride[2]);
}

} // namespace gdn

#endif
