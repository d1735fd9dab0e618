// What kernels on rows of any length share: octets that need not be aligned or whole, and a block's
// reductions.
#ifndef DECODED_KERNELS_GPU_ROWS_CUH
#define DECODED_KERNELS_GPU_ROWS_CUH

#include "kernels/gpu/formats.cuh"

#include <algorithm>

constexpr int MOST_THREADS = 1024, MOST_GRID_ROWS = 65535;

// Whole warps, with a thread for each of `items` if `most` allows it.
inline unsigned threads_for(int64_t items, int most = MOST_THREADS) {
    return std::min<int64_t>(divide_up<int64_t>(items, WARP_SIZE) * WARP_SIZE, most);
}

// Values `first` to `first + 7` of an f32, bf16 or f16 row. Unless ALIGNED, the row may start
// anywhere and end within the octet, and zeros stand for the rest.
template <bool ALIGNED>
DEVICE Octet load_octet(dcd_dtype dtype, const char *row, int64_t first, int width) {
    Octet octet;
    if constexpr (ALIGNED) {
        if (dtype != DCD_F32) return Octet::unpack(dtype, load_once<uint4>(row + 2 * first));
        const uint4 a = load_once<uint4>(row + 4 * first),
                    b = load_once<uint4>(row + 4 * first + 16);
        const uint32_t words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
        for (int i = 0; i < 8; i++) octet.value[i] = __uint_as_float(words[i]);
    } else {
#pragma unroll
        for (int i = 0; i < 8; i++)
            octet.value[i] =
                first + i < width ? RawFloat::load(dtype, row, first + i).widen(dtype) : 0;
    }
    return octet;
}

// Into a bf16 or f16 row. Gives the values as they were stored.
template <bool ALIGNED>
DEVICE Octet store_octet(dcd_dtype dtype, char *row, int64_t first, int width, const Octet &octet) {
    const uint4 packed = dtype == DCD_F16 ? octet.pack<__half>() : octet.pack<__nv_bfloat16>();
    if constexpr (ALIGNED) {
        *reinterpret_cast<uint4 *>(row + 2 * first) = packed;
    } else {
        const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (first + i < width)
                reinterpret_cast<uint16_t *>(row)[first + i] = words[i / 2] >> 16 * (i % 2);
    }
    return Octet::unpack(dtype, packed);
}

// For a kernel whose threads each take an octet of a row, and whose blocks take rows blockIdx.y,
// blockIdx.y + gridDim.y, ...
constexpr int OCTET_THREADS = 128;

inline LaunchShape octet_grid(int rows, int width) {
    LaunchShape grid = {
        dim3(divide_up<int64_t>(width, 8 * OCTET_THREADS), std::min(rows, MOST_GRID_ROWS)),
        OCTET_THREADS};
    grid.dependent = true;
    return grid;
}

DEVICE int64_t own_octet() { return 8 * (int64_t{blockIdx.x} * OCTET_THREADS + threadIdx.x); }

// Of all the block's threads, which all get the same bits. `of_warp` is shared memory, and is in
// use until the block's next barrier.
using WarpValues = float[MOST_THREADS / WARP_SIZE];

template <class Combine>
DEVICE float across_warps(float value, WarpValues &of_warp, Combine combine) {
    if (threadIdx.x % WARP_SIZE == 0) of_warp[threadIdx.x / WARP_SIZE] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / WARP_SIZE; warp++)
        value = combine(value, of_warp[warp]);
    return value;
}

DEVICE float block_sum(float value, WarpValues &of_warp) {
    return across_warps(lane_sum<WARP_SIZE>(value), of_warp,
                        [](float a, float b) { return a + b; });
}

DEVICE float block_max(float value, WarpValues &of_warp) {
    return across_warps(lane_max<WARP_SIZE>(value), of_warp,
                        [](float a, float b) { return fmaxf(a, b); });
}

DEVICE float logistic(float x) { return __fdividef(1, 1 + expf(-x)); }

#endif
