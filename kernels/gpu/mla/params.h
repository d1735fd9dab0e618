// What every MLA kernel is given: the call's tensors, how its work is dealt out, and the workspace.
//
// Words. A *query row* is one head of one query; a request's are numbered query * heads + head.
// A *cache row* is one token. The grid is (members, teams): the blocks of a *team* walk the same
// cache rows at the same time, each for its own `block_rows` query rows, so that only the first
// of them reads from DRAM. A request with more query rows than a team has takes several *passes*.
#ifndef DECODED_KERNELS_GPU_MLA_PARAMS_H
#define DECODED_KERNELS_GPU_MLA_PARAMS_H

#include "kernels/gpu/platform.cuh"
#include "proto/ops/args.h"

namespace mla {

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
    uint8_t passes[MAX_REQUEST_TOKENS + 1]; // of a request, by its number of queries
};

// One query row's result over a piece of its cache rows: value[c] * group[c / 64].scale.
constexpr int PARTIAL_GROUP = 64;
struct alignas(8) PartialGroup {
    float log2_sum; // -inf if the query saw no row
    float scale;
};
struct alignas(16) Partial {
    uint16_t value[MLA_VALUE]; // f16
    PartialGroup group[MLA_VALUE / PARTIAL_GROUP];
};

// Requests whose page or row indices were bad. All zeros between calls.
struct Offenders {
    uint32_t any;
    uint32_t merged_blocks;
};

// A tensor's bytes, first to last, divided evenly among the teams.
struct Stretch {
    int64_t span, step;
};

struct Params : mla_decode_args {
    Split split;
    Divisor by_page_size, by_heads, by_teams;
    float inverse_cap; // takes a score in base 2 to tanh's argument
    Stretch index_share, q_share;
    Partial *partials;
    Offenders *offenders;
    uint8_t *offends; // [batch]
    uint64_t *fault;
};

} // namespace mla

#endif
