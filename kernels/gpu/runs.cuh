// Finding an element of a run_layout.
#ifndef DECODED_KERNELS_GPU_RUNS_CUH
#define DECODED_KERNELS_GPU_RUNS_CUH

#include "kernels/gpu/platform.cuh"

struct RunOffsets {
    int64_t src, dst; // bytes
};

// Where the row-major element `index` lies in both tensors.
DEVICE RunOffsets locate(const run_layout &runs, uint64_t index, int src_size, int dst_size) {
    uint64_t run = runs.ndim > 0 ? index / runs.length : 0;
    const int64_t within = index - run * runs.length;
    RunOffsets offsets = {within * src_size, within * dst_size};
#pragma unroll 1
    for (int axis = runs.ndim - 1; axis >= 0; axis--) {
        const uint64_t outer = axis > 0 ? run / runs.shape[axis] : 0;
        const int64_t coordinate = run - outer * runs.shape[axis];
        offsets.src += coordinate * runs.src_stride[axis];
        offsets.dst += coordinate * runs.dst_stride[axis];
        run = outer;
    }
    return offsets;
}

#endif
