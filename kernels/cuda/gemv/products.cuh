// Planning and launching the three kernels that multiply, for the GEMVs and for experts.
#ifndef DECODED_KERNELS_CUDA_GEMV_PRODUCTS_CUH
#define DECODED_KERNELS_CUDA_GEMV_PRODUCTS_CUH

#include "kernels/cuda/gemv/describe.cuh"
#include "kernels/cuda/gemv/many.cuh"
#include "kernels/cuda/gemv/panel.cuh"
#include "kernels/cuda/gemv/single/plan.cuh"

namespace gemv {

namespace few {
// A kernel that can fill its ring early leaves half of each SM to the one before or after it. But
// two blocks of one kernel on an SM would leave another idle. So of two kernels, the leader asks
// for a little over half, and the follower then finds one place on each SM.
struct Cuts {
    Cut beside, alone;
    int leading_bytes;
    bool widens_long; // so it is better off alone
};
// With Routing::PICKS, L is the most that it can be. Unless sums may be added in `any_order`, a
// token's bits do not depend on its company.
dcd_code plan(const device_info *device, const Product &product, Routing routing, bool any_order,
              Cuts *cuts, dcd_error *error);
SlotShape weight_slot(const Product &product, const Cut &cut);
SlotShape token_slot(Product product, const Cut &cut, Routing routing);
int widest_slice(const Product &product);
// `least_bytes` is Cuts::leading_bytes, or 0 for a follower.
dcd_code launch(const Product &product, Job job, int least_bytes, backend_stream *stream,
                dcd_error *error);
} // namespace few

namespace many {
// For L matrices that each meet all N tokens.
dcd_code plan(const device_info *device, const Product &product, Cut *best, dcd_error *error);
// For listed groups of N tokens on average.
dcd_code plan_groups(const device_info *device, const Product &product, Cut *cut, dcd_error *error);
// Whether the kernel can read x as it is, with no packing. If so, the job now says how.
bool map_tokens(const Product &product, const operand &x, Job &job);
// Fills in what follows from the rest of the job.
dcd_code launch(const Product &product, Job job, backend_stream *stream, dcd_error *error);

inline SlotShape weight_slot(const Product &product) {
    SlotShape slot = shape_weights(product, MATH_WARPS * TILE_ROWS, 1);
    slot.axes = Axes::BYTES;
    return slot;
}
Packed take_packed(Workspace &workspace, const Product &product, int rows);
void take_partials(Workspace &workspace, Job &job);
} // namespace many

// Each is a backend's `join`: for two GEMVs in a row, and for route followed by experts.
dcd_code join_products(const planned_call *calls, int *joined, dcd_error *error);
dcd_code join_experts(const planned_call *calls, int *joined, dcd_error *error);

} // namespace gemv

#endif
