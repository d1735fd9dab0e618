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
// step fills a slot of the weights' ring, and one step of x a slot of the other ring. Where K or
// shared memory is short, a step has fewer chunks (`parts`) and a strip several tiles.
#ifndef DECODED_KERNELS_CUDA_GEMV_PANEL_CUH
#define DECODED_KERNELS_CUDA_GEMV_PANEL_CUH

#include "kernels/cuda/gemv/norm.cuh"
#include "kernels/cuda/gemv/outputs.cuh"
#include "kernels/cuda/gemv/picks.cuh"

namespace gemv::few {

constexpr int MOST_TOKENS = 16, MOST_SLICE = 32;

// A thread fetches the factors of two rows of a panel.
constexpr int PANEL_TILES = MATH_THREADS / (TILE_ROWS / 2);

// Which matrix l is.
enum class Routing : int {
    NONE,  // matrix l
    IDS,   // the one that id l names
    PICKS, // that of group l of the picks, so L and its tokens are known only on the device
};

// Of a kernel. Most calls are short, and would notice even the test for a feature that they lack.
enum class Form {
    SHARING, // two blocks fit an SM, so one kernel can fill its ring while another still works
    ROOMY,   // a block has the registers to itself, and there may be slices and pairs
    LISTED,  // for Routing::PICKS
};

// How a call is cut up, and where the pieces lie in shared memory.
struct Cut {
    int part_shift, chunks, steps; // of a row
    int strips;                    // of a matrix
    int panel_strips;
    int blocks;     // of a row of the grid
    int slice;      // the tokens of a block. Row y of the grid takes slice y of them
    int pair_shift; // of a slice: see Panel
    int strip_sums; // bytes
    // 1 if two blocks share each run. The second takes the chunks from `middle` on, and sends its
    // sums to the first. Otherwise `middle` is the end.
    int paired, middle;
    bool roomy; // see Form
    RingShape w_ring, x_ring;
    int sums_at, factors_at, inbox_at, shared_bytes;

    __host__ __device__ int parts() const { return 1 << part_shift; }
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
    int runs_of_l;    // if not 0, those two are of one matrix, which has so many runs
    // With Routing::PICKS. So many bytes of a token's outputs are skipped after each box of them.
    int group_shift, box_shift, box_gap;
    int padding_octets; // zeros after the outputs
    int *arrivals;      // of down::Job
};

// The start of shared memory. With routing, Picked follows.
struct alignas(BOX_ALIGN) Control {
    Barriers w_barriers, x_barriers;
    float squares[MOST_SLICE / 2][MATH_WARPS][2]; // by pair of tokens
    Mbarrier inbox_full;

    DEVICE Picked &picked() { return *reinterpret_cast<Picked *>(this + 1); }
};

// Walks over the block's panels. Every warp has its own.
template <Form FORM> class Panel {
  public:
    static constexpr bool LISTED = FORM == Form::LISTED, PAIRS = HAS_WGMMA && FORM == Form::ROOMY;

    int l = 0, strip, strips; // where it starts, and how many it has

    // Every run has `each` strips, and the first `extra` have one more.
    DEVICE Panel(const Job &job, const Picked &picked) : job(job), picked(picked) {
        const int matrices = LISTED ? picked.count : job.l;
        const uint32_t all = matrices * uint32_t(job.cut.strips);
        const uint32_t each = LISTED ? all / job.cut.blocks : job.each,
                       extra = LISTED ? all % job.cut.blocks : job.extra;
        const uint32_t run = blockIdx.x >> is_paired();
        strip = run * each + min(run, extra);
        left = each + (run < extra);
        if (!LISTED && matrices > 1 && job.runs_of_l) {
            const uint32_t within = run % job.runs_of_l;
            l = run / job.runs_of_l, strip = within * each + min(within, extra);
            left = l < matrices ? each + (within < extra) : 0;
        } else if (matrices > 1) {
            using Count = std::conditional_t<LISTED, uint32_t, uint64_t>;
            l = (Count{run} * each + min(run, extra)) / uint32_t(job.cut.strips);
            strip = uint32_t(strip) - uint32_t(l) * job.cut.strips;
        }
        first_l = l;
        measure();
    }

    DEVICE bool done() const { return left == 0; }
    DEVICE int matrices() const { return uint32_t(strip + left - 1) / job.cut.strips + 1; }

    // Negative if its outputs are zeros.
    DEVICE int matrix(int of_l) const {
        if (LISTED) return picked.matrices[of_l];
        return job.routing == Routing::NONE ? of_l : picked.matrices[of_l - first_l];
    }

    DEVICE int is_paired() const { return PAIRS ? job.cut.paired : 0; }
    DEVICE bool sends() const { return blockIdx.x & is_paired(); }
    DEVICE int first_chunk() const { return sends() ? job.cut.middle : 0; }
    DEVICE int end_chunk() const { return !PAIRS || sends() ? job.cut.chunks : job.cut.middle; }

    DEVICE int first_token() const { return FORM == Form::ROOMY ? blockIdx.y * job.cut.slice : 0; }
    // From there on, a bit for the first token of each box of x.
    DEVICE uint64_t boxes() const { return LISTED ? picked.takers[l] : 1; }
    DEVICE int tokens() const {
        if (FORM == Form::ROOMY) return min(job.cut.slice, job.n - first_token());
        return LISTED ? takers : job.cut.slice;
    }
    // There are at most 2^pair_shift pairs of tokens.
    DEVICE int pair_shift() const { return LISTED ? takers_shift : job.cut.pair_shift; }
    DEVICE int strip_sums() const {
        return LISTED ? sums::PAIR_BYTES << takers_shift : job.cut.strip_sums;
    }

    // The l and the strip of the panel's strip `number`.
    DEVICE int2 locate(int number) const {
        int2 at = {l, strip + number};
#pragma unroll 1
        for (; at.y >= job.cut.strips; at.y -= job.cut.strips) at.x++;
        return at;
    }

    DEVICE void advance() {
        const int2 next = locate(strips);
        l = next.x, strip = next.y, left -= strips;
        measure();
    }

  private:
    // The fewer tokens a group has, the more strips fit the room for sums.
    DEVICE void measure() {
        strips = min(job.cut.panel_strips, left);
        if (LISTED && left) {
            takers = __popcll(boxes()), takers_shift = 31 - __clz((takers - 1) | 1);
            const int room = job.cut.panel_strips << (job.cut.pair_shift - takers_shift);
            strips = min(min(room, PANEL_TILES >> job.cut.tile_shift()), left);
        }
        if (LISTED || !job.shared_x) strips = min(strips, job.cut.strips - strip);
    }

    const Job &job;
    const Picked &picked;
    int first_l, left, takers = 0, takers_shift = 0;
};

} // namespace gemv::few

#endif
