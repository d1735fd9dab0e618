#include "client/checkpoint/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct arena_block {
    struct arena_block *previous;
    max_align_t data[];
} arena_block;

void *arena_alloc(arena *memory, size_t count, size_t size) {
    size_t bytes;
    const bool fits = !__builtin_mul_overflow(count, size, &bytes) && bytes < SIZE_MAX / 2;
    arena_block *block = fits ? calloc(1, sizeof *block + bytes) : NULL;
    if (!block) {
        memory->exhausted = true;
        return NULL;
    }
    block->previous = memory->last;
    memory->last = block;
    return block->data;
}

char *arena_text(arena *memory, const char *format, ...) {
    static char nothing[1];
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = arena_alloc(memory, size, 1);
    if (!text) return nothing;
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

dcd_code arena_check(const arena *memory, dcd_error *error) {
    return memory->exhausted ? fail(error, DCD_OUT_OF_MEMORY, "no host memory") : DCD_OK;
}

void arena_free(arena *memory) {
    for (arena_block *previous; memory->last; memory->last = previous) {
        previous = memory->last->previous;
        free(memory->last);
    }
}

bool is_one_of(const char *word, const char *words) {
    if (!word) return false;
    for (const char *at = words; *at; at += strspn(at, " ")) {
        const size_t length = strcspn(at, " ");
        if (strncmp(at, word, length) == 0 && word[length] == '\0') return true;
        at += length;
    }
    return false;
}
