// Planning and launching the kernel for a single token. Whether it can take a call depends on the
// tensors' addresses, so most of that happens at the launch.
#ifndef DECODED_KERNELS_CUDA_GEMV_SINGLE_PLAN_CUH
#define DECODED_KERNELS_CUDA_GEMV_SINGLE_PLAN_CUH

#include "kernels/cuda/gemv/describe.cuh"
#include "kernels/cuda/gemv/single/job.cuh"

namespace gemv::single {

// What a launch must know of the device. Zeros if the kernel cannot take the product.
struct Card {
    int processors, shared_bytes;
    int parts = SUM_LANES; // see Job
};
dcd_code plan(const device_info *device, const Product &product, Card *card, dcd_error *error);

// All of a job but its x, norm, outputs and picks.
Job describe(const Product &product, const operand &w, const operand &w_scale, Start start);

// A launch, with a block on each SM.
struct Grid {
    Launch launch;
    int threads, bytes;
    bool leads; // it keeps a second block of its own off the SM: see few::Cuts

    // It has too little work for that to matter.
    bool is_light() const { return threads < THREADS; }
};

// False if the kernel cannot take the grid's jobs, or would be slower.
bool cut(const Card &card, Grid &grid);
dcd_code launch(const Card &card, const Grid &grid, backend_stream *stream, dcd_error *error);

} // namespace gemv::single

#endif
