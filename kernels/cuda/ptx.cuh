// NVIDIA's instructions for threads, barriers and memory under plain names, each wrapped once.
// arithmetic.cuh has those that compute. Shared memory is named by a pointer, or by its 32-bit
// address where a kernel computes those itself.
//
// Where a chip lacks an instruction (target.cuh), its wrapper does the same in another way. Bulk
// copies and clusters have no such way: see parts/copies.cuh, and has_clusters in launch.cuh.
#ifndef DECODED_KERNELS_CUDA_PTX_CUH
#define DECODED_KERNELS_CUDA_PTX_CUH

#include "kernels/cuda/arithmetic.cuh"

#include <cstdint>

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

#endif
