// Each cache format as the attention kernel meets it: which bytes a lane loads of a cache row, and
// how they become operands.
//
// Wave w owns columns 128 w ... + 127 and, of the 64 that only the key has, 16 w ... + 15: its
// *tail*. Lane (line, group) has, of token `line`, four octets of the former, at column(0 ... 3),
// and four values of the tail. A format gives
//
//   Raw, load   those bytes
//   open        them as an operand of the products, a Slice
//   unit        what the operand's values lack
//   Query       how a query row is held
#ifndef DECODED_KERNELS_HIP_MLA_FORMATS_CUH
#define DECODED_KERNELS_HIP_MLA_FORMATS_CUH

#include "kernels/gpu/attention/requests.cuh"
#include "kernels/gpu/formats.cuh"
#include "kernels/hip/matrix.cuh"

namespace mla {

using bf16 = __nv_bfloat16;

constexpr int WAVES = 4, WAVE_COLUMNS = MLA_VALUE / WAVES, OCTETS = WAVE_COLUMNS / GROUPS / 8;

// The first column of a lane's octet, where the groups take turns with RUN octets each. RUN is 16
// bytes of the cache.
template <int RUN> DEVICE int column_in_runs(int octet) {
    return WAVE_COLUMNS * this_wave() +
           8 * (RUN * (GROUPS * (octet / RUN) + this_group()) + octet % RUN);
}
DEVICE int tail_column() { return MLA_VALUE + 4 * (GROUPS * this_wave() + this_group()); }

// ---- Operands: a lane's part of 16 cache rows or query rows ----
//
// dot_* give D[token][query row]. `transposed` multiplies by a matrix of ones and zeros, which is
// exact, and so turns half of each lane's octet into the A of [column][token]: the values never
// pass through LDS.

template <class Half> struct Slice16 {
    uint4 octets[OCTETS];
    uint2 tail;

    DEVICE f32x4 dot_octets(const Slice16 &query, f32x4 sums) const {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) sums = multiply_16<Half>(octets[i], query.octets[i], sums);
        return sums;
    }
    DEVICE f32x4 dot_tail(const Slice16 &query, f32x4 sums) const {
        return multiply_16<Half>(tail, query.tail, sums);
    }
    DEVICE uint2 transposed(int octet, int half) const {
        const uint64_t one = this_line() / 4 != this_group() ? 0 : IS_BF16<Half> ? 0x3F80 : 0x3C00;
        const auto identity = bit_cast<uint2>(one << 16 * (this_line() % 4));
        return pack_exact<Half>(multiply_16<Half>(half_of(octets[octet], half), identity, f32x4{}));
    }
};

struct Slice8 {
    uint32_t words[2 * OCTETS + 1]; // adapted; the last is the tail

    DEVICE uint2 octet(int i) const { return {words[2 * i], words[2 * i + 1]}; }
    DEVICE uint2 tail() const { return {words[2 * OCTETS], 0}; }

    DEVICE f32x4 dot_octets(const Slice8 &query, f32x4 sums) const {
#pragma unroll
        for (int i = 0; i < OCTETS; i++) sums = multiply_fp8(octet(i), query.octet(i), sums);
        return sums;
    }
    DEVICE f32x4 dot_tail(const Slice8 &query, f32x4 sums) const {
        return multiply_fp8(tail(), query.tail(), sums);
    }
    // This widens them too.
    DEVICE uint2 transposed(int i, int half) const {
        const uint64_t one = this_line() / 4 == this_group() ? fp8_one() : 0;
        const auto picker = bit_cast<uint2>(one << 8 * (4 * half + this_line() % 4));
        return pack_exact<bf16>(multiply_fp8(octet(i), picker, f32x4{}));
    }

    DEVICE void load_octets(const char *row) {
#pragma unroll
        for (int i = 0; i < OCTETS; i += 2) {
            const auto run = load_global<uint4>(row + column_in_runs<2>(i));
            words[2 * i] = run.x;
            words[2 * i + 1] = run.y;
            words[2 * i + 2] = run.z;
            words[2 * i + 3] = run.w;
        }
    }
    DEVICE void load(const char *row) {
        load_octets(row);
        words[2 * OCTETS] = load_global<uint32_t>(row + tail_column());
    }
    DEVICE Slice8 adapted() const {
        Slice8 result = *this;
        adapt_fp8(result.words);
        return result;
    }
    DEVICE Slice16<bf16> widened() const {
        Slice16<bf16> result;
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            const uint2 low = widen_fp8(words[2 * i]), high = widen_fp8(words[2 * i + 1]);
            result.octets[i] = {low.x, low.y, high.x, high.y};
        }
        result.tail = widen_fp8(words[2 * OCTETS]);
        return result;
    }
};

// ---- Queries ----

// What rounding to bf16 leaves of two values.
DEVICE uint32_t remainders(float low, float high) {
    const float2 rounded = unpack_pair<bf16>(pack_pair<bf16>(low, high));
    return pack_pair<bf16>(low - rounded.x, high - rounded.y);
}

// A query row of the cache's own type.
template <class Format> struct SameQuery {
    static constexpr bool HAS_REST = false;
    typename Format::Slice main;

    static DEVICE float unit(dcd_dtype) { return Format::unit(); }
    DEVICE void load(const char *row, dcd_dtype) {
        typename Format::Raw raw;
        raw.load(row);
        main = Format::open(raw);
    }
};

// A query row of any type, as bf16. An f16 value is exactly the sum of two: `rest` has the second.
template <class Format> struct WidenedQuery {
    static constexpr bool HAS_REST = true;
    Slice16<bf16> main, rest;

    static DEVICE float unit(dcd_dtype dtype) { return dtype == DCD_E4M3 ? fp8_unit() : 1; }
    DEVICE void load(const char *row, dcd_dtype dtype) {
        if (dtype == DCD_E4M3) {
            Slice8 codes;
#pragma unroll
            for (int i = 0; i < 2 * OCTETS; i++)
                codes.words[i] = load_global<uint32_t>(row + Format::column(i / 2) + i % 2 * 4);
            codes.words[2 * OCTETS] = load_global<uint32_t>(row + tail_column());
            main = codes.adapted().widened();
            return;
        }
#pragma unroll
        for (int i = 0; i < OCTETS; i++)
            main.octets[i] = load_global<uint4>(row + 2 * Format::column(i));
        main.tail = load_global<uint2>(row + 2 * tail_column());
        if (dtype == DCD_BF16) return;
#pragma unroll
        for (int i = 0; i < OCTETS; i++) {
            uint4 &a = main.octets[i];
            rest.octets[i] = {split(a.x), split(a.y), split(a.z), split(a.w)};
        }
        rest.tail = {split(main.tail.x), split(main.tail.y)};
    }

  private:
    // Leaves the first eight significant bits of two f16 values in `pair`, and gives the others.
    static DEVICE uint32_t split(uint32_t &pair) {
        const float2 whole = unpack_pair<__half>(pair);
        pair = pack_exact_pair<bf16>(whole.x, whole.y);
        const float2 kept = unpack_pair<bf16>(pair);
        return pack_exact_pair<bf16>(whole.x - kept.x, whole.y - kept.y);
    }
};

// ---- Formats ----

struct FormatDefaults {
    using Half = bf16; // of the weights and the values
    using Slice = Slice16<bf16>;
    static constexpr int STRIPS = 4;          // of 16 tokens, in flight at a time
    static constexpr bool ROW_SCALES = false; // Raw has a `scale` that the octets lack

    static DEVICE float unit() { return 1; }
    template <class Raw> static DEVICE void load(const Params &p, CacheRow row, Raw &raw) {
        raw.load(row.in(p.cache.kv));
    }
};

template <class Half_> struct Plain : FormatDefaults {
    using Half = Half_;
    using Slice = Slice16<Half>;
    using Query = SameQuery<Plain>;
    static constexpr int STRIPS = 2;

    struct Raw : Slice {
        DEVICE void load(const char *row) {
#pragma unroll
            for (int i = 0; i < OCTETS; i++)
                this->octets[i] = load_global<uint4>(row + 2 * column(i));
            this->tail = load_global<uint2>(row + 2 * tail_column());
        }
    };

    static DEVICE int column(int octet) { return column_in_runs<1>(octet); }
    static DEVICE Slice open(const Raw &raw) { return raw; }
};

// With a 16-bit q.
struct Fp8 : FormatDefaults {
    using Raw = Slice8;
    using Query = WidenedQuery<Fp8>;

    static DEVICE float unit() { return fp8_unit(); }
    static DEVICE int column(int octet) { return column_in_runs<2>(octet); }
    static DEVICE Slice open(const Raw &raw) { return raw.adapted().widened(); }
};

// With an e4m3 q: the scores are fp8 x fp8, and the vector unit converts nothing.
struct Fp8Fp8 : Fp8 {
    using Slice = Slice8;
    using Query = SameQuery<Fp8Fp8>;

    static DEVICE Slice open(const Raw &raw) { return raw.adapted(); }
};

// A wave's columns have one f32 scale, which bf16 cannot hold, so it goes into scores and weights.
struct Fp8Ds : Fp8 {
    using Query = WidenedQuery<Fp8Ds>;
    static constexpr bool ROW_SCALES = true;

    struct Raw {
        Slice8 codes;
        float scale;
        uint2 tail;

        DEVICE void load(const char *row) {
            constexpr int SCALES_AT = MLA_VALUE, ROPE_AT = SCALES_AT + WAVES * sizeof(float);
            codes.load_octets(row);
            scale = load_global<float>(row + SCALES_AT + sizeof(float) * this_wave());
            tail = load_global<uint2>(row + ROPE_AT + 2 * (tail_column() - MLA_VALUE));
        }
    };

    static DEVICE float unit() { return 1; }
    static DEVICE float row_scale(const Raw &raw) { return raw.scale * fp8_unit(); }
    static DEVICE Slice open(const Raw &raw) {
        Slice slice = raw.codes.adapted().widened();
        slice.tail = raw.tail;
        return slice;
    }
};

// A lane's four octets are one block of 32, with one scale.
struct Mxfp4 : FormatDefaults {
    using Query = WidenedQuery<Mxfp4>;

    struct Raw {
        uint4 codes;
        uint32_t tail, scale, tail_scale;
    };

    static DEVICE int column(int octet) { return column_in_runs<4>(octet); }
    static DEVICE void load(const Params &p, CacheRow row, Raw &raw) {
        const char *codes = row.in(p.cache.kv), *scales = row.in(p.cache.scale);
        raw.codes = load_global<uint4>(codes + column(0) / 2);
        raw.tail = load_global<uint16_t>(codes + tail_column() / 2);
        raw.scale = load_global<uint8_t>(scales + column(0) / 32);
        raw.tail_scale = load_global<uint8_t>(scales + tail_column() / 32);
    }
    static DEVICE Slice open(const Raw &raw) {
        const Fp4Scaler<bf16> block(e8m0_to_float(raw.scale)), tail(e8m0_to_float(raw.tail_scale));
        return {{block.widen(raw.codes.x), block.widen(raw.codes.y), block.widen(raw.codes.z),
                 block.widen(raw.codes.w)},
                half_of(tail.widen(raw.tail), 0)};
    }
};

} // namespace mla

#endif
