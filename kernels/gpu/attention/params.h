// What every kernel of mla_decode and gqa_decode is given: the call's tensors, how its work is
// dealt out, and the workspace.
//
// Words. A *query row* is one head of one query; a request's are numbered query * heads + head,
// among the heads of one KV head. A *cache row* is one token. The grid is (members, teams): the
// blocks of a *team* walk the same cache rows at the same time. In MLA each takes its own
// `block_rows` query rows, so that only the first of them reads from DRAM. In GQA each takes a KV
// head. A request with more query rows than a team has takes several *passes*.
#ifndef DECODED_KERNELS_GPU_ATTENTION_PARAMS_H
#define DECODED_KERNELS_GPU_ATTENTION_PARAMS_H

#include "kernels/gpu/platform.cuh"
#include "proto/ops/args.h"

namespace attention {

constexpr float LOG2_E = 1.44269504f, LN_2 = 0.69314718f;
constexpr float LOWEST_SCORE = -3e38f; // where a running maximum starts; finite, so no inf - inf

// Division of any 32-bit number by one that the host knows, as a multiplication and a shift.
struct Divisor {
    uint32_t multiplier, shift;

    static Divisor of(uint32_t divisor) {
        uint32_t bits = 0;
        while ((uint64_t{1} << bits) < divisor) bits++;
        const uint64_t excess = (uint64_t{1} << bits) - divisor;
        return {static_cast<uint32_t>((excess << 32) / divisor + 1), bits};
    }
    DEVICE uint32_t divide(uint32_t n) const {
        return static_cast<uint32_t>((uint64_t{__umulhi(n, multiplier)} + n) >> shift);
    }
};

// The part of a plan that depends on no length.
struct Split {
    int block_rows, members, teams;
    int unit_shift; // cache rows are dealt out in units of 1 << unit_shift
    // 0: passes are cut wherever that balances the teams. Otherwise each is cut into at most this
    // many pieces, at places that depend on its own length alone.
    int piece_limit;
    int team_rows;                 // of a pass
    int member_rows, member_heads; // from one member to the next; one of them is 0
    int query_rows;                // that a query takes up: its heads, or with top-k whole passes
};

// One query row's result over a piece of its cache rows: value[c] * group[c / 64].scale.
constexpr int PARTIAL_GROUP = 64;
struct alignas(8) PartialGroup {
    float log2_sum; // -inf if the query saw no row
    float scale;
};
template <int COLUMNS> struct alignas(16) Partial {
    uint16_t value[COLUMNS]; // f16
    PartialGroup group[COLUMNS / PARTIAL_GROUP];
};

// Requests whose page or row indices were bad. The workspace starts as anything, so a mark is 64
// bits that nothing else writes. The merge kernel wipes the marks that it finds.
constexpr uint64_t OFFENDS = 0xffa7c3d1'7fb59e63; // two NaNs, as no arithmetic makes them
struct Offenders {
    uint64_t any;
    uint32_t merged_blocks; // zeroed with each mark
};

// A tensor's bytes, first to last, divided evenly among the teams.
struct Stretch {
    int64_t span, step;
};

struct Handover;

struct Params : attention_args {
    Split split;
    Divisor by_page_size, by_heads, by_teams, by_team_rows;
    float inverse_cap; // takes a score in base 2 to tanh's argument
    Stretch index_share, q_share;
    bool settled; // no running kernel writes the index tensors
    void *partials;
    Offenders *offenders;
    uint64_t *offends; // [batch]
    uint64_t *fault;
    Handover *handovers; // for each block, or null; see shares.cuh
};

} // namespace attention

namespace mla {
using namespace attention;
}
namespace gqa {
using namespace attention;
}

#endif
