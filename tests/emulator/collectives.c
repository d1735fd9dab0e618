/* The instructions that take something from every lane of a wave. */
#include "tests/emulator/emulator.h"

#include <string.h>

enum { SIDE = 16, MOST_DEPTH = 32, BLOCK = 8 };

typedef float eight_floats __attribute__((vector_size(BLOCK * sizeof(float))));
typedef float widener(uint32_t word, int element);

/* A lane that has left gives junk, which is NaN as a float. */
bool collective_permute(wave_registers *r, uint64_t live) {
    for (int lane = 0; lane < WAVE_LANES; lane++) {
        const uint32_t source = r->b[0][lane] % WAVE_LANES;
        r->results[lane] = live >> source & 1 ? r->a[0][source] : UINT32_MAX;
    }
    return true;
}

bool collective_ballot(wave_registers *r, uint64_t live) {
    uint64_t votes = 0;
    for (int lane = 0; lane < WAVE_LANES; lane++) votes |= (uint64_t)(r->a[0][lane] & 1) << lane;
    for (int lane = 0; lane < WAVE_LANES; lane++) r->results[lane] = votes & live;
    return true;
}

static float widen_f16(uint32_t word, int element) {
    const uint16_t bits = (uint16_t)(word >> 16 * element);
    _Float16 value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_bf16(uint32_t word, int element) {
    const uint32_t bits = word >> 16 * element << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static float widen_fp8(uint32_t word, int element) {
    return emulated.fp8[word >> 8 * element & 0xFF];
}

/* The 16 x 16 products, as AMD's Matrix Instruction Calculator lays them out. With `each` values
 * in a lane's pair of registers:
 *
 *   A[i][k] and B[k][j]   lane 16 * (k / each) + i or j, element k % each
 *   C[i][j] and D[i][j]   lane 16 * (i / 4) + j, register i % 4 */
__attribute__((always_inline)) static inline void
unpack(const uint32_t words[2][WAVE_LANES], int each, widener *widen, float matrix[][SIDE]) {
    for (int k = 0; k < each * WAVE_LANES / SIDE; k++) {
        const uint32_t *lanes = words[k % each / (each / 2)] + SIDE * (k / each);
        for (int n = 0; n < SIDE; n++) matrix[k][n] = widen(lanes[n], k % (each / 2));
    }
}

__attribute__((always_inline)) static inline bool multiply(wave_registers *r, uint64_t live,
                                                           int each, widener *widen) {
    float a[MOST_DEPTH][SIDE], b[MOST_DEPTH][SIDE];
    unpack(r->a, each, widen, a);
    unpack(r->b, each, widen, b);
    for (int quadrant = 0; quadrant < 4; quadrant++) {
        const int i = quadrant / 2 * BLOCK, j = quadrant % 2 * BLOCK;
        eight_floats columns[BLOCK] = {0};
#pragma GCC unroll 1
        for (int k = 0; k < each * WAVE_LANES / SIDE; k++) {
            eight_floats rows;
            memcpy(&rows, &a[k][i], sizeof rows);
            for (int n = 0; n < BLOCK; n++) columns[n] += rows * b[k][j + n];
        }
        for (int n = 0; n < BLOCK; n++) {
            const eight_floats d = columns[n];
            r->sums[SIDE * (i / 4) + j + n] += (four_floats){d[0], d[1], d[2], d[3]};
            r->sums[SIDE * (i / 4 + 1) + j + n] += (four_floats){d[4], d[5], d[6], d[7]};
        }
    }
    return live == UINT64_MAX;
}

bool collective_mfma_f16(wave_registers *r, uint64_t live) {
    return multiply(r, live, 4, widen_f16);
}
bool collective_mfma_bf16(wave_registers *r, uint64_t live) {
    return multiply(r, live, 4, widen_bf16);
}
bool collective_mfma_fp8(wave_registers *r, uint64_t live) {
    return multiply(r, live, 8, widen_fp8);
}
