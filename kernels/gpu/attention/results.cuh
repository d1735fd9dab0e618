// Where an attention kernel leaves a query row's result: in `out` and `lse` if the piece is whole,
// otherwise in a Partial for the merge kernel.
#ifndef DECODED_KERNELS_GPU_ATTENTION_RESULTS_CUH
#define DECODED_KERNELS_GPU_ATTENTION_RESULTS_CUH

#include "kernels/gpu/attention/schedule.cuh"
#include "kernels/gpu/formats.cuh"

namespace attention {

DEVICE char *out_row(const Params &p, QueryRow row) {
    return p.out.data + row.query * p.out.stride[0] + row.head * p.out.stride[1];
}

template <int COLUMNS> DEVICE Partial<COLUMNS> *partial_at(const Params &p, uint32_t number) {
    return static_cast<Partial<COLUMNS> *>(p.partials) + number;
}

DEVICE bool is_gated(const Params &p) { return p.gate.dtype != DCD_NO_DTYPE; }

DEVICE const char *gates_at(const Params &p, QueryRow row, int column) {
    return p.gate.data + row.query * p.gate.stride[0] + row.head * p.gate.stride[1] + 2 * column;
}

DEVICE void apply_gates(uint4 gates, float (&x)[8]) {
    const Octet logits = Octet::unpack<__nv_bfloat16>(gates);
#pragma unroll
    for (int i = 0; i < 8; i++) x[i] *= fast_reciprocal(1 + fast_exp2(-LOG2_E * logits.value[i]));
}

// Null if the call wants no lse.
DEVICE float *lse_of(const Params &p, QueryRow row) {
    if (p.lse.dtype == DCD_NO_DTYPE) return nullptr;
    return reinterpret_cast<float *>(p.lse.data + row.query * p.lse.stride[0]) + row.head;
}

DEVICE void store_lse(const Params &p, QueryRow row, float log2_sum) {
    if (p.lse.dtype != DCD_NO_DTYPE) *lse_of(p, row) = log2_sum * LN_2;
}

DEVICE bool out_is_f16(const Params &p) { return p.out.dtype == DCD_F16; }

template <class Half> DEVICE uint4 pack_eight(const float (&x)[8], float factor) {
    return {pack_pair<Half>(x[0] * factor, x[1] * factor),
            pack_pair<Half>(x[2] * factor, x[3] * factor),
            pack_pair<Half>(x[4] * factor, x[5] * factor),
            pack_pair<Half>(x[6] * factor, x[7] * factor)};
}

// Stores a thread's columns of one query row.
template <int COLUMNS> class ResultRow {
  public:
    // `row` is below piece.rows.
    DEVICE static char *place(const Params &p, const Piece &piece, int row) {
        if (piece.whole) return out_row(p, query_row(p, piece.first_row + row));
        return reinterpret_cast<char *>(partial_at<COLUMNS>(p, piece.partial + row));
    }

    // The result is the accumulators times `factor`, which is 0 if the query saw no row. `bound` is
    // at least the magnitude of each accumulator in a group of PARTIAL_GROUP columns, and the same
    // in all that group's threads; a tight one keeps a partial's f16 values normal.
    DEVICE ResultRow(const Params &p, char *place, bool whole, float factor, float bound)
        : values(place), f16(!whole || out_is_f16(p)) {
        const uint32_t exponent = max(__float_as_uint(bound) >> 23, 15u);
        to_stored = whole ? factor : __uint_as_float((268 - exponent) << 23); // to below 2^15
        from_stored = __uint_as_float((exponent - 14) << 23) * factor;
    }
    DEVICE ResultRow(const Params &p, const Piece &piece, int row, float factor, float bound)
        : ResultRow(p, place(p, piece, row), piece.whole, factor, bound) {}

    DEVICE uint4 pack(const float (&x)[8]) const {
        return f16 ? pack_eight<__half>(x, to_stored) : pack_eight<__nv_bfloat16>(x, to_stored);
    }
    DEVICE void store(int column, uint4 packed) const {
        *reinterpret_cast<uint4 *>(values + 2 * column) = packed;
    }
    DEVICE void store(int column, const float (&x)[8]) const { store(column, pack(x)); }

    // One thread calls either for each group. `log2_sum` is log2(sum(exp(score))), or -inf.
    DEVICE void finish_partial(int group, float log2_sum) const {
        reinterpret_cast<Partial<COLUMNS> *>(values)->group[group] = {log2_sum, from_stored};
    }
    DEVICE void finish(const Params &p, const Piece &piece, int row, int group,
                       float log2_sum) const {
        if (!piece.whole)
            finish_partial(group, log2_sum);
        else if (group == 0)
            store_lse(p, query_row(p, piece.first_row + row), log2_sum);
    }

  private:
    char *values;
    float to_stored, from_stored;
    bool f16;
};

} // namespace attention

#endif
