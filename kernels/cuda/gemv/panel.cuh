// What the host tells the kernel for few tokens, and how a block finds its work in that.
//
//             |<------ step ------>|<------ step ------>|
//              chunk chunk ... chunk
//           / +-----+-----+---+----+--------------------+
//          |  | w0  | w1  |   | w7 |         3          |  strip
//    panel |  +-----+-----+---+----+--------------------+
//          |  |         2          |         4          |  strip
//           \ +--------------------+--------------------+
//
// A block takes an equal run of the strips of all L matrices, a panel at a time. One strip of one
// step fills a slot of the weights' ring, and one step of x a slot of the other ring. Where K is
// short, a step has fewer chunks (`parts`) and a strip several tiles.
#ifndef DECODED_KERNELS_CUDA_GEMV_PANEL_CUH
#define DECODED_KERNELS_CUDA_GEMV_PANEL_CUH

#include "kernels/cuda/gemv/norm.cuh"
#include "kernels/cuda/gemv/outputs.cuh"
#include "kernels/cuda/gemv/picks.cuh"

namespace gemv::few {

constexpr int MOST_TOKENS = 16;

// Which matrix l is.
enum class Routing : int {
    NONE,  // matrix l
    IDS,   // the one that id l names
    PICKS, // the l-th distinct expert of the picks, so L is known only on the device
};

// How a call is cut up, and where the pieces lie in shared memory.
struct Cut {
    int part_shift, chunks, steps; // of a row
    int strips;                    // of a matrix
    int panel_strips;
    int column_shift; // a panel has at most 2^column_shift output columns
    int blocks;
    bool roomy; // see blocks_of_sm
    RingShape w_ring, x_ring;
    int sums_at, strip_sums, shared_bytes;

    __host__ __device__ int tile_shift() const { return 3 - part_shift; }
};

struct Job {
    Feed w, x;
    Cut cut;
    Norm norm;
    Outputs y;
    Picks picks;
    Routing routing;
    int l, n;
    bool shared_x;    // by all matrices
    bool early;       // the weights, alpha and the bias may be read while the previous kernel runs
    bool holds_next;  // the next kernel may start only once the previous one has ended
    bool independent; // of the previous kernel, which holds this one back in that way
    int each, extra;  // see Panel
};

// The start of shared memory.
struct alignas(BOX_ALIGN) Control {
    Barriers w_barriers, x_barriers;
    float squares[MOST_TOKENS / 2][MATH_WARPS][2]; // by pair of tokens
    Picked picked;
};

// Walks over the block's panels. Every warp has its own.
class Panel {
  public:
    int l, strip, strips; // where it starts, and how many it has

    // Every block has `each` strips, and the first `extra` have one more.
    DEVICE Panel(const Job &job, int matrices, int each, int extra) {
        const uint64_t first = uint64_t{blockIdx.x} * uint32_t(each) + min(int(blockIdx.x), extra);
        first_l = l = matrices > 1 ? first / uint32_t(job.cut.strips) : 0;
        strip = uint32_t(first) - uint32_t(l) * job.cut.strips;
        left = each + (int(blockIdx.x) < extra);
        measure(job);
    }

    DEVICE bool done() const { return left == 0; }
    DEVICE int matrices(const Job &job) const {
        return uint32_t(strip + left - 1) / job.cut.strips + 1;
    }

    // Negative if its outputs are zeros.
    DEVICE int matrix(const Job &job, const Picked &picked, int of_l) const {
        if (job.routing == Routing::NONE) return of_l;
        return picked.matrices[job.routing == Routing::IDS ? of_l - first_l : of_l];
    }

    // The l and the strip of the panel's strip `number`.
    DEVICE int2 locate(const Job &job, int number) const {
        int2 at = {l, strip + number};
#pragma unroll 1
        for (; at.y >= job.cut.strips; at.y -= job.cut.strips) at.x++;
        return at;
    }

    DEVICE void advance(const Job &job) {
        const int2 next = locate(job, strips);
        l = next.x, strip = next.y, left -= strips;
        measure(job);
    }

  private:
    DEVICE void measure(const Job &job) {
        strips = min(job.cut.panel_strips, left);
        if (!job.shared_x) strips = min(strips, job.cut.strips - strip);
    }

    int first_l, left;
};

} // namespace gemv::few

#endif
