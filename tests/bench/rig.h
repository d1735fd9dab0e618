/* What the benchmark needs of a device beyond kernels/backend.h: data, a clock and the plain
 * kernels that set the floor. The CPU's rig is linked in. A GPU's is libdecoded_rig_NAME.so, which
 * exports `decoded_rig`. Functions that take a stream run in its order. */
#ifndef DECODED_BENCH_RIG_H
#define DECODED_BENCH_RIG_H

#include "kernels/backend.h"
#include "tests/bench/fill.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RIG_MAX_REPLAYS = 9 };

/* A plain kernel reads the first `read_bytes` at `data` and overwrites the first `written_bytes`,
 * both rounded down to 16. */
typedef struct traffic {
    char *data;
    uint64_t read_bytes, written_bytes;
} traffic;

typedef struct rig {
    bool captures; /* `move` can be captured, so timing is by graph */
    int plain_kernels;
    int replays;             /* timed, after one that warms up */
    int caches_passed;       /* the inputs of a replay are more than this many last-level caches */
    uint64_t rotation_bytes; /* what a replay should move, so that its own cost does not count */

    dcd_code (*open)(const device_info *device, dcd_error *error);
    dcd_code (*fill)(backend_stream *stream, uint32_t *words, uint64_t count, fill_spec spec,
                     uint32_t seed, dcd_error *error);
    dcd_code (*move)(backend_stream *stream, int plain_kernel, traffic bytes, dcd_error *error);
    /* Notes the time as mark 0 to `replays`. */
    dcd_code (*mark)(backend_stream *stream, int mark, dcd_error *error);
    /* Microseconds from a mark to the next, once the stream has passed both. */
    dcd_code (*interval)(int mark, double *us, dcd_error *error);
} rig;

extern const rig cpu_rig;
const rig *decoded_rig(void);

#ifdef __cplusplus
}
#endif
#endif
