// The host's side of a product: its sizes, and its tensors as the kernels want them described.
#ifndef DECODED_KERNELS_CUDA_GEMV_DESCRIBE_CUH
#define DECODED_KERNELS_CUDA_GEMV_DESCRIBE_CUH

#include "kernels/cuda/gemv/outputs.cuh"
#include "kernels/cuda/gemv/packed.cuh"
#include "kernels/cuda/gemv/row_maps.cuh"

namespace gemv {

template <class Integer> constexpr Integer round_up(Integer n, Integer step) {
    return divide_up(n, step) * step;
}

// The most shared memory with which two blocks fit an SM. Each also costs 1 KiB.
template <class Device> int half_of_shared(const Device *device) {
    return (device->shared_bytes - 1024) / 2;
}

// L matrices of M x K, each times N tokens.
struct Product {
    dcd_dtype w_dtype, x_dtype;
    int scale_rows;
    int m, k, n, l;
    bool gated, normed;

    Format format() const {
        if (w_dtype == DCD_E2M1) return Format::NVFP4;
        if (w_dtype == DCD_E4M3) return scale_rows ? Format::E4M3_BLOCKS : Format::E4M3;
        return w_dtype == DCD_F16 ? Format::F16 : Format::BF16;
    }
    bool in_bf16() const { return x_dtype == DCD_BF16; }
    int scale_shift() const { return scale_rows == GEMV_BLOCK ? 7 : 0; }
    int chunks() const { return (k - 1) / chunk_values(format()) + 1; }
    int tiles() const { return (m - 1) / TILE_ROWS + 1; }
    int64_t padded_k() const { return int64_t{chunks()} * chunk_values(format()); }
};

// Where a slot's boxes lie. A slot has `boxes` of each, which have `rows` rows and `chunks` chunks.
struct SlotShape {
    Box values, more;
    int bytes, boxes;
    Axes axes = Axes::CHUNKS;
};
SlotShape shape_weights(const Product &p, int rows, int chunks, int boxes = 1);
// Tokens that lie `apart` have a box each.
SlotShape shape_tokens(const Product &p, int chunks, bool apart = false);

// Each picks the tensors' way into shared memory from their addresses and strides.
Feed describe_weights(const Product &p, const SlotShape &slot, int matrices, const operand &w,
                      const operand &scale, bool blocked = false);
// `more` is x's scales, or its norm's weights.
Feed describe_tokens(const Product &p, const SlotShape &slot, const operand &x, const operand &more,
                     bool blocked = false);
// Needs aligned rows. The boxes of a gated plane start anew with each half. If it `streams`, the L2
// fetches each line with its neighbour.
RowMaps map_rows(const Plane &plane, int box_rows, bool streams = false);
// Before any of these.
dcd_code prepare_feeds(dcd_error *error);

inline bool is_aligned(const operand &tensor, int bytes = PIECE_BYTES) {
    return (reinterpret_cast<uintptr_t>(tensor.data) | tensor.stride[0] | tensor.stride[1]) %
               bytes ==
           0;
}

inline Norm describe_norm(const Product &p, const operand &weight, float eps, float offset) {
    return {weight.dtype, eps, offset, 1.0f / float(p.k),
            weight.dtype == p.x_dtype && (offset == 0 || offset == 1)};
}

inline Tokens describe_unpacked(const Product &p, const operand &x, const operand &weight,
                                float eps, float offset) {
    return {x, weight.data, describe_norm(p, weight, eps, offset), p.k / OCTET, is_aligned(x)};
}

// A tensor [rows, columns] as a stack of one.
inline operand stacked(operand tensor) {
    tensor.stride[1] = tensor.stride[0];
    tensor.stride[0] = 0;
    return tensor;
}

// The tensor from entry `first` of one of its axes on.
inline operand from(operand tensor, int axis, int64_t first) {
    if (tensor.data) tensor.data += first * tensor.stride[axis];
    return tensor;
}

// Hands out a workspace's bytes. With no start, it only counts them.
struct Workspace {
    char *start = nullptr;
    uint64_t bytes = 0;

    template <class T> T *take(uint64_t count) {
        T *taken = start ? reinterpret_cast<T *>(start + bytes) : nullptr;
        bytes += round_up<uint64_t>(count * sizeof(T), 256);
        return taken;
    }
};

} // namespace gemv

#endif
