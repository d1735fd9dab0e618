/* A way to get calls onto a back end: straight through its table, or through a daemon. */
#ifndef DECODED_TESTS_RUNNER_H
#define DECODED_TESTS_RUNNER_H

#include "kernels/backend.h"
#include "tests/conformance/arena.h"

enum { MAX_JOB_CALLS = 64, RACE_VERSIONS = 4, MAX_RACE_ENTRIES = 512 };

/* While the calls run, a thread keeps rewriting this dense index tensor with each version in turn.
 */
typedef struct index_race {
    int tensor;
    int64_t entries;
    int32_t versions[RACE_VERSIONS][MAX_RACE_ENTRIES];
} index_race;

typedef struct job {
    const arena *memory;
    const op_call *calls; /* their tensors point into memory->before */
    int count;
    /* As a graph or a prepared step. It is kept, and replayed for as long as jobs bring the same
     * calls, whatever the tensors then hold. */
    bool recorded;
    char *result;           /* the image that gets the windows' bytes once the calls have run */
    const index_race *race; /* usually NULL */
} job;

typedef struct runner runner;
struct runner {
    /* Uploads, runs the calls in order with no wait between them, and downloads, also after
     * bad_index. DCD_UNSUPPORTED if this runner cannot carry such a job. */
    dcd_code (*run)(runner *self, const job *work, dcd_error *error);
    dcd_code (*close)(runner *self, dcd_error *error);
    const backend *backend; /* these two are NULL where the device is another process's */
    const device_info *device;
};

typedef struct runner_kind {
    const char *name, *help;
} runner_kind;

/* A program links either runner_direct.c, and then needs no library but the back end, or
 * runner_daemon.c. Each defines these two. The list ends with a NULL name. */
extern const runner_kind RUNNER_KINDS[];
/* DCD_NO_DEVICE or DCD_UNSUPPORTED where this machine or build lacks the back end. */
dcd_code open_runner_of_kind(int kind, const char *backend_name, runner **opened, dcd_error *error);

#endif
