// nvfp4_gemv and gemv. Grid: (strips of rows, matrices).
//
// The weights are a product's A and the tokens its B, so 1 to 16 tokens cost the same and a token's
// bits do not depend on the others. Both go from memory straight into registers:
//
//   block   a strip of 16 or 32 rows
//   wave w  steps w, w + waves, ... of 256 values of k. The waves' sums meet in LDS
//   lane    weight row and token `line`, and 64 of the step's values of k, as eight octets
//
// Which 64 follows the weights: with NVFP4 they are neighbours, so that their scales are one word
// in either layout; with 16 bits the groups take turns, so that a load covers 64 bytes of a row.
// These chips load from any address, so there is no path for unaligned tensors.
#include "kernels/gpu/formats.cuh"
#include "kernels/gpu/indices.cuh"
#include "kernels/hip/matrix.cuh"

#include <algorithm>

namespace gemv {
namespace {

constexpr int OCTETS = 8, STEP = 8 * OCTETS * GROUPS, WAVES = 8;
constexpr unsigned MOST_STRIPS = 1 << 20; // a grid's threads must be fewer than 2^32

// Where a lane's octet begins within a step.
template <bool NEIGHBOURS> DEVICE int octet_start(int octet) {
    return 8 * (NEIGHBOURS ? OCTETS * this_group() + octet : GROUPS * octet + this_group());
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

// A lane's share of a step of one row. What lies past the row's end is zeros.
template <bool NEIGHBOURS> struct Share16 {
    uint4 octets[OCTETS] = {};

    DEVICE void load(const Row &row, int64_t step_start) {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            const int64_t k = step_start + octet_start<NEIGHBOURS>(i);
            if (k < row.length) octets[i] = load_global<uint4>(row.values + 2 * k);
        }
    }
    template <class Half> DEVICE void widen(int pair, uint4 (&two)[2]) const {
        two[0] = octets[2 * pair];
        two[1] = octets[2 * pair + 1];
    }
};

struct ShareFp4 {
    struct Codes {
        uint2 of[OCTETS / 2];
    } codes = {};
    uint32_t scales = 0;

    DEVICE void load(const Row &row, int64_t step_start) {
        const int64_t k = step_start + octet_start<true>(0);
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
    template <class Half> DEVICE void widen(int pair, uint4 (&two)[2]) const {
        uint32_t code[1] = {scales >> 8 * pair & 0xFF};
        adapt_fp8(code);
        const float scale = __builtin_amdgcn_cvt_pk_f32_fp8(code[0], false)[0] * fp8_unit();
        const Fp4Scaler<Half> scaler(scale);
        two[0] = scaler.widen(codes.of[pair].x);
        two[1] = scaler.widen(codes.of[pair].y);
    }
};

// NVFP4 tokens are widened by every wave, so each wave then takes two tiles of rows.
template <class Half_, class W_, class X_> struct Kind {
    using Half = Half_;
    using W = W_;
    using X = X_;
    static constexpr int TILES = std::is_same_v<X, ShareFp4> ? 2 : 1, ROWS = TILES * LINES;
    using Sums = float[WAVES][GEMV_MAX_TOKENS][ROWS];
};

template <class K>
DEVICE void multiply_strip(const gemv_args &args, int expert, int64_t first_row,
                           f32x4 (&sums)[K::TILES]) {
    using Half = typename K::Half;
    const gemv_shape &shape = args.shape;
    const Row token(shape, args.x, args.x_scale, blockIdx.y, this_line(), shape.n);
#pragma unroll 1
    for (int64_t k = STEP * this_wave(); k < shape.k; k += STEP * (blockDim.x / WARP_SIZE)) {
        typename K::W w[K::TILES];
        typename K::X x;
#pragma unroll
        for (int tile = 0; tile < K::TILES; tile++) {
            const int64_t row = first_row + LINES * tile + this_line();
            w[tile].load(Row(shape, args.w, args.w_scale, expert, row, shape.m), k);
        }
        x.load(token, k);
#pragma unroll
        for (int pair = 0; pair < OCTETS / 2; pair++) {
            uint4 a[2], b[2];
            x.template widen<Half>(pair, b);
#pragma unroll
            for (int tile = 0; tile < K::TILES; tile++) {
                w[tile].template widen<Half>(pair, a);
                sums[tile] = multiply_16<Half>(a[0], b[0], sums[tile]);
                sums[tile] = multiply_16<Half>(a[1], b[1], sums[tile]);
            }
        }
    }
}

// Negative if the outputs are zeros. Each wave reads it for itself.
DEVICE int find_expert(const gemv_args &args, uint64_t *fault) {
    const int matrix = blockIdx.y;
    if (!args.shape.routed) return matrix;
    const int expert = lane_read(load_index(args.expert_ids, matrix), 0);
    if (expert < args.shape.experts) return expert;
    report_bad_index(fault, GEMV_EXPERT_IDS, matrix, expert);
    return -1;
}

DEVICE float scale_and_shift(const gemv_args &args, int expert, int64_t row, float sum) {
    const operand &alpha = args.alpha, &bias = args.bias;
    if (alpha.dtype)
        sum *= load_once<float>(alpha.data + expert * alpha.stride[0] + row * alpha.stride[1]);
    if (bias.dtype)
        sum +=
            RawFloat::load(bias.dtype, bias.data + expert * bias.stride[0], row).widen(bias.dtype);
    return sum;
}

DEVICE void store(const gemv_args &args, int token, int64_t row, float value) {
    char *out = args.out.data + blockIdx.y * args.out.stride[0] + token * args.out.stride[1];
    if (args.shape.out_dtype == DCD_F32)
        reinterpret_cast<float *>(out)[row] = value;
    else
        reinterpret_cast<uint16_t *>(out)[row] = args.shape.out_dtype == DCD_F16
                                                     ? pack_pair<__half>(value, 0)
                                                     : pack_pair<__nv_bfloat16>(value, 0);
}

template <class K>
__global__ void __launch_bounds__(WAVES *WARP_SIZE)
    multiply(const gemv_args args, unsigned first_strip, uint64_t *fault) {
    auto &of_wave = *reinterpret_cast<typename K::Sums *>(dynamic_lds());
    const int expert = find_expert(args, fault);
    const int64_t first_row = int64_t{first_strip + blockIdx.x} * K::ROWS;
    f32x4 sums[K::TILES] = {};
    if (expert >= 0) multiply_strip<K>(args, expert, first_row, sums);
#pragma unroll
    for (int i = 0; i < 4 * K::TILES; i++)
        of_wave[this_wave()][this_line()][i / 4 * LINES + 4 * this_group() + i % 4] =
            sums[i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < args.shape.n * K::ROWS; i += blockDim.x) {
        const int token = i / K::ROWS;
        const int64_t row = first_row + i % K::ROWS;
        if (row >= args.shape.m) continue;
        float sum = 0;
#pragma unroll 1
        for (unsigned wave = 0; wave < blockDim.x / WARP_SIZE; wave++)
            sum += of_wave[wave][token][i % K::ROWS];
        store(args, token, row, expert < 0 ? 0 : scale_and_shift(args, expert, row, sum));
    }
}

struct Choice {
    void (*kernel)(gemv_args, unsigned, uint64_t *);
    int rows;
    size_t shared_bytes;
};

template <class Half, class W, class X> Choice choice_of() {
    using K = Kind<Half, W, X>;
    return {multiply<K>, K::ROWS, sizeof(typename K::Sums)};
}

template <class Half> Choice choose_weights(const gemv_shape &shape) {
    if (shape.w_dtype == DCD_E2M1) return choice_of<Half, ShareFp4, Share16<true>>();
    return choice_of<Half, Share16<false>, Share16<false>>();
}

Choice choose(const gemv_shape &shape) {
    if (shape.x_dtype == DCD_E2M1) return choice_of<__nv_bfloat16, ShareFp4, ShareFp4>();
    return shape.x_dtype == DCD_F16 ? choose_weights<__half>(shape)
                                    : choose_weights<__nv_bfloat16>(shape);
}

dcd_code plan(const device_info *device, const op_shape *shape, op_plan *plan, dcd_error *error) {
    const gemv_shape &form = shape->gemv;
    if (gemv_is_fused(&form) || form.n > GEMV_MAX_TOKENS || form.w_dtype == DCD_E4M3 ||
        (form.w_dtype == DCD_F16 && form.x_dtype != DCD_F16))
        return fail(error, DCD_UNSUPPORTED, "there is no HIP kernel for this form of GEMV");
    const Choice choice = choose(shape->gemv);
    plan->workspace_bytes = 0;
    store_choice(plan, choice);
    return prepare_kernel(choice.kernel, device, error);
}

dcd_code launch(const op_plan *plan, const op_args *all, const op_context *context,
                dcd_error *error) {
    const gemv_shape &shape = all->gemv.shape;
    const auto choice = load_choice<Choice>(plan);
    const unsigned strips = divide_up<int64_t>(shape.m, choice.rows);
    const unsigned waves = std::clamp<int64_t>(divide_up<int64_t>(shape.k, STEP), 1, WAVES);
    for (unsigned first = 0; first < strips; first += MOST_STRIPS) {
        const dim3 grid(std::min(strips - first, MOST_STRIPS), shape.l);
        TRY(launch_kernel(choice.kernel, {grid, waves * WARP_SIZE, choice.shared_bytes},
                          context->stream, error, all->gemv, first, context->fault));
    }
    return DCD_OK;
}

} // namespace
} // namespace gemv

VENDOR_KERNEL(gemv, gemv::plan, gemv::launch);
