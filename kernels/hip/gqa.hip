// gqa_decode. A block has four waves, one KV head and 16 query rows, and takes 64 cache rows at a
// time, straight into registers:
//
//   Scores    wave w multiplies tokens 16 w ... + 15. Their scores and addresses meet in LDS.
//   Softmax   lane (line, group) of every wave: query row `line`, tokens 4 group ... + 3 of
//   each 16. Values    wave w sums a quarter of the columns. A lane loads OWN neighbours of those
//   tokens.
#include "kernels/gpu/attention/gqa_rows.cuh"
#include "kernels/gpu/attention/plan.cuh"
#include "kernels/hip/matrix.cuh"

namespace gqa {
namespace {

constexpr int WAVES = 4, THREADS = WAVES * WARP_SIZE, TILE_SHIFT = 6, TILE = 1 << TILE_SHIFT;
using bf16 = __nv_bfloat16;

template <int COLUMNS> struct Shared {
    typename Rows<COLUMNS, LINES, THREADS>::Sums sums;
    f32x4 scores[WAVES][WARP_SIZE];
    const char *values[TILE]; // null where there is no row
    Schedule<THREADS> schedule;
};

// COUNT values of a row, from `column` on, as bf16. The rest of the four are zeros.
template <bool FP8, int COUNT> DEVICE uint2 load_values(const char *row, int column) {
    constexpr int SIZE = FP8 ? 1 : 2, BYTES = COUNT * SIZE;
    using Word =
        std::conditional_t<BYTES == 1, uint8_t,
                           std::conditional_t<BYTES == 2, uint16_t,
                                              std::conditional_t<BYTES == 4, uint32_t, uint64_t>>>;
    const uint64_t bits = row ? load_once<Word>(row + SIZE * column) : 0;
    if constexpr (!FP8) return bit_cast<uint2>(bits);
    uint32_t codes[1] = {static_cast<uint32_t>(bits)};
    adapt_fp8(codes);
    return widen_fp8(codes[0]);
}

template <int COLUMNS, bool FP8> class Attention {
  public:
    DEVICE Attention(const Params &params, Shared<COLUMNS> &shared, const Piece &piece_)
        : p(params), s(shared), piece(piece_) {
        const int row = min(this_line(), piece.rows - 1); // the others repeat the last
        visible = piece.visible(p, row) - 4 * this_group();
#pragma unroll
        for (int i = 0; i < COLUMNS / 32; i++)
            query[i] = load_once<uint4>(query_at(p, piece.first_row + row) + 2 * key_column(i));
    }

    DEVICE void add_tile(uint32_t first, float to_log2) {
        score(first, to_log2);
        __syncthreads();
        raise_top();
#pragma unroll 1
        for (int wave = 0; wave < WAVES; wave++) add_16_tokens(wave);
        visible -= TILE;
        __syncthreads();
    }

    DEVICE void store(float value_factor) {
        sum += lane_xor(sum, LINES);
        sum += lane_xor(sum, 2 * LINES);
        s.sums.totals[0][this_line()] = {sum, top};
#pragma unroll
        for (int i = 0; i < 4 * OWN; i++)
            s.sums.of[0][this_line()][value_column(4 * this_group()) + i] = sums[i % OWN][i / OWN];
        store_results<Rows<COLUMNS, LINES, THREADS>>(p, piece, s.sums, value_factor);
    }

  private:
    static constexpr int OWN = COLUMNS / WAVES / LINES;

    const Params &p;
    Shared<COLUMNS> &s;
    const Piece &piece;
    uint4 query[COLUMNS / 32];
    int visible; // tokens that the lane's row sees, from its first of the tile
    float top = LOWEST_SCORE, sum = 0;
    f32x4 sums[OWN] = {};

    static DEVICE int key_column(int i) { return 32 * i + 8 * this_group(); }
    static DEVICE int value_column(int line) { return (LINES * this_wave() + line) * OWN; }

    DEVICE void score(uint32_t first, float to_log2) {
        const int token = LINES * this_wave() + this_line();
        const CacheRow row = piece.locate(p, first + token, piece.fetch(p, first + token));
        const char *keys = row.exists() ? row.in(p.cache.kv) + kv_head_offset(p) : nullptr;
        s.values[token] = keys ? p.values + (keys - p.cache.kv.data) : nullptr;
        f32x4 dots = {};
#pragma unroll
        for (int i = 0; i < COLUMNS / 16; i++)
            dots = multiply_16<bf16>(load_values<FP8, 4>(keys, key_column(i / 2) + 4 * (i % 2)),
                                     half_of(query[i / 2], i % 2), dots);
#pragma unroll
        for (int j = 0; j < 4; j++)
            dots[j] = LINES * this_wave() + j < visible ? dots[j] * to_log2 : -INFINITY;
        s.scores[this_wave()][this_lane()] = dots;
    }

    DEVICE void raise_top() {
        float largest = top;
#pragma unroll
        for (int n = 0; n < 4 * WAVES; n++)
            largest = fmaxf(largest, s.scores[n / 4][this_lane()][n % 4]);
        largest = fmaxf(largest, lane_xor(largest, LINES));
        largest = fmaxf(largest, lane_xor(largest, 2 * LINES));
        const float shrink = fast_exp2(top - largest);
        top = largest;
        sum *= shrink;
#pragma unroll
        for (f32x4 &four : sums) four *= shrink;
    }

    // The weights are summed as they were rounded.
    DEVICE void add_16_tokens(int wave) {
        const f32x4 x = s.scores[wave][this_lane()] - top;
        const uint2 weights = {pack_pair<bf16>(fast_exp2(x[0]), fast_exp2(x[1])),
                               pack_pair<bf16>(fast_exp2(x[2]), fast_exp2(x[3]))};
        const float2 low = unpack_pair<bf16>(weights.x), high = unpack_pair<bf16>(weights.y);
        sum += (low.x + low.y) + (high.x + high.y);
        uint2 rows[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            rows[j] = load_values<FP8, OWN>(s.values[LINES * wave + 4 * this_group() + j],
                                            value_column(this_line()));
#pragma unroll
        for (int n = 0; n < OWN; n++) {
            const auto pair = [n](uint2 a, uint2 b) {
                return pick_bytes(n < 2 ? a.x : a.y, n < 2 ? b.x : b.y,
                                  n % 2 ? 0x07060302 : 0x05040100);
            };
            sums[n] = multiply_16<bf16>(uint2{pair(rows[0], rows[1]), pair(rows[2], rows[3])},
                                        weights, sums[n]);
        }
    }
};

template <int COLUMNS, bool FP8>
__global__ void __launch_bounds__(THREADS) gqa_attend(const Params arguments) {
    auto &s = *reinterpret_cast<Shared<COLUMNS> *>(dynamic_lds());
    const Params &p = hold_parameters(arguments);
    const float unit = FP8 ? fp8_unit() : 1;
    const float to_log2 = scalar_or_one(p.cache.scale, FP8) * unit * p.sm_scale * LOG2_E;
    const float value_factor = FP8 ? load_once<float>(p.value_scale) * unit : 1;
    s.schedule.open(p);
    do {
        Piece piece;
        for (Cursor cursor(s.schedule); cursor.next(p, piece);) {
            Attention<COLUMNS, FP8> attention(p, s, piece);
#pragma unroll 1
            for (uint32_t first = 0; first < uint32_t(piece.count); first += TILE)
                attention.add_tile(first, to_log2);
            attention.store(value_factor);
        }
    } while (s.schedule.next_window(p));
}

template <int COLUMNS> AttentionKernel describe(kv_format format) {
    return {format == KV_FP8 ? gqa_attend<COLUMNS, true> : gqa_attend<COLUMNS, false>,
            THREADS,
            sizeof(Shared<COLUMNS>),
            LINES,
            TILE_SHIFT,
            2};
}

dcd_code plan_decode(const device_info *device, const op_shape *op, op_plan *plan,
                     dcd_error *error) {
    const attention_shape &shape = op->gqa_decode;
    Choice choice = {};
    choice.attention = shape.key_columns == 64    ? describe<64>(shape.format)
                       : shape.key_columns == 128 ? describe<128>(shape.format)
                                                  : describe<256>(shape.format);
    return finish_plan(device, shape, choice, plan, error);
}

} // namespace
} // namespace gqa

VENDOR_KERNEL(gqa_decode, gqa::plan_decode, attention::launch_decode);
