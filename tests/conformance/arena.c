/* A bump allocator over address space that is reserved once and touched only where it is used. */
#include "tests/conformance/arena.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define CAPACITY ((int64_t)12 << 30)

enum { GUARD = 2048 }; /* more than a row of any cache */

static void insist(int condition, const char *what) {
    if (condition) return;
    fprintf(stderr, "conformance: out of %s\n", what);
    abort();
}

char *arena_new_image(void) {
    char *image = mmap(NULL, CAPACITY, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    insist(image != MAP_FAILED, "address space");
    return image;
}

void arena_init(arena *a) {
    *a = (arena){arena_new_image(), arena_new_image(), arena_new_image(), arena_new_image(),
                 .size = 0};
}

void arena_reset(arena *a) {
    a->size = 0;
    a->block_count = a->window_count = 0;
}

static void open_window(arena *a, int64_t begin, int64_t end) {
    memset(a->before + begin, POISON, (size_t)(end - begin));
    span *last = a->window_count ? &a->windows[a->window_count - 1] : NULL;
    if (last && last->offset + last->bytes == begin) {
        last->bytes += end - begin;
        return;
    }
    insist(a->window_count < MAX_WINDOWS, "windows");
    a->windows[a->window_count++] = (span){begin, end - begin};
}

static span add_block(arena *a, int64_t bytes, int skew) {
    const span block = {a->size + GUARD + skew, bytes};
    a->size = roundup(block.offset + bytes + GUARD, BLOCK_ALIGNMENT);
    insist(bytes >= 0 && a->size <= CAPACITY && a->block_count < MAX_BLOCKS, "room for tensors");
    return a->blocks[a->block_count++] = block;
}

char *arena_allocate(arena *a, int64_t bytes, int skew) {
    const int64_t begin = a->size;
    const span block = add_block(a, bytes, skew);
    open_window(a, begin, a->size);
    return a->before + block.offset;
}

char *arena_reserve(arena *a, int64_t bytes) {
    const span block = add_block(a, bytes, 0);
    open_window(a, block.offset - GUARD, block.offset);
    open_window(a, block.offset + bytes, a->size);
    return a->before + block.offset;
}

void arena_open(arena *a, const char *start, int64_t bytes) {
    open_window(a, start - a->before - GUARD, start - a->before + bytes + GUARD);
}

void arena_copy(const arena *a, char *to_image, const char *from_image) {
    for (const span *w = a->windows; w < a->windows + a->window_count; w++)
        memcpy(to_image + w->offset, from_image + w->offset, (size_t)w->bytes);
}

const span *arena_block(const arena *a, int64_t offset) {
    for (int i = a->block_count - 1; i >= 0; i--)
        if (a->blocks[i].offset <= offset) return &a->blocks[i];
    return NULL;
}
