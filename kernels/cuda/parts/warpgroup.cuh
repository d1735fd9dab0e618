// A warpgroup and its wgmma: D (64 x N) += A (64 x 16) B (16 x N). B is in shared memory, and A is
// there too or in registers. Each warp holds 16 rows of A and D, laid out as in mma.m16n8k16:
// lane 4 g + t has d[4 j + 2 h + b] = D[g + 8 h][8 j + 2 t + b].
#ifndef DECODED_KERNELS_CUDA_PARTS_WARPGROUP_CUH
#define DECODED_KERNELS_CUDA_PARTS_WARPGROUP_CUH

#include "kernels/cuda/parts/ring.cuh"

constexpr int GROUP_WARPS = 4, GROUP_THREADS = GROUP_WARPS * WARP_SIZE, WARP_ROWS = 16;

// Lane 4 g + t of a warp in its warpgroup.
struct Place {
    int thread = static_cast<int>(this_thread() % GROUP_THREADS);
    int warp = thread / WARP_SIZE, lane = thread % WARP_SIZE;
    int g = lane / 4, t = lane % 4;

    // Its two rows of A and D.
    DEVICE int row(int h) const { return WARP_ROWS * warp + 8 * h + g; }
};

// A named barrier for a warpgroup, or so many THREADS, that also tells whether any votes yes.
template <int THREADS = GROUP_THREADS> DEVICE bool any_in_group(int barrier, bool vote) {
    return named_barrier_any(barrier, THREADS, vote);
}

// Which way an operand's neighbours in shared memory run.
enum class Lines { ALONG_K, ACROSS_K };

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D16(i) D4(i), D4(i + 4), D4(i + 8), D4(i + 12)
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32                                                                                   \
    NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                                   \
    NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"    \
             ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                                  \
    NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"                                            \
             ", %72, %73, %74, %75, %76, %77, %78, %79"                                            \
             ", %80, %81, %82, %83, %84, %85, %86, %87"                                            \
             ", %88, %89, %90, %91, %92, %93, %94, %95"                                            \
             ", %96, %97, %98, %99, %100, %101, %102, %103"                                        \
             ", %104, %105, %106, %107, %108, %109, %110, %111"                                    \
             ", %112, %113, %114, %115, %116, %117, %118, %119"                                    \
             ", %120, %121, %122, %123, %124, %125, %126, %127"
#define D64(i) D16(i), D16(i + 16), D16(i + 32), D16(i + 48)
#define TYPED_WGMMA(type, n, add_name, operands, ...)                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " add_name ", 0;"                                 \
                 "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type operands "; }"    \
                 : __VA_ARGS__, "l"(b), "r"(int{add}), "n"(int{B_LINES == Lines::ACROSS_K}))
#define WGMMA(...)                                                                                 \
    if constexpr (IS_BF16<Half>)                                                                   \
        TYPED_WGMMA("bf16", __VA_ARGS__);                                                          \
    else                                                                                           \
        TYPED_WGMMA("f16", __VA_ARGS__)

// Starts d = a b, or d += a b. Neither `d` nor `a` may be touched until it has been waited for.
template <class Half, Lines B_LINES, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], const uint32_t (&a)[4], uint64_t b, bool add = true) {
    static_assert(COUNT == 8 || COUNT == 16 || COUNT == 32 || COUNT == 64 || COUNT == 128);
    if constexpr (COUNT == 8) {
        WGMMA(16, "%13", " {" NAMES_8 "}, {%8, %9, %10, %11}, %12, p, 1, 1, %14", D4(0), D4(4)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    } else if constexpr (COUNT == 16) {
        WGMMA(32, "%21", " {" NAMES_16 "}, {%16, %17, %18, %19}, %20, p, 1, 1, %22", D16(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    } else if constexpr (COUNT == 128) {
        WGMMA(256, "%133", " {" NAMES_128 "}, {%128, %129, %130, %131}, %132, p, 1, 1, %134",
              D64(0), D64(64)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    } else if constexpr (COUNT == 64) {
        WGMMA(128, "%69", " {" NAMES_64 "}, {%64, %65, %66, %67}, %68, p, 1, 1, %70", D64(0)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    } else {
        WGMMA(64, "%37", " {" NAMES_32 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38", D16(0), D16(16)
              : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
    }
}

template <class Half, Lines A_LINES, Lines B_LINES, int COUNT>
DEVICE void wgmma(float (&d)[COUNT], uint64_t a, uint64_t b, bool add = true) {
    static_assert(COUNT == 8 || COUNT == 32 || COUNT == 64);
    constexpr int TRANSPOSE_A = A_LINES == Lines::ACROSS_K;
    if constexpr (COUNT == 8) {
        WGMMA(16, "%11", " {" NAMES_8 "}, %8, %10, p, 1, 1, %9, %12", D4(0), D4(4)
              : "l"(a), "n"(TRANSPOSE_A));
    } else if constexpr (COUNT == 32) {
        WGMMA(64, "%35", " {" NAMES_32 "}, %32, %34, p, 1, 1, %33, %36", D16(0), D16(16)
              : "l"(a), "n"(TRANSPOSE_A));
    } else {
        WGMMA(128, "%67", " {" NAMES_64 "}, %64, %66, p, 1, 1, %65, %68", D16(0), D16(16), D16(32),
              D16(48)
              : "l"(a), "n"(TRANSPOSE_A));
    }
}

#undef D4
#undef D16
#undef NAMES_8
#undef NAMES_16
#undef NAMES_32
#undef NAMES_64
#undef NAMES_128
#undef D64
#undef TYPED_WGMMA
#undef WGMMA

// A batch of wgmma lies between these two. The first orders earlier writes to its registers.
DEVICE void wgmma_begin() {
    if (HAS_WGMMA) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
    if (HAS_WGMMA) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once at most the last PENDING batches are unfinished.
template <int PENDING> DEVICE void wgmma_wait() {
    if constexpr (HAS_WGMMA)
        asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    else
        fence_async_proxy(); // a bulk copy must not overtake the loads of B
}

#endif
