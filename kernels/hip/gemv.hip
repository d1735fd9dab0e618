// gemv, fp8_gemv and nvfp4_gemv, and the two products of experts.
//
// The weights are a product's A and the tokens its B, so 1 to 16 tokens cost the same and a token's
// bits do not depend on the others. Both go from memory straight into registers:
//
//   block   a strip of 16 or 32 rows, and 16 tokens. Blocks that share weights are neighbours, so
//           all but the first find them in a cache
//   wave w  steps w, w + waves, ... of 256 values of k. The waves' sums meet in LDS
//   lane    weight row and token `line`, and 64 of the step's values of k, as eight octets
//
// Which 64 follows the weights. With NVFP4 they are neighbours, so that their scales are one word
// in either layout. Otherwise the groups take turns, so that a load covers 64 bytes of a row.
// These chips load from any address, so there is no path for unaligned tensors.
#include "kernels/hip/gemv.cuh"

#include "kernels/gpu/indices.cuh"
#include "kernels/gpu/rows.cuh"
#include "kernels/hip/matrix.cuh"

namespace gemv {
namespace {

constexpr int OCTETS = 8, PAIRS = OCTETS / 2, STEP = 8 * OCTETS * GROUPS, WAVES = 8;
constexpr int64_t MOST_BLOCKS = 1 << 20; // a grid's threads must be fewer than 2^32

// Where a lane's octet begins within a step, if RUN of them are neighbours.
template <int RUN> DEVICE int octet_start(int octet) {
    return 8 * ((octet / RUN * GROUPS + this_group()) * RUN + octet % RUN);
}

// One row of w or of x.
struct Row {
    const char *values, *scales;
    int64_t length; // 0 if there is no such row
    int scale_step; // bytes from one word of scales to the next

    DEVICE Row(const gemv_shape &shape, const operand &tensor, const operand &scale_tensor,
               int64_t matrix, int64_t row, int rows)
        : values(tensor.data + matrix * tensor.stride[0] + row * tensor.stride[1]),
          scales(scale_tensor.data + matrix * scale_tensor.stride[0]),
          length(row < rows ? shape.k : 0), scale_step(shape.blocked ? 512 : 4) {
        if (shape.blocked)
            scales += row / 128 * divide_up<int64_t>(shape.k, 64) * 512 + row % 32 * 16 +
                      row % 128 / 32 * 4;
        else
            scales += row * scale_tensor.stride[1];
    }
};

// A lane's share of a step of one row. What lies past the row's end is zeros. `widen` gives a pair
// of its octets, or one of the PARTS whose sum they are.
template <int RUN_> struct Share16 {
    static constexpr int RUN = RUN_, PARTS = 1;
    uint4 octets[OCTETS] = {};

    DEVICE void load(const Row &row, int64_t step_start) {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            const int64_t k = step_start + octet_start<RUN>(i);
            if (k < row.length) octets[i] = load_global<uint4>(row.values + 2 * k);
        }
    }
    template <class Half> DEVICE void widen(int pair, int, uint4 (&two)[2]) const {
        two[0] = octets[2 * pair];
        two[1] = octets[2 * pair + 1];
    }
    // Multiplies by the norm's weight, and gives the sum of the squares from before.
    template <class Half> DEVICE float weigh(const gemv_args &args, int64_t step_start) {
        float squares = 0;
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            const int64_t k = step_start + octet_start<RUN>(i);
            if (k >= args.shape.k) continue;
            const Octet weight =
                load_octet<true>(args.norm_weight.dtype, args.norm_weight.data, k, 0);
            Octet x = Octet::unpack<Half>(octets[i]);
#pragma unroll
            for (int j = 0; j < 8; j++) {
                squares += x.value[j] * x.value[j];
                x.value[j] *= args.norm_offset + weight.value[j];
            }
            octets[i] = x.pack<Half>();
        }
        return squares;
    }
};

// f16 weights for bf16 tokens. Neither format holds the other, but an f16 is the sum of two bf16.
struct ShareSplit : Share16<1> {
    static constexpr int PARTS = 2;

    static DEVICE uint32_t part_of(uint32_t pair, int part) {
        const float2 whole = unpack_pair<__half>(pair);
        const uint32_t high = pack_exact_pair<__nv_bfloat16>(whole.x, whole.y);
        const float2 taken = unpack_pair<__nv_bfloat16>(high);
        return part == 0 ? high
                         : pack_exact_pair<__nv_bfloat16>(whole.x - taken.x, whole.y - taken.y);
    }
    template <class Half> DEVICE void widen(int pair, int part, uint4 (&two)[2]) const {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint4 o = octets[2 * pair + i];
            two[i] = {part_of(o.x, part), part_of(o.y, part), part_of(o.z, part),
                      part_of(o.w, part)};
        }
    }
};

// Its scales multiply the sums, since a product with one would not fit 16 bits.
struct ShareFp8 {
    static constexpr int RUN = 2, PARTS = 1;
    uint4 pairs[PAIRS] = {};

    DEVICE void load(const Row &row, int64_t step_start) {
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            const int64_t k = step_start + octet_start<RUN>(2 * i);
            if (k < row.length) pairs[i] = load_global<uint4>(row.values + k);
        }
    }
    template <class Half> DEVICE void widen(int pair, int, uint4 (&two)[2]) const {
        uint32_t words[] = {pairs[pair].x, pairs[pair].y, pairs[pair].z, pairs[pair].w};
        adapt_fp8(words);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint2 low = widen_fp8<Half>(words[2 * i]),
                        high = widen_fp8<Half>(words[2 * i + 1]);
            two[i] = {low.x, low.y, high.x, high.y};
        }
    }
};

struct ShareFp4 {
    static constexpr int RUN = OCTETS, PARTS = 1;
    struct Codes {
        uint2 of[OCTETS / 2];
    } codes = {};
    uint32_t scales = 0;

    DEVICE void load(const Row &row, int64_t step_start) {
        const int64_t k = step_start + octet_start<RUN>(0);
        const char *values = row.values + k / 2, *word = row.scales + k / 64 * row.scale_step;
        if (k + 8 * OCTETS <= row.length) {
            codes = load_global<Codes>(values);
            scales = load_global<uint32_t>(word);
            return;
        }
#pragma unroll
        for (int i = 0; i < OCTETS / 2 - 1; i++) {
            if (k + GEMV_GROUP * i >= row.length) break;
            codes.of[i] = load_global<uint2>(values + sizeof(uint2) * i);
            scales |= uint32_t{load_global<uint8_t>(word + i)} << 8 * i;
        }
    }
    template <class Half> DEVICE void widen(int pair, int, uint4 (&two)[2]) const {
        uint32_t code[1] = {scales >> 8 * pair & 0xFF};
        adapt_fp8(code);
        const float scale = __builtin_amdgcn_cvt_pk_f32_fp8(code[0], false)[0] * fp8_unit();
        const Fp4Scaler<Half> scaler(scale);
        two[0] = scaler.widen(codes.of[pair].x);
        two[1] = scaler.widen(codes.of[pair].y);
    }
};

// A wave takes two tiles of rows for SwiGLU, and for NVFP4 tokens, which every wave widens.
template <class Half_, class W_, class X_, int TILES_> struct Kind {
    using Half = Half_;
    using W = W_;
    using X = X_;
    static constexpr int TILES = TILES_;
    struct Sums {
        float of_wave[WAVES][GEMV_MAX_TOKENS][TILES * LINES], squares[WAVES][GEMV_MAX_TOKENS];
    };
};

struct Call : gemv_args {
    Routing routing;
    unsigned token_tiles;
    int width, strip_width; // of out
    int second_tile;        // rows from a strip's first tile to its second
    uint64_t *fault;
};

// What a block multiplies. Its outputs are zeros if the expert is negative.
struct Task : TokenBatch {
    unsigned product;
    int64_t first_row;
};

// Each wave reads the expert for itself.
DEVICE Task find_task(const Call &call, unsigned product, unsigned block) {
    const int64_t first_row = int64_t{block / call.token_tiles} * call.strip_width;
    if (call.routing.batches)
        return {load_global<TokenBatch>(call.routing.batches + product), 0, first_row};
    const int first = block % call.token_tiles * GEMV_MAX_TOKENS;
    int expert = product;
    if (call.shape.routed) expert = lane_read(load_index(call.expert_ids, product), 0);
    if (expert >= call.shape.experts) {
        report_bad_index(call.fault, GEMV_EXPERT_IDS, product, expert);
        expert = -1;
    }
    return {{expert, first, min(call.shape.n - first, int{GEMV_MAX_TOKENS})}, product, first_row};
}

// Of e4m3 weights, for the four rows whose sums the lane holds.
DEVICE f32x4 block_scales(const Call &call, int expert, int64_t tile_row, int64_t k) {
    const operand &scales = call.w_scale;
    f32x4 four = {1, 1, 1, 1};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int64_t row = min(tile_row + 4 * this_group() + i, call.shape.m - 1);
        const char *start =
            scales.data + expert * scales.stride[0] +
            (call.shape.scale_rows == 1 ? row : row / GEMV_BLOCK) * scales.stride[1];
        if (scales.dtype && k < call.shape.k)
            four[i] = load_global<float>(start + k / GEMV_BLOCK * sizeof(float));
    }
    return four * fp8_unit();
}

template <class K>
DEVICE f32x4 multiply_pair(const typename K::W &w, int pair, const uint4 (&b)[2], f32x4 sums) {
    using Half = typename K::Half;
#pragma unroll
    for (int part = 0; part < K::W::PARTS; part++) {
        uint4 a[2];
        w.template widen<Half>(pair, part, a);
        sums = multiply_16<Half>(a[1], b[1], multiply_16<Half>(a[0], b[0], sums));
    }
    return sums;
}

// Gives the lane's part of its token's sum of squares.
template <class K>
DEVICE float multiply_strip(const Call &call, const Task &task, f32x4 (&sums)[K::TILES]) {
    constexpr bool SCALED = std::is_same_v<typename K::W, ShareFp8>;
    const gemv_shape &shape = call.shape;
    const bool present = this_line() < task.count;
    int x_row = task.first + this_line();
    if (present && call.routing.x_rows) x_row = load_global<int>(call.routing.x_rows + x_row);
    const Row token(shape, call.x, call.x_scale, task.product, x_row, present ? INT32_MAX : 0);
    float squares = 0;
#pragma unroll 1
    for (int64_t k = STEP * this_wave(); k < shape.k; k += STEP * (blockDim.x / WARP_SIZE)) {
        typename K::W w[K::TILES];
        typename K::X x;
        const auto tile_row = [&](int tile) { return task.first_row + tile * call.second_tile; };
#pragma unroll
        for (int tile = 0; tile < K::TILES; tile++)
            w[tile].load(Row(shape, call.w, call.w_scale, task.expert, tile_row(tile) + this_line(),
                             shape.m),
                         k);
        x.load(token, k);
        if constexpr (!std::is_same_v<typename K::X, ShareFp4>)
            if (shape.normed) squares += x.template weigh<typename K::Half>(call, k);
        f32x4 block[K::TILES] = {}; // two pairs are 128 values of k
#pragma unroll
        for (int pair = 0; pair < PAIRS; pair++) {
            uint4 b[2];
            x.template widen<typename K::Half>(pair, 0, b);
#pragma unroll
            for (int tile = 0; tile < K::TILES; tile++) {
                f32x4 &target = SCALED ? block[tile] : sums[tile];
                target = multiply_pair<K>(w[tile], pair, b, target);
                if (!SCALED || pair % 2 == 0) continue;
                sums[tile] += target * block_scales(call, task.expert, tile_row(tile),
                                                    k + pair / 2 * GEMV_BLOCK);
                target = f32x4{};
            }
        }
    }
    return squares;
}

DEVICE float element(const operand &tensor, int64_t offset, int64_t column) {
    return RawFloat::load(tensor.dtype, tensor.data + offset, column).widen(tensor.dtype);
}

// The result for the strip's row `place`, which is row `row` of w, before any activation.
template <class Sums>
DEVICE float total(const Call &call, const Sums &all, int expert, int token, int place,
                   int64_t row) {
    float sum = 0, squares = 0;
#pragma unroll 1
    for (unsigned wave = 0; wave < blockDim.x / WARP_SIZE; wave++) {
        sum += all.of_wave[wave][token][place];
        squares += all.squares[wave][token];
    }
    const operand &alpha = call.alpha, &bias = call.bias;
    if (call.shape.normed) sum *= rsqrtf(squares / call.shape.k + call.norm_eps);
    if (alpha.dtype)
        sum *= load_once<float>(alpha.data + expert * alpha.stride[0] + row * alpha.stride[1]);
    return bias.dtype ? sum + element(bias, expert * bias.stride[0], row) : sum;
}

DEVICE void store(const Call &call, int64_t product, int64_t token, int64_t row, float value) {
    const operand &residual = call.residual;
    if (residual.dtype)
        value += element(residual, product * residual.stride[0] + token * residual.stride[1], row);
    char *out = call.out.data + product * call.out.stride[0] + token * call.out.stride[1];
    if (call.out.dtype == DCD_F32)
        reinterpret_cast<float *>(out)[row] = value;
    else
        reinterpret_cast<uint16_t *>(out)[row] = call.out.dtype == DCD_F16
                                                     ? pack_pair<__half>(value, 0)
                                                     : pack_pair<__nv_bfloat16>(value, 0);
}

template <class K>
__global__ void __launch_bounds__(WAVES *WARP_SIZE)
    multiply(const Call given, unsigned first_block, unsigned first_product) {
    auto &all = *reinterpret_cast<typename K::Sums *>(dynamic_lds());
    const Call &call = hold_parameters(given);
    const Task task = find_task(call, first_product + blockIdx.y, first_block + blockIdx.x);
    if (task.count == 0) return;
    f32x4 sums[K::TILES] = {};
    float squares = task.expert >= 0 ? multiply_strip<K>(call, task, sums) : 0;
    squares += lane_xor(squares, LINES);
    all.squares[this_wave()][this_line()] = squares + lane_xor(squares, 2 * LINES);
#pragma unroll
    for (int i = 0; i < 4 * K::TILES; i++)
        all.of_wave[this_wave()][this_line()][i / 4 * LINES + 4 * this_group() + i % 4] =
            sums[i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < task.count * K::TILES * LINES; i += blockDim.x) {
        const int token = i / (K::TILES * LINES), place = i % (K::TILES * LINES);
        const int64_t row = task.first_row + place;
        if (place >= call.strip_width || row >= call.width) continue;
        float value = task.expert < 0 ? 0 : total(call, all, task.expert, token, place, row);
        if (K::TILES == 2 && call.shape.swiglu && task.expert >= 0)
            value *= logistic(value) *
                     total(call, all, task.expert, token, place + LINES, row + call.width);
        store(call, task.product, task.first + token, row, value);
    }
}

struct Choice {
    void (*kernel)(Call, unsigned, unsigned);
    int tiles;
    size_t shared_bytes;
};

template <class K> Choice choice_of() { return {multiply<K>, K::TILES, sizeof(typename K::Sums)}; }

template <class Half, class W> Choice choose_tiles(const gemv_shape &shape) {
    using X = Share16<W::RUN>;
    return shape.swiglu ? choice_of<Kind<Half, W, X, 2>>() : choice_of<Kind<Half, W, X, 1>>();
}

template <class Half> Choice choose_weights(const gemv_shape &shape) {
    if (shape.w_dtype == DCD_E2M1) return choose_tiles<Half, ShareFp4>(shape);
    if (shape.w_dtype == DCD_E4M3) return choose_tiles<Half, ShareFp8>(shape);
    if (shape.w_dtype != shape.x_dtype) return choose_tiles<__nv_bfloat16, ShareSplit>(shape);
    return choose_tiles<Half, Share16<1>>(shape);
}

Choice choose(const gemv_shape &shape) {
    if (shape.x_dtype == DCD_E2M1) return choice_of<Kind<__nv_bfloat16, ShareFp4, ShareFp4, 2>>();
    return shape.x_dtype == DCD_F16 ? choose_weights<__half>(shape)
                                    : choose_weights<__nv_bfloat16>(shape);
}

dcd_code plan(const device_info *device, const op_shape *shape, op_plan *, dcd_error *error) {
    return prepare_gemv(device, shape->gemv, error);
}

dcd_code launch(const op_plan *, const op_args *all, const op_context *context, dcd_error *error) {
    return launch_gemv(all->gemv, {}, context, error);
}

} // namespace
} // namespace gemv

dcd_code prepare_gemv(const device_info *device, const gemv_shape &shape, dcd_error *error) {
    return prepare_kernel(gemv::choose(shape).kernel, device, error);
}

dcd_code launch_gemv(const gemv_args &args, Routing routing, const op_context *context,
                     dcd_error *error) {
    using namespace gemv;
    const gemv_shape &shape = args.shape;
    const Choice choice = choose(shape);
    Call call = {args, routing};
    call.width = shape.swiglu ? shape.m / 2 : shape.m;
    call.strip_width = shape.swiglu ? LINES : choice.tiles * LINES;
    call.second_tile = shape.swiglu ? call.width : LINES;
    call.token_tiles = divide_up<int>(shape.n, GEMV_MAX_TOKENS);
    call.fault = context->fault;
    const int64_t blocks = divide_up<int64_t>(call.width, call.strip_width) * call.token_tiles;
    const unsigned waves = std::clamp<int64_t>(divide_up<int64_t>(shape.k, STEP), 1, WAVES);
    if (blocks > UINT32_MAX)
        return fail(error, DCD_LIMIT, "out has more than 2^32 tiles of 16 by 16");
    for (int product = 0; product < shape.l; product += MOST_GRID_ROWS)
        for (int64_t first = 0; first < blocks; first += MOST_BLOCKS) {
            const dim3 grid(std::min(blocks - first, MOST_BLOCKS),
                            std::min(shape.l - product, MOST_GRID_ROWS));
            TRY(launch_kernel(choice.kernel, {grid, waves * WARP_SIZE, choice.shared_bytes},
                              context->stream, error, call, first, product));
        }
    return DCD_OK;
}

VENDOR_KERNEL(gemv, gemv::plan, gemv::launch);
