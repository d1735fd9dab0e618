/* An AMD GPU on the CPU, for tests: a libamdhip64 of our own, under the HIP back end's very source.
 *
 *   runtime.c, memory.c   the HIP calls that decoded makes, with ROCm's quirks
 *   waves.c               runs a kernel, one fiber to a lane
 *   collectives.c         the instructions that a whole wave executes together
 *   language.cuh          what the kernels are compiled against
 *
 * Work runs at once, in the thread that enqueues it, one kernel and one block at a time.
 *
 *   EMULATED_CHIP   gfx942 (the default), gfx950 or any other name
 *   EMULATED_UNITS  its compute units, by default 7
 *   EMULATED_ROCM   HIP's version, such as 6.4.43484 for ROCm 6.4.2; by default 7.1
 *   EMULATED_DRIVER "old" for a kernel driver that cannot export memory */
#ifndef DECODED_TESTS_EMULATOR_H
#define DECODED_TESTS_EMULATOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { WAVE_LANES = 64, MOST_BLOCK_THREADS = 1024, MOST_ARGUMENTS = 8 };

#define ROCM_VERSION(major, minor, patch) (10000000 * (major) + 100000 * (minor) + (patch))

typedef struct emulated_machine {
    const char *chip;
    bool gfx950, old_driver;
    int units, rocm; /* a ROCM_VERSION */
    size_t lds_bytes, memory_bytes;
    float fp8[256]; /* what the chip reads each code as */
    /* If set, what the running lane gets for an index: as if a client changed it meanwhile. */
    int (*index_as_seen)(int value);
} emulated_machine;

extern emulated_machine emulated;

/* Gives `status` back. From ROCm 7, a failure stays the thread's last error until that is read. */
int emulator_fail(int status);

/* ---- Kernels ---- */

typedef struct kernel_signature {
    void (*call)(const void *kernel, void **arguments);
    int count;
    size_t sizes[MOST_ARGUMENTS];
} kernel_signature;

/* What a HIP compiler's start-up code does. */
void emulator_register(const void *kernel, const kernel_signature *signature);

typedef struct kernel_launch {
    const void *kernel;
    const kernel_signature *signature;
    void **arguments;
    unsigned blocks[2], threads;
    bool backwards;
    size_t lds_bytes;
} kernel_launch;

/* False, with the reason on standard error, if the kernel broke a rule. */
bool emulator_run(const kernel_launch *launch);

/* ---- For the lane that is running ---- */

typedef float four_floats __attribute__((vector_size(16)));

/* An instruction's operands: two pairs of registers, and four sums that it adds to. */
typedef struct wave_registers {
    uint32_t a[2][WAVE_LANES], b[2][WAVE_LANES];
    four_floats sums[WAVE_LANES];
    uint64_t results[WAVE_LANES]; /* of the instructions that have no sums */
} wave_registers;

/* `live` has a bit for each lane that has not left the kernel. False if that is too few. */
typedef bool collective(wave_registers *registers, uint64_t live);

collective collective_permute; /* gives `a` of lane `b` */
collective collective_ballot;
collective collective_mfma_f16, collective_mfma_bf16, collective_mfma_fp8;

typedef struct running_lane {
    const kernel_launch *launch;
    unsigned thread, block[2];
    char *lds;
    wave_registers registers; /* of its wave */
} running_lane;

extern running_lane emulator_now;

/* Each returns once the rest of the wave, or of the block, has called it too. */
void emulator_join(collective *instruction, uint64_t a, uint64_t b);
void emulator_barrier(void);

#ifdef __cplusplus
}
#endif
#endif
