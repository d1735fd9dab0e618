// What the host tells the kernel for many tokens, and how a block finds its work in that.
//
//   group   up to 256 tokens that share a matrix
//   band    8 tiles of that matrix, one for each arithmetic warp. One chunk of it fills a slot
//   task    a band times a group. Its sums stay in registers
//   piece   what one block does of a task
#ifndef DECODED_KERNELS_CUDA_GEMV_TASKS_CUH
#define DECODED_KERNELS_CUDA_GEMV_TASKS_CUH

#include "kernels/cuda/gemv/outputs.cuh"
#include "kernels/cuda/gemv/packed.cuh"
#include "kernels/cuda/gemv/row_maps.cuh"

namespace gemv::many {

// The most tokens of a group, in the two kernels.
constexpr int NARROW_TOKENS = 32, WIDE_TOKENS = 256;

// Rows of the packed tokens.
struct Group {
    int matrix, first_row, count;
};

// How blocks share the tasks.
enum class Sharing : int {
    TURNS,    // they take whole ones in turn. Those of a part-empty last round are cut by tokens
    CLUSTERS, // a cluster has one task, and each of its blocks a part of K
    RUNS,     // each takes an equal run of all tasks' chunks, which may end inside a task
};

struct Cut {
    int group_tokens;
    int blocks;
    Sharing sharing;
    int cluster;
    RingShape w_ring, x_ring;
    int turn_at, shared_bytes;

    // Of Job::arrivals.
    int counters() const { return sharing == Sharing::RUNS ? blocks * MATH_WARPS : 0; }
};

struct Job {
    Feed w;
    RowMaps w_maps;           // unless `w` is gathered
    RowMaps x_maps;           // if there are any, x is not packed
    int chunks, tiles, bands; // of a matrix.
    // From this task on, each is cut into 2^tail_shift pieces.
    uint32_t tail;
    int tail_shift;
    Packed x;
    Outputs y;
    Packed next; // takes the outputs if they are `arranged`
    Cut cut;
    // Either the groups are listed, and output row i belongs to packed row i,
    const Group *groups;
    const int *group_count;
    // or each of L matrices meets all N tokens, which start at packed row l * l_rows.
    const int *matrices; // checked ids; may be null
    int first_matrix, l, n, l_rows, groups_of_l;

    // With RUNS.
    float4 *partials; // [block][its first task or a later one][warp][accumulator / 4][lane]
    int *arrivals;    // [block][warp], zero before and after

    bool early;   // the weights may be read while the previous kernel runs
    bool once;    // no other block reads a block's weights
    bool bare;    // `out` is f32, and takes the sums times alpha as they are
    bool aligned; // the rows of `out` and `residual` are
    bool lean;    // LeanOutlet can take the outputs
};

// The blocks whose runs meet a task. Each has two places for partial sums.
struct Sharers {
    int first, last;
    int first_place, own_place;
};

// Some tokens, by their rows in the packed x and in the outputs.
struct Span {
    int first_row, first_token, count;

    DEVICE Span part(int first, int most) const {
        return {first_row + first, first_token + first, min(count - first, most)};
    }
};

struct alignas(16) Piece {
    int matrix, l, band, first_chunk, end_chunk;
    Span tokens; // none after a block's last piece
    Span kept;   // those of them that this block finishes
    Sharers sharers;
};

// With CLUSTERS, each block finishes so many octets of a task's tokens.
__host__ __device__ constexpr int kept_octets(int tokens, int cluster) {
    return uint32_t(tokens - 1) / (OCTET * cluster) + 1;
}

// Walks over the block's pieces.
class Walk {
  public:
    DEVICE explicit Walk(const Job &job)
        : job(job), tasks((job.groups ? read_once(job.group_count) : job.l * job.groups_of_l) *
                          uint32_t(job.bands)),
          at(job.cut.sharing == Sharing::RUNS ? start_of(blockIdx.x)
                                              : blockIdx.x / job.cut.cluster) {}

    DEVICE Piece next() { return job.cut.sharing == Sharing::RUNS ? next_of_run() : next_turn(); }

  private:
    // The groups of a band go together, so that its weights come from memory once.
    DEVICE Piece next_turn() {
        const uint32_t in_tail = at - min(at, job.tail);
        const uint32_t task = at - in_tail + (in_tail >> job.tail_shift);
        if (task >= tasks) return {};
        const uint32_t together = job.groups ? 1 : job.groups_of_l, band = task / together;
        Piece piece = whole(band / job.bands, task % together, band % job.bands);
        if (at >= job.tail) {
            const int tokens = job.cut.group_tokens >> job.tail_shift;
            piece.kept = piece.tokens =
                piece.tokens.part((in_tail & ((1 << job.tail_shift) - 1)) * tokens, tokens);
        }
        const uint32_t cluster = job.cut.cluster, rank = blockIdx.x % cluster;
        if (job.cut.sharing == Sharing::CLUSTERS) {
            const int each = kept_octets(piece.tokens.count, cluster) * OCTET;
            piece.kept = piece.tokens.part(rank * each, each);
            piece.first_chunk = rank * job.chunks / cluster;
            piece.end_chunk = (rank + 1) * job.chunks / cluster;
        }
        at += uint32_t(job.cut.blocks) / job.cut.cluster;
        return piece;
    }

    DEVICE Piece next_of_run() {
        const uint32_t end = start_of(blockIdx.x + 1);
        if (at == end) return {};
        const uint32_t task = at / job.chunks, start = task * job.chunks, group = task / job.bands;
        const uint32_t together = job.groups ? 1 : job.groups_of_l;
        Piece piece = whole(group / together, group % together, task % job.bands);
        piece.first_chunk = at - start, piece.end_chunk = min(end - start, uint32_t(job.chunks));
        const int first = owner(start);
        piece.sharers = {first, owner(start + job.chunks - 1),
                         2 * first + (start_of(first) < start),
                         int(2 * blockIdx.x + (start_of(blockIdx.x) < start))};
        at = start + piece.end_chunk;
        return piece;
    }

    // Of a listed group `l`, or of one of matrix l's groups.
    DEVICE Piece whole(int l, int group, int band) const {
        if (job.groups) {
            const Group &listed = job.groups[l];
            const int row = load_once<int>(&listed.first_row);
            const Span tokens = {row, row, load_once<int>(&listed.count)};
            return {load_once<int>(&listed.matrix), 0, band, 0, job.chunks, tokens, tokens};
        }
        const int matrix = job.matrices ? read_once(job.matrices + l) : job.first_matrix + l;
        const int most = job.cut.group_tokens;
        const Span tokens = Span{l * job.l_rows, 0, job.n}.part(group * most, most);
        return {matrix, l, band, 0, job.chunks, tokens, tokens};
    }

    // A call with RUNS has few enough chunks for these products.
    DEVICE uint32_t all_chunks() const { return tasks * job.chunks; }
    DEVICE uint32_t blocks() const { return min(uint32_t(job.cut.blocks), all_chunks()); }
    DEVICE uint32_t start_of(uint32_t block) const {
        return min(block, blocks()) * all_chunks() / max(blocks(), 1);
    }
    DEVICE int owner(uint32_t chunk) const { return ((chunk + 1) * blocks() - 1) / all_chunks(); }

    const Job &job;
    uint32_t tasks, at; // the next task, or with RUNS the next chunk
};

} // namespace gemv::many

#endif
