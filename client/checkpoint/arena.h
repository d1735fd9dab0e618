/* Memory that is freed all at once, for the many small things that reading a checkpoint makes. */
#ifndef DECODED_CHECKPOINT_ARENA_H
#define DECODED_CHECKPOINT_ARENA_H

#include "proto/error.h"

#include <string.h>

typedef struct arena {
    struct arena_block *last;
    bool exhausted; /* stays set once an allocation has failed */
} arena;

/* Zeroed, or NULL. */
void *arena_alloc(arena *memory, size_t count, size_t size);
/* Gives "" if memory runs out, so look at arena_check before a result is used for good. */
char *arena_text(arena *memory, const char *format, ...)
    __attribute__((format(printf, 2, 3), returns_nonnull));
dcd_code arena_check(const arena *memory, dcd_error *error);
void arena_free(arena *memory);

/* Points `pointer` at `count` new elements, or returns from the calling function. */
#define ALLOCATE(memory, pointer, count)                                                           \
    do {                                                                                           \
        (pointer) = arena_alloc((memory), (count), sizeof(__typeof__(*(pointer))));                \
        if (!(pointer)) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");                   \
    } while (0)

static inline bool has_prefix(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static inline bool has_suffix(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

/* Whether `word` is one of `words`, which are separated by spaces. */
bool is_one_of(const char *word, const char *words);

#endif
