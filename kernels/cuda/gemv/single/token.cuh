// Brings the token into shared memory, as the multiplying warps read it. Thread i takes the octets
// whose places are i, i + THREADS and so on: see Order.
#ifndef DECODED_KERNELS_CUDA_GEMV_SINGLE_TOKEN_CUH
#define DECODED_KERNELS_CUDA_GEMV_SINGLE_TOKEN_CUH

#include "kernels/cuda/gemv/single/job.cuh"

namespace gemv::single {

// Neighbouring chunks swap the halves of their lines, so that two quads meet in no bank.
DEVICE uint32_t swap_of_chunk(uint32_t chunk) { return chunk % 2 * (LINE_BYTES / 2); }

template <Format FORMAT, bool NVFP4_X, bool MAY_NORM> class Token {
    static constexpr int AT_ONCE = NVFP4_X ? 4 : 2, OCTET_BYTES = NVFP4_X ? 4 : PIECE_BYTES;
    using Half = __nv_bfloat16;

  public:
    DEVICE Token(const Job &job, int l, uint32_t shared)
        : job(job), shared(shared), octet(Order(FORMAT).octet_at(threadIdx.x)),
          from(job.x.data + l * job.x.stride[0] + octet * OCTET_BYTES),
          scales(job.x_scale.data + l * job.x_scale.stride[0] + octet / 2),
          to(shared + job.layout.x_at +
             (threadIdx.x * PIECE_BYTES ^
              swap_of_chunk(threadIdx.x >> (Order(FORMAT).shift + 2)))) {
        pin(from), pin(to);
    }

    DEVICE bool is_normed() const { return MAY_NORM && !NVFP4_X && job.norm.dtype; }

    // These two load the thread's first octets from `start` on.
    DEVICE void load_norm(int start = 0) {

#pragma unroll
        for (int i = 0; i < AT_ONCE; i++)
            if (const int at = start + i * THREADS; is_normed() && is_present(at))
                more[i] = load_once<uint4>(job.norm_weight + (octet + at) * PIECE_BYTES);
    }
    DEVICE void load(int start = 0) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++) {
            const int at = start + i * THREADS;
            values[i] = {};
            if (!is_present(at)) continue;
            if constexpr (NVFP4_X)
                values[i].x = load_once<uint32_t>(from + at * OCTET_BYTES),
                more[i].x = load_once<uint8_t>(scales + at / 2);
            else
                values[i] = load_once<uint4>(from + at * OCTET_BYTES);
        }
    }

    // Stores those, all later ones, and the sum of the quad's squares.
    DEVICE void store(Control &control) {
        const float squares = store_octets();
        if (is_normed() && threadIdx.x % 4 == threadIdx.x % WARP_SIZE / 8)
            control.squares[threadIdx.x / 4] = squares;
    }

  private:
    DEVICE float store_octets() {
        const int warp_octets = job.octets - int(threadIdx.x / WARP_SIZE * WARP_SIZE);
        float squares = 0;
#pragma unroll 1
        for (int start = 0;;) {
#pragma unroll
            for (int i = 0; i < AT_ONCE; i++) {
                const int at = start + i * THREADS;
                if (at >= warp_octets) return squares;
                const uint4 prepared = prepare(values[i], more[i], at, squares);
                if (is_present(at)) store_shared_16(to + at * PIECE_BYTES, prepared);
            }
            start += AT_ONCE * THREADS;
            load_norm(start), load(start);
        }
    }

    DEVICE bool is_present(int at) const { return int(threadIdx.x) + at < job.octets; }

    DEVICE uint4 prepare(uint4 x, uint4 with, int at, float &squares) const {
        if constexpr (NVFP4_X)
            return widen_e2m1<__half>(x.x, twice<__half>(lift_scales<__half>(with.x).x, 0));
        if (is_normed()) {
            squares += sum_of_squares<Half, 1>({x});
            x = job.norm.weigh_pairs<Half>(x, with);
        }
        return rescales(FORMAT) ? rescale(x, at) : Order(FORMAT).arrange(x);
    }

    // To f16, with the warp's largest value in its top binade. That is exact down to 2^-32 of it.
    DEVICE uint4 rescale(uint4 x, int at) const {
        Octet all = Octet::unpack<Half>(x);
        const float *v = all.value;
        const auto larger = [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); };
        const float own = larger(larger(larger(v[0], v[1]), larger(v[2], v[3])),
                                 larger(larger(v[4], v[5]), larger(v[6], v[7])));
        const uint32_t largest = __reduce_max_sync(ALL_LANES, __float_as_uint(own));
        const int exponent = max(int(largest >> 23) - 127 - 15, -126);
#pragma unroll
        for (float &value : all.value) value *= power_of_two(-exponent);
        store_shared_4(shared + job.layout.factors_at +
                           (threadIdx.x + at) / WARP_SIZE * sizeof(float),
                       __float_as_uint(power_of_two(exponent)));
        return all.pack<__half>();
    }

    const Job &job;
    uint32_t shared, octet;
    const char *from, *scales;
    uint32_t to;
    uint4 values[AT_ONCE], more[AT_ONCE] = {}; // the latter are the norm's weights, or x's scales
};

} // namespace gemv::single

#endif
