/* The memory of one case: all its tensors in one range, with guards between them.
 *
 * The range exists several times on the host, and a runner mirrors it on the device. Only its
 * windows are ever filled, copied or compared, so a tensor of many GiB costs just the parts that a
 * case opens. Every byte of a window starts as 0xFF, which is NaN in each float format. */
#ifndef DECODED_TESTS_ARENA_H
#define DECODED_TESTS_ARENA_H

#include <stdint.h>

enum { POISON = 0xFF, BLOCK_ALIGNMENT = 256, MAX_BLOCKS = 256, MAX_WINDOWS = 64 };

enum { SPARSE_SIZE = 1 << 30 }; /* only an arena with a sparse tensor is larger */

typedef struct span {
    int64_t offset, bytes;
} span;

typedef struct arena {
    char *before;        /* what the case built; its tensors point here */
    char *after, *again; /* what a run left, and what a second run of the same calls left */
    char *claims;        /* for each byte, what the reference says of it */
    int64_t size;
    span blocks[MAX_BLOCKS];   /* one for each allocation, without its guards */
    span windows[MAX_WINDOWS]; /* these may overlap */
    int block_count, window_count;
} arena;

/* These abort on failure, which is a mistake in a case. */
void arena_init(arena *a);
char *arena_new_image(void);
void arena_reset(arena *a);
/* Starts `skew` bytes past a multiple of BLOCK_ALIGNMENT. */
char *arena_allocate(arena *a, int64_t bytes, int skew);
/* Only its guards are windows. */
char *arena_reserve(arena *a, int64_t bytes);
/* Poisons this part of a reserved block and a guard on each side, and makes them a window. */
void arena_open(arena *a, const char *start, int64_t bytes);

void arena_copy(const arena *a, char *to_image, const char *from_image);
/* The block that holds this offset or else the last one before it; NULL if there is none. */
const span *arena_block(const arena *a, int64_t offset);

#endif
