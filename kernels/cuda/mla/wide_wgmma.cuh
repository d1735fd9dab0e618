// wgmma as the wide kernel uses it: D (64 x N) += A (64 x 16, in registers) B (16 x N, in shared
// memory), for N of 32 or 64. Each warp of the group holds 16 rows of A and D, laid out as in
// mma.m16n8k16: lane 4 g + t has d[4 j + 2 h + b] = D[g + 8 h][8 j + 2 t + b].
#ifndef DECODED_KERNELS_CUDA_MLA_WIDE_WGMMA_CUH
#define DECODED_KERNELS_CUDA_MLA_WIDE_WGMMA_CUH

#include "kernels/cuda/ptx.cuh"

namespace mla::wide {

constexpr int GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP_SIZE;

// B is stored as 8 x 8 blocks, each 128 contiguous bytes, which needs no swizzle to miss bank
// conflicts. A block's 16-byte lines run along k, or along n.
struct alignas(128) Block {
    uint4 line[8];
};
enum class Lines { ALONG_K, ALONG_N };

// Names the B whose first eight values of k are `blocks[0]`, and whose next eight follow them.
template <int BLOCKS> DEVICE uint64_t describe(const Block (*blocks)[BLOCKS]) {
    constexpr uint64_t K_STRIDE = sizeof *blocks / 16, N_STRIDE = sizeof(Block) / 16;
    const uint32_t low = (shared_address(blocks) & 0x3ffff) / 16 | K_STRIDE << 16;
    return __shfl_sync(ALL_LANES, low, 0) | N_STRIDE << 32; // so that it takes a uniform register
}

// The descriptor of the B that lies `steps` times 16 further along k.
template <int N> DEVICE uint64_t advance(uint64_t descriptor, int steps) {
    return descriptor + steps * 2 * N;
}

#define WGMMA_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define WGMMA_D16(i) WGMMA_D4(i), WGMMA_D4(i + 4), WGMMA_D4(i + 8), WGMMA_D4(i + 12)
#define WGMMA_INPUTS                                                                               \
    "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}),                             \
        "n"(int{LINES == Lines::ALONG_N})
#define WGMMA_N32(type)                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %21, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type                       \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"        \
                 " {%16, %17, %18, %19}, %20, p, 1, 1, %22; }"                                     \
                 : WGMMA_D16(0)                                                                    \
                 : WGMMA_INPUTS)
#define WGMMA_N64(type)                                                                            \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0;"                                          \
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                       \
                 " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16,"    \
                 " %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31},"    \
                 " {%32, %33, %34, %35}, %36, p, 1, 1, %38; }"                                     \
                 : WGMMA_D16(0), WGMMA_D16(16)                                                     \
                 : WGMMA_INPUTS)

// Starts d = a b, or d += a b. Neither `d` nor `a` may be touched until it has been waited for.
template <class Half, Lines LINES, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, bool add = true) {
    static_assert(COUNT == 16 || COUNT == 32);
    if constexpr (COUNT == 16 && IS_BF16<Half>)
        WGMMA_N32("bf16");
    else if constexpr (COUNT == 16)
        WGMMA_N32("f16");
    else if constexpr (IS_BF16<Half>)
        WGMMA_N64("bf16");
    else
        WGMMA_N64("f16");
}

#undef WGMMA_D4
#undef WGMMA_D16
#undef WGMMA_INPUTS
#undef WGMMA_N32
#undef WGMMA_N64

// A batch of wgmma lies between these two. The first orders earlier writes to its registers.
DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once at most the last PENDING batches are unfinished.
template <int PENDING> DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The inverse of load_matrices. Lane l gives the address of line l % 8 of block l / 8.
DEVICE void store_blocks(uint4 *line, const uint4 &words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(line)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

// A named barrier for one warpgroup that also tells whether any of its threads votes yes.
DEVICE bool any_in_group(int barrier, bool vote) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; bar.red.or.pred p, %1, %3, p;"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(barrier), "r"(uint32_t{vote}), "n"(GROUP_THREADS)
                 : "memory");
    return any;
}

} // namespace mla::wide

#endif
