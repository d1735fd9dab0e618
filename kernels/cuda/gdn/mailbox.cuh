// How blocks that share a head, on a chip without clusters, bring the rows of o to one of them.
//
// A value travels through the workspace in a *letter*: one 64-bit word that also bears a mark. The
// receiver reads it until it has the mark, so no fence waits for the stores of the state, and then
// wipes it. The workspace starts as anything, so the mark is NaNs as no arithmetic makes them.
//
// Only the receivers wait, and a plan has them for at most half of the SMs, so the senders always
// find room. A receiver is also the last block of its head in the grid.
#ifndef DECODED_KERNELS_CUDA_GDN_MAILBOX_CUH
#define DECODED_KERNELS_CUDA_GDN_MAILBOX_CUH

#include "kernels/gpu/gdn/math.cuh"

namespace gdn {

// For one token of one head.
struct Mailbox {
    static constexpr uint64_t MARK =
        0xffb3d5c7'7fa9; // above a bf16 code; unlike attention::OFFENDS
    uint64_t letters[GDN_HEAD];

    DEVICE void send(int row, float o) {
        store_relaxed(&letters[row], MARK << 16 | pack_pair<bf16>(o, 0));
    }

    // By a whole warp. Lane l gets rows 4 l and up.
    DEVICE float4 receive() {
        auto *own = reinterpret_cast<ulonglong2 *>(letters) + threadIdx.x % WARP_SIZE * 2;
        ulonglong2 low, high;
        spin_until([&] {
            low = load_relaxed(own), high = load_relaxed(own + 1);
            return is_sent(low.x) && is_sent(low.y) && is_sent(high.x) && is_sent(high.y);
        });
        own[0] = own[1] = {};
        __syncwarp();
        return {bf16_to_float(low.x), bf16_to_float(low.y), bf16_to_float(high.x),
                bf16_to_float(high.y)};
    }

  private:
    static DEVICE bool is_sent(uint64_t letter) { return letter >> 16 == MARK; }
};

} // namespace gdn

#endif
