#include "kernels/cpu/pages.h"

#include "kernels/cpu/pool.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>

enum { PIECE_BYTES = 2 << 20, MOST_HELPERS = 7 };

typedef struct population {
    char *memory;
    uint64_t size;
    _Atomic uint64_t next;
    atomic_bool failed;
} population;

static void *populate_pieces(void *context) {
    population *p = context;
    for (uint64_t at; !p->failed && (at = atomic_fetch_add(&p->next, PIECE_BYTES)) < p->size;)
        if (madvise(p->memory + at, MIN(p->size - at, PIECE_BYTES), MADV_POPULATE_WRITE) != 0)
            p->failed = true;
    return NULL;
}

bool populate_pages(char *memory, uint64_t size) {
    population p = {.memory = memory, .size = size};
    pthread_t helpers[MOST_HELPERS];
    const uint64_t wanted =
        MIN(MIN((uint64_t)processor_count() - 1, MOST_HELPERS), size / PIECE_BYTES / 2);
    uint64_t started = 0;
    while (started < wanted &&
           start_thread(&helpers[started], "decoded-pages", populate_pieces, &p))
        started++;
    populate_pieces(&p);
    while (started > 0) pthread_join(helpers[--started], NULL);
    return !p.failed;
}
