// What the host tells the kernel for a single token, and how a block finds its work in that.
//
//   pair   a row of the upper half of a matrix, and the row as far down the lower half. In a gated
//          matrix they are a gate row and its up row
//   term   one chunk of a pair. A pair's terms add up to its outputs. Where the matrices are
//   summed,
//          as experts' down projections are, it has the terms of all of them
//   cell   8 neighbouring terms of a matrix, perhaps of several pairs: what a warp multiplies at a
//   time
//
// A block takes an equal run of the pairs of one matrix, and its warps take their cells in turn.
#ifndef DECODED_KERNELS_CUDA_GEMV_SINGLE_JOB_CUH
#define DECODED_KERNELS_CUDA_GEMV_SINGLE_JOB_CUH

#include "kernels/cuda/gemv/norm.cuh"
#include "kernels/cuda/gemv/outputs.cuh"
#include "kernels/cuda/gemv/picks.cuh"

namespace gemv::single {

// Two blocks have all of an SM's registers. A block may lack the warps that would have no work.
constexpr int WARPS = 16, THREADS = WARPS * WARP_SIZE;
constexpr int CELL_TERMS = 8, SUM_LANES = MATH_WARPS; // the latter add up a pair

constexpr int MOST_STAGES = 3, STAGE_LINES = WARPS * CELL_TERMS; // a stage has a cell of each warp
constexpr int MOST_TEAM_SHIFT = 2;

// e4m3 widens to f16 in a quarter of the instructions, so x is scaled into f16's range for it.
__host__ __device__ constexpr bool rescales(Format format) {
    return format == Format::E4M3 || format == Format::E4M3_BLOCKS;
}

// Whether the terms have factors of their own: see weigh_terms.
__host__ __device__ constexpr bool is_weighed(Format format, bool summed) {
    return summed || format == Format::E4M3_BLOCKS;
}

// Divides with one multiplication, while number * value is below 2^31.
struct Divisor {
    uint32_t value = 0, inverse = 0;

    Divisor() = default;
    explicit Divisor(uint32_t value) : value(value), inverse(divide_up(1u << 31, value)) {}

    DEVICE uint32_t quotient(uint32_t number) const { return __umulhi(2 * number, inverse); }
    DEVICE uint32_t remainder(uint32_t number) const { return number - quotient(number) * value; }
};

// The start of shared memory.
struct Control {
    float squares[THREADS / 4]; // of each quad's part of x
    Mbarrier full[WARPS][MOST_STAGES];
    float inverse_rms;
};

// Where the rest lies.
struct Layout {
    int factors_at, x_at, products_at, route_at;
    // The ring has so many upper lines, and then as many lower ones. So have NVFP4's scales.
    int ring_at, scales_at, ring_lines, stages;
    int bytes;
};

// So many pairs to a block, and one more to the first `extra`.
struct Run {
    int pairs, extra;
};

// What a block can do while the previous kernel runs.
enum class Start : int {
    LATE,   // nothing
    EARLY,  // load all but x and the residual
    SUMMED, // likewise, and the matrices are summed
    ROUTED, // load its constants. It then chooses the picks itself: see Launch
};

struct Job {
    operand w, w_scale; // [E, M, bytes], whose rows have no gaps unless they are block scales
    operand x, x_scale; // [L, K], or all summed matrices' in one row
    const char *norm_weight;
    Norm norm;
    Outputs y;
    Picks picks; // the L matrices, and their weights if they are summed
    Format format;
    int scale_shift;       // so many bits of a row's number do not matter to its block scale
    int pairs, lower;      // of a matrix; and how far below its upper row a pair's lower one is
    uint32_t lower_lines;  // that far in lines
    int octets;            // of x
    int step_chunks;       // from a quad's term to its next
    int parts = SUM_LANES; // so many lanes add up a pair, as so many warps do in few.cuh
    Divisor chunks, terms;
    Divisor matrix_cells; // of a block, if the matrices are summed
    int team_shift;       // see Cells
    Divisor matrices;     // that have outputs of their own
    Start start;
    bool holds_next; // the next kernel may start only once the picks can be read

    int blocks;
    int wide_matrices; // the first so many have one block more
    Run wide, narrow;

    Layout layout;
};

struct Launch {
    Job job;
    Job beside;       // may have blocks of its own: independent, and with bf16 weights
    route_args route; // with Start::ROUTED, the picks are chosen from it, and stored
};

// A block's part of a job.
struct Share {
    int l, first_pair, pairs;

    DEVICE Share(const Job &job, uint32_t block) : l(job.matrices.remainder(block)) {
        const int number = job.matrices.quotient(block);
        const Run run = l < job.wide_matrices ? job.wide : job.narrow;
        first_pair = number * run.pairs + min(number, run.extra);
        pairs = run.pairs + (number < run.extra);
    }
};

} // namespace gemv::single

#endif
