#include "daemon/model/pool.h"

#include <stdlib.h>

dcd_code units_create(unit_pool *p, int32_t count, dcd_error *error) {
    *p = (unit_pool){count, count, calloc((size_t)count + 1, sizeof *p->holders),
                     calloc((size_t)count + 1, sizeof *p->free)};
    if (!p->holders || !p->free) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a pool");
    for (int32_t i = 0; i < count; i++) p->free[i] = count - 1 - i;
    return DCD_OK;
}

void units_destroy(unit_pool *p) {
    free(p->holders);
    free(p->free);
    *p = (unit_pool){0};
}
