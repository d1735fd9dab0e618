/* Runs a kernel with one fiber to a lane. A lane runs until it needs the rest of its wave, and a
 * wave until it needs the rest of its block.
 *
 * The order is as hostile as a chip's may be. Each wave runs all the way to its next barrier before
 * another starts, and every other run of a kernel takes blocks, waves and lanes backwards. So what
 * is not ordered by a barrier gives wrong or changing results. Dynamic LDS starts as NaN. */
#include "tests/emulator/emulator.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The odd part spreads the stacks over the sets of the cache. */
enum { STACK_BYTES = (256 << 10) + 7 * 64, SAVED_REGISTERS = 6 };

running_lane emulator_now;

typedef struct wave {
    uint64_t live, at_barrier;
    void *stacks[WAVE_LANES]; /* where each lane stopped */
} wave;

static struct {
    char *stacks;
    void *scheduler;
    bool backwards;
    wave waves[MOST_BLOCK_THREADS / WAVE_LANES];
    /* Of the wave that is running: */
    uint64_t to_run;
    collective *instruction; /* that its lanes wait for */
    bool diverged;
} block;

/* swapcontext would take a system call each time, and there are hundreds of millions. The next lane
 * goes on from an earlier place than this one stopped at, which only a jump can predict. */
void emulator_switch(void **from, void *to) __attribute__((visibility("hidden")));
__asm__(".pushsection .text\n"
        "emulator_switch:\n"
        "push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15\n"
        "mov %rsp, (%rdi); mov %rsi, %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx\n"
        "pop %rax; jmp *%rax\n"
        ".popsection");

static unsigned this_lane(void) { return emulator_now.thread % WAVE_LANES; }
static wave *this_wave(void) { return &block.waves[emulator_now.thread / WAVE_LANES]; }

/* Goes on with the wave's next lane, or after its last with the scheduler. */
static inline void pass_on(void **from) {
    void *to = block.scheduler;
    if (block.to_run) {
        const unsigned lane =
            block.backwards ? 63 - __builtin_clzll(block.to_run) : __builtin_ctzll(block.to_run);
        block.to_run &= ~(1ULL << lane);
        emulator_now.thread += lane - this_lane();
        to = this_wave()->stacks[lane];
    }
    emulator_switch(from, to);
}

void emulator_join(collective *instruction, uint64_t a, uint64_t b) {
    const unsigned lane = this_lane();
    block.diverged |= block.instruction && block.instruction != instruction;
    block.instruction = instruction;
    for (int i = 0; i < 2; i++) {
        emulator_now.registers.a[i][lane] = (uint32_t)(a >> 32 * i);
        emulator_now.registers.b[i][lane] = (uint32_t)(b >> 32 * i);
    }
    pass_on(&this_wave()->stacks[lane]);
}

void emulator_barrier(void) {
    this_wave()->at_barrier |= 1ULL << this_lane();
    pass_on(&this_wave()->stacks[this_lane()]);
}

static void run_lane(void) {
    const kernel_launch *launch = emulator_now.launch;
    launch->signature->call(launch->kernel, launch->arguments);
    this_wave()->live &= ~(1ULL << this_lane());
    pass_on(&this_wave()->stacks[this_lane()]);
}

static bool complain(const char *fault) {
    fprintf(stderr, "emulator: wave %u of block (%u, %u): %s\n", emulator_now.thread / WAVE_LANES,
            emulator_now.block[0], emulator_now.block[1], fault);
    return false;
}

/* To its next barrier, or its end. */
static bool run_wave(unsigned number) {
    wave *w = &block.waves[number];
    emulator_now.thread = number * WAVE_LANES;
    w->at_barrier = 0;
    while (w->live && !w->at_barrier) {
        block.to_run = w->live;
        block.instruction = NULL;
        block.diverged = false;
        pass_on(&block.scheduler);
        if (!block.instruction) break;
        if (block.diverged || w->at_barrier) return complain("lanes wait for different things");
        if (!block.instruction(&emulator_now.registers, w->live))
            return complain("a matrix instruction lacks lanes");
    }
    return true;
}

/* A new stack is as emulator_switch leaves one, with run_lane to return to. */
static void start_lanes(unsigned threads) {
    for (unsigned thread = 0; thread < threads; thread++) {
        wave *w = &block.waves[thread / WAVE_LANES];
        void **top = (void **)(block.stacks + (thread + 1) * (size_t)STACK_BYTES);
        top[-1] = NULL;
        top[-2] = (void *)run_lane;
        w->stacks[thread % WAVE_LANES] = top - 2 - SAVED_REGISTERS;
        w->live = UINT64_MAX >> (WAVE_LANES - 1 - thread % WAVE_LANES);
    }
}

static bool run_block(const kernel_launch *launch) {
    const unsigned waves = (launch->threads + WAVE_LANES - 1) / WAVE_LANES;
    memset(emulator_now.lds, 0xFF, launch->lds_bytes);
    start_lanes(launch->threads);
    for (bool live = true; live;) {
        live = false;
        for (unsigned i = 0; i < waves; i++) {
            const unsigned number = block.backwards ? waves - 1 - i : i;
            if (!run_wave(number)) return false;
            live |= block.waves[number].live != 0;
        }
    }
    return true;
}

static bool run_grid(const kernel_launch *launch) {
    const uint64_t blocks = (uint64_t)launch->blocks[0] * launch->blocks[1];
    for (uint64_t i = 0; i < blocks; i++) {
        const uint64_t number = block.backwards ? blocks - 1 - i : i;
        emulator_now.block[0] = number % launch->blocks[0];
        emulator_now.block[1] = number / launch->blocks[0];
        if (!run_block(launch)) return false;
    }
    return true;
}

bool emulator_run(const kernel_launch *launch) {
    static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&one_at_a_time);
    if (!block.stacks)
        block.stacks = mmap(NULL, MOST_BLOCK_THREADS * (size_t)STACK_BYTES, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    block.backwards = launch->backwards;
    emulator_now = (running_lane){.launch = launch, .lds = malloc(launch->lds_bytes ?: 1)};
    const bool done = block.stacks != MAP_FAILED && emulator_now.lds ? run_grid(launch)
                                                                     : complain("out of memory");
    free(emulator_now.lds);
    pthread_mutex_unlock(&one_at_a_time);
    return done;
}
