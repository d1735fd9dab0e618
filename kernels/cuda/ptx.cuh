// NVIDIA's instructions under plain names, each wrapped once. Shared memory is named by a pointer,
// or by its 32-bit address where a kernel computes those itself.
//
// Where a chip lacks an instruction (target.cuh), its wrapper does the same in another way. Bulk
// copies and clusters have no such way: see parts/copies.cuh, and has_clusters in launch.cuh.
#ifndef DECODED_KERNELS_CUDA_PTX_CUH
#define DECODED_KERNELS_CUDA_PTX_CUH

#include "kernels/cuda/target.cuh"
#include "proto/formats.h"

#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

constexpr int WARP_SIZE = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// ---- Threads ----

// Read anew each time, or the compiler would hold it and all that follows from it in registers.
DEVICE uint32_t this_thread() {
    uint32_t number;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
    __builtin_assume(number < 1024);
    return number;
}

// Exchanges within a converged warp.
template <class T> DEVICE T lane_xor(T value, int mask) {
    return __shfl_xor_sync(ALL_LANES, value, mask);
}
template <class T> DEVICE T lane_read(T value, int lane) {
    return __shfl_sync(ALL_LANES, value, lane);
}
// The lowest `distance` lanes get their own value.
template <class T> DEVICE T lane_below(T value, int distance) {
    return __shfl_up_sync(ALL_LANES, value, distance);
}
DEVICE bool any_lane(bool condition) { return __any_sync(ALL_LANES, condition); }

// True in one lane of a converged warp.
DEVICE bool elect_one() {
    if (!HAS_BULK_COPIES) return threadIdx.x % WARP_SIZE == 0;
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

// Barriers among some of a block's warps. Barrier 0 is the one of __syncthreads.
DEVICE void named_barrier_sync(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Also tells whether any of the threads votes yes.
DEVICE bool named_barrier_any(int barrier, int threads, bool vote) {
    uint32_t any;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p;"
                 "selp.u32 %0, 1, 0, p; }"
                 : "=r"(any)
                 : "r"(barrier), "r"(threads), "r"(uint32_t{vote})
                 : "memory");
    return any;
}

// A warpgroup gives registers back, or takes them. Without HAS_WGMMA all keep what they had.
template <int REGISTERS> DEVICE void shrink_registers() {
    if constexpr (HAS_WGMMA) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS> DEVICE void grow_registers() {
    if constexpr (HAS_WGMMA) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// The compiler works the value out before this point, and moves no later use above it.
template <class T> DEVICE void pin(T *&pointer) { asm volatile("" : "+l"(pointer)); }
DEVICE void pin(uint32_t &value) { asm volatile("" : "+r"(value)); }
DEVICE void pin(float &value) { asm volatile("" : "+f"(value)); }
template <class T, int N> DEVICE void pin(T (&values)[N]) {
#pragma unroll
    for (T &value : values) pin(value);
}

// Parameters stay where they are, in the constant bank.
// NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): they outlive the kernel
template <class T> DEVICE const T &hold_parameters(const T &parameters) { return parameters; }

// ---- Giving up ----

DEVICE uint64_t clock_ns() {
    uint64_t ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns) : : "memory");
    return ns;
}

// Ticks every 4.3 s.
DEVICE uint32_t slow_clock() {
    uint32_t ticks;
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(ticks));
    return ticks;
}

// Ends the kernel with an error, as a trap would, by a store to address 0. The thread runs on until
// that lands, so it must keep away from any result. With a real trap ptxas 13.0 ignores setmaxnreg
// and spills, and with an exit it serialises wgmma.
DEVICE void fail_launch() { asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(uint64_t{0})); }

// A wait that lasts over 12 s is a bug. It fails the launch, and so cannot hang the card.
template <class Condition> DEVICE void spin_until(Condition holds) {
#pragma unroll 1
    for (uint32_t deadline = 0; !holds();) {
        const uint32_t now = slow_clock();
        if (deadline == 0) deadline = now + 4;
        if (now >= deadline) fail_launch();
    }
}

// ---- Dependent launch ----

constexpr bool MAY_START_EARLY = HAS_BULK_COPIES;

// Lets the next kernel of the stream start, if it was launched as `dependent`.
DEVICE void start_next_grid() {
    if (HAS_BULK_COPIES) asm volatile("griddepcontrol.launch_dependents;");
}
// Returns once the previous kernel has ended and its writes are visible. The compiler may move
// __ldg, and loads through `const __restrict__`, above it.
DEVICE void wait_for_previous_grid() {
    if (HAS_BULK_COPIES) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// ---- Clusters ----

// All threads of all blocks arrive, then wait. The arrival orders no memory.
DEVICE void cluster_arrive_relaxed() {
    only_if<HAS_BULK_COPIES>();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
// Both in one, and it orders memory.
DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same shared-memory location in block `rank` of the cluster.
DEVICE uint32_t address_in_block(const void *pointer, int rank) {
    uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

DEVICE void store_in_block(uint32_t address, int value) {
    asm volatile("st.shared::cluster.s32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

// Stores into a block of the cluster, and counts 4 bytes on that block's barrier.
DEVICE void store_async(uint32_t address, float value, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                 :
                 : "r"(address), "f"(value), "r"(barrier));
}

// Likewise 16 bytes.
DEVICE void store_async(uint32_t address, float4 value, uint32_t barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
                 " [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                   "r"(barrier));
}

// Arrives on a barrier of any block of the cluster, and announces bytes. Orders no memory.
DEVICE void arrive_expecting_in_block(uint32_t barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], %1;"
                 :
                 : "r"(barrier), "r"(bytes)
                 : "memory");
}

// ---- mbarrier ----

// In shared memory. A phase ends once all arrivals and all expected bytes have come; the first has
// parity 0.
struct Mbarrier {
    uint64_t word;

    DEVICE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(arrivals)
                     : "memory");
    }
    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }
    // With no branch.
    DEVICE void arrive_if(bool wanted) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
            :
            : "r"(shared_address(this)), "r"(uint32_t{wanted})
            : "memory");
    }
    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :
                     : "r"(shared_address(this)), "r"(bytes)
                     : "memory");
    }
    // Keeps the phase open until this thread's earlier async_copy calls have ended. It is not one
    // of the phase's arrivals.
    DEVICE void await_async_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];"
                     :
                     : "r"(shared_address(this))
                     : "memory");
    }
    // May sleep for a short while.
    DEVICE bool passed(int parity) {
        uint32_t done;
        if (!HAS_BULK_COPIES)
            asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
        else
            asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(shared_address(this)), "r"(parity)
                         : "memory");
        return done;
    }
    DEVICE void wait(int parity) {
        spin_until([&] { return passed(parity); });
    }
    // For a wait that is seldom urgent. Where `passed` never sleeps, it would slow the other warps.
    DEVICE void wait_patiently(int parity) {
        if (HAS_BULK_COPIES) return wait(parity);
        spin_until([&] { return passed(parity) || (__nanosleep(100), false); });
    }
};

// Arrives on a barrier of any block of the cluster.
DEVICE void arrive_in_block(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// After init, before the barrier that shows it to other threads and blocks.
DEVICE void fence_mbarrier_init() {
    if (HAS_BULK_COPIES) asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
// Orders this thread's ordinary shared-memory accesses before later bulk copies and wgmma.
DEVICE void fence_async_proxy() {
    if (HAS_BULK_COPIES) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- Copies from global memory ----

// A cached load that the compiler neither repeats nor moves above wait_for_previous_grid.
template <class T> DEVICE T load_once(const void *pointer) {
    return __ldca(static_cast<const T *>(pointer));
}

// Volatile in effect: the compiler may neither repeat the load nor move it above a wait.
DEVICE int read_once(const int *entry) { return *static_cast<const volatile int *>(entry); }

// For words that another block uses meanwhile. They order no other memory.
DEVICE void store_relaxed(uint64_t *to, uint64_t word) {
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}
DEVICE ulonglong2 load_relaxed(const ulonglong2 *from) {
    ulonglong2 words;
    asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(words.x), "=l"(words.y)
                 : "l"(from)
                 : "memory");
    return words;
}

DEVICE void prefetch_l2(const void *pointer) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

// The address and the size are multiples of 16.
DEVICE void bulk_prefetch_l2(const void *pointer, int bytes) {
    if (!HAS_BULK_COPIES) {
        const char *start = static_cast<const char *>(pointer);
#pragma unroll 1
        for (int at = 0; at < bytes; at += 128) prefetch_l2(start + at);
        return;
    }
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(pointer), "r"(bytes));
}

// The cache policy for data that is read once.
DEVICE uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    __builtin_assume(policy != 0); // see NO_POLICY
    return policy;
}

DEVICE uint64_t evict_normal_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// For tensor copies of lines that several SMs read. With any policy, even the normal one, Hopper
// brings those at some 34 bytes a cycle to an SM, and without at 54 or more.
constexpr uint64_t NO_POLICY = 0;

// SIZE is 4 or 16, and both addresses are multiples of it.
template <int SIZE> DEVICE void async_copy(uint32_t shared, const void *global) {
    if constexpr (SIZE == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global)
                     : "memory");
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global)
                     : "memory");
}
// 16 bytes, as async_copy. Unless `wanted`, it writes zeros and reads nothing.
DEVICE void async_copy_or_zeros(uint32_t shared, uintptr_t global, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
        :
        : "r"(shared), "l"(global), "r"(uint32_t{wanted})
        : "memory");
}
// Likewise 4 bytes.
DEVICE void async_copy_word_or_zeros(uint32_t shared, uintptr_t global, bool wanted) {
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p; }"
        :
        : "r"(shared), "l"(global), "r"(uint32_t{wanted})
        : "memory");
}
// 16 bytes again, and the L2 fetches the whole line.
DEVICE void async_copy_or_zeros(uint32_t shared, uintptr_t global, bool wanted, uint64_t policy) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0;"
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, p, %3; }"
                 :
                 : "r"(shared), "l"(global), "r"(uint32_t{wanted}), "l"(policy)
                 : "memory");
}
// Closes a group of this thread's async_copy calls, which may be empty.
DEVICE void commit_async_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns once at most the last PENDING groups are unfinished.
template <int PENDING> DEVICE void wait_for_async_groups() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
DEVICE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// sm_120 calls a slow routine for a copy that might go to another block. CUDA 12.6 knows no other.
#if __CUDA_ARCH__ >= 1000
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

// Both addresses and the size are multiples of 16. The bytes count on `done`.
DEVICE void bulk_copy(void *shared, const void *global, int bytes, Mbarrier &done) {
    asm volatile("cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes"
                 " [%0], [%1], %2, [%3];"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&done))
                 : "memory");
}
DEVICE void bulk_copy(void *shared, const void *global, int bytes, Mbarrier &done,
                      uint64_t policy) {
    asm volatile("cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;"
                 :
                 : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&done)),
                   "l"(policy)
                 : "memory");
}

// `map` is a CUtensorMap among the kernel's __grid_constant__ parameters.
DEVICE void prefetch_tensor_map(const void *map) {
    if (HAS_BULK_COPIES) asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}
// The box of a map at `corner`, innermost axis first. Its bytes count on `done`.
template <int AXES>
DEVICE void tensor_copy(uint32_t shared, const void *map, const int (&corner)[AXES], Mbarrier &done,
                        uint64_t policy) {
    static_assert(AXES == 3 || AXES == 5);
#define TENSOR_COPY(axes, hint, operands)                                                          \
    asm volatile("cp.async.bulk.tensor." axes "." OWN_SHARED                                       \
                 ".global.mbarrier::complete_tx::bytes" hint " [%0], [%1, {%4, %5, %6" operands    \
                 ";"                                                                               \
                 :                                                                                 \
                 : "r"(shared), "l"(map), "r"(shared_address(&done)), "l"(policy), "r"(corner[0]), \
                   "r"(corner[1]), "r"(corner[2]), "r"(corner[AXES - 2]), "r"(corner[AXES - 1])    \
                 : "memory")
    if (AXES == 3 && policy == NO_POLICY) TENSOR_COPY("3d", "", "}], [%2]");
    if (AXES == 3 && policy != NO_POLICY) TENSOR_COPY("3d", ".L2::cache_hint", "}], [%2], %3");
    if (AXES == 5 && policy == NO_POLICY) TENSOR_COPY("5d", "", ", %7, %8}], [%2]");
    if (AXES == 5 && policy != NO_POLICY)
        TENSOR_COPY("5d", ".L2::cache_hint", ", %7, %8}], [%2], %3");
#undef TENSOR_COPY
}

#undef OWN_SHARED

// With no branch.
DEVICE void store_global_if(bool wanted, float *to, float value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.f32 [%0], %1; }"
                 :
                 : "l"(to), "f"(value), "r"(uint32_t{wanted})
                 : "memory");
}
DEVICE void store_global_if(bool wanted, uint16_t *to, uint16_t value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global.u16 [%0], %1; }"
                 :
                 : "l"(to), "h"(value), "r"(uint32_t{wanted})
                 : "memory");
}

// ---- Shared memory ----

DEVICE void store_shared_16(uint32_t address, uint4 value) {
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w)
                 : "memory");
}

// With no branch.
DEVICE void store_shared_16_if(bool wanted, uint32_t address, float4 value) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.shared.v4.f32 [%0], {%1, %2, %3, %4}; }"
        :
        : "r"(address), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
          "r"(uint32_t{wanted})
        : "memory");
}

DEVICE void store_shared_8_if(bool wanted, uint32_t address, float2 value) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.shared.v2.f32 [%0], {%1, %2}; }"
                 :
                 : "r"(address), "f"(value.x), "f"(value.y), "r"(uint32_t{wanted})
                 : "memory");
}

DEVICE void store_shared_4(uint32_t address, uint32_t value) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE uint32_t load_shared_1(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}
DEVICE uint32_t load_shared_2(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}
DEVICE uint32_t load_shared_4(uint32_t address) {
    uint32_t value;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
    return value;
}
DEVICE uint2 load_shared_8(uint32_t address) {
    uint2 value;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];"
                 : "=r"(value.x), "=r"(value.y)
                 : "r"(address)
                 : "memory");
    return value;
}
DEVICE uint4 load_shared_16(uint32_t address) {
    uint4 value;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
                 : "r"(address)
                 : "memory");
    return value;
}

// With no branch.
DEVICE void load_shared_16_if(bool wanted, uint4 &value, uint32_t address) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
        : "r"(address), "r"(uint32_t{wanted})
        : "memory");
}

// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32_t (&fragment)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
}

// Likewise, but lane 4 g + t gets column g of rows 2 t and 2 t + 1.
DEVICE void load_transposed_matrices(uint32_t (&fragment)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row)
                 : "memory");
}

// Of one 8 x 8 matrix in a warp's registers.
DEVICE uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// The inverse of load_matrices, from sm_90 on.
DEVICE void store_matrices(uint4 *row, const uint4 &words) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(shared_address(row)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
}

// The inverse of load_transposed_matrices, from sm_90 on.
DEVICE void store_transposed_matrices(uint32_t row, const uint32_t (&fragment)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row), "r"(fragment[0]), "r"(fragment[1]), "r"(fragment[2]), "r"(fragment[3])
                 : "memory");
}

// ---- Arithmetic. `Half` is __half or __nv_bfloat16 ----

template <class Half> constexpr bool IS_BF16 = std::is_same_v<Half, __nv_bfloat16>;

// c (16 x 8) += a (16 x 16) b (16 x 8)
template <class Half>
DEVICE void mma_16x8x16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (IS_BF16<Half>)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    else
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
            " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Two values in one word, rounded to nearest even.
template <class Half> DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
    if constexpr (IS_BF16<Half>)
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

template <class Half> DEVICE float2 unpack_pair(uint32_t pair) {
    if constexpr (IS_BF16<Half>)
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
    else
        return __half22float2(*reinterpret_cast<const __half2 *>(&pair));
}

DEVICE uint32_t multiply_f16_pairs(uint32_t a, uint32_t b) {
    uint32_t product;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

template <class Half> DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    const Half2 product =
        __hmul2(*reinterpret_cast<const Half2 *>(&a), *reinterpret_cast<const Half2 *>(&b));
    return *reinterpret_cast<const uint32_t *>(&product);
}

template <class Half> DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
    using Half2 = std::conditional_t<IS_BF16<Half>, __nv_bfloat162, __half2>;
    const Half2 sum =
        __hfma2(*reinterpret_cast<const Half2 *>(&a), *reinterpret_cast<const Half2 *>(&b),
                *reinterpret_cast<const Half2 *>(&c));
    return *reinterpret_cast<const uint32_t *>(&sum);
}

// Four e4m3 values as two pairs, with no conversion instruction: a code's bits become the low
// exponent bits and the top mantissa bits. An f16 is then 2^-8 times the value, and a bf16 2^-120
// times. NaN stands for 480.
constexpr float E4M3_BITS_F16_GAIN = 0x1p8f;
template <class Half> DEVICE uint2 e4m3x4_bits_as(uint32_t codes) {
    constexpr uint32_t SHIFT = IS_BF16<Half> ? 4 : 7, KEEP = 0x80008000 | 0x007f007f << SHIFT;
    uint32_t low, high; // each code with its sign in the byte above
    asm("prmt.b32 %0, %2, 0, 0x9180; prmt.b32 %1, %2, 0, 0xb3a2;"
        : "=&r"(low), "=&r"(high)
        : "r"(codes));
    return {low << SHIFT & KEEP, high << SHIFT & KEEP};
}

// The same at their own values. Times LARGE only 480 overflows, and zero times that is NaN.
template <class Half> DEVICE uint2 e4m3x4_by_bits(uint32_t codes) {
    constexpr uint32_t GAIN = IS_BF16<Half> ? 0x7b807b80 : 0x5c005c00;
    constexpr uint32_t LARGE = IS_BF16<Half> ? 0x7b107b10 : 0x58805880; // 1.125 times 2^119 or 2^7
    const auto restore = [](uint32_t small) {
        const uint32_t pair = multiply_pairs<Half>(small, GAIN);
        return multiply_add_pairs<Half>(multiply_pairs<Half>(pair, LARGE), 0, pair);
    };
    const uint2 small = e4m3x4_bits_as<Half>(codes);
    return {restore(small.x), restore(small.y)};
}

// Four e4m3 values as two f16 pairs, exactly.
DEVICE uint2 e4m3x4_to_f16(uint32_t codes) {
    if (!HAS_E4M3) return e4m3x4_by_bits<__half>(codes);
    uint2 pairs;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
    return pairs;
}

// Rounds to nearest even and saturates; NaN stays NaN.
DEVICE uint16_t pack_e4m3_pair(float low, float high) {
    if (!HAS_E4M3) return float_to_e4m3(low) | float_to_e4m3(high) << 8;
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
    return pair;
}

// The bits of `chosen` where MASK has ones, and of `other` elsewhere, in one instruction.
template <uint32_t MASK> DEVICE uint32_t select_bits(uint32_t chosen, uint32_t other) {
    uint32_t bits;
    asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(chosen), "r"(other), "n"(MASK));
    return bits;
}

// Nibbles i and i + 4 as the f16 pair i, each 2^E2M1_AS_F16_EXPONENT times its value. Exact: e2m1's
// exponent and mantissa become the low exponent bits and the top mantissa bit of an f16, subnormal
// where e2m1 is. One select lines up the signs and magnitudes of two codes in each half of the
// word.
constexpr int E2M1_AS_F16_EXPONENT = -14;
DEVICE uint4 e2m1x8_to_f16(uint32_t codes) {
    constexpr uint32_t SIGNS = 0x80808080, KEEP = 0x8e008e00;
    const uint32_t even = select_bits<SIGNS>(codes << 4, codes << 1);
    const uint32_t odd = select_bits<SIGNS>(codes, codes >> 3);
    return {even << 8 & KEEP, odd << 8 & KEEP, even & KEEP, odd & KEEP};
}

// Likewise as bf16 pairs, each 2^-126 times its value.
DEVICE uint4 e2m1x8_to_bf16(uint32_t codes) {
    constexpr uint32_t SIGNS = 0x88008800, KEEP = 0x81c081c0;
    const uint32_t low = select_bits<SIGNS>(codes << 8, codes << 2);
    const uint32_t high = select_bits<SIGNS>(codes, codes >> 6);
    return {low << 4 & KEEP, low & KEEP, high << 4 & KEEP, high & KEEP};
}

// Nibbles 2 i and 2 i + 1 as the f16 pair i, at their own values.
DEVICE uint4 convert_e2m1x8(uint32_t codes) {
    if (!HAS_E2M1) {
        constexpr uint32_t GAIN = 0x74007400; // 2^-E2M1_AS_F16_EXPONENT
        const uint4 small = e2m1x8_to_f16(codes);
        const auto pair = [](uint32_t even, uint32_t odd, int halves) {
            return multiply_f16_pairs(__byte_perm(even, odd, halves), GAIN);
        };
        return {pair(small.x, small.y, 0x5410), pair(small.z, small.w, 0x5410),
                pair(small.x, small.y, 0x7632), pair(small.z, small.w, 0x7632)};
    }
    uint4 pairs;
    asm("{ .reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
        "cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
        "cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d; }"
        : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
        : "r"(codes));
    return pairs;
}

// Eight 16-bit values, paired as e2m1x8_to_f16 pairs its own.
DEVICE uint4 pair_as_e2m1(uint4 eight) {
    constexpr int LOW_HALVES = 0x5410, HIGH_HALVES = 0x7632;
    return {__byte_perm(eight.x, eight.z, LOW_HALVES), __byte_perm(eight.x, eight.z, HIGH_HALVES),
            __byte_perm(eight.y, eight.w, LOW_HALVES), __byte_perm(eight.y, eight.w, HIGH_HALVES)};
}

DEVICE float fast_reciprocal(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
}

// Flushes subnormal results to zero.
DEVICE float fast_exp2(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

#endif
