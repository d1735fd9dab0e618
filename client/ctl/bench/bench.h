/* decodectl bench: client processes that repeat one call along some path, and what they measure. */
#ifndef DECODED_CTL_BENCH_BENCH_H
#define DECODED_CTL_BENCH_BENCH_H

#include "client/ctl/bench/process.h"
#include "client/ctl/demo.h"
#include "kernels/backend.h"

enum { MAX_DEPTH = 1024, MAX_CALLS_AT_ONCE = 2048 };

/* The daemon under test. */
typedef struct target {
    const char *url;
    dcd_options options;
    char backend[16], uuid[48], device[128];
} target;

typedef enum weights_use {
    OWN_WEIGHTS,
    SHARED_WEIGHTS,
    /* Published too, but each client has an `alpha` of its own, so no two calls can merge. */
    UNMERGED_WEIGHTS,
} weights_use;

/* What some identical clients do. */
typedef struct load {
    const struct path *path;
    const demo_op *op;
    int sizes[MAX_SIZES];
    int clients;
    int depth; /* runs that each client has in flight */
    int calls; /* in one run */
    bool host_activations;
    weights_use weights;
    dcd_priority priority;
} load;

/* One client, in its own process. */
typedef struct worker {
    const target *target;
    const load *load;
    const scene *scene;
    const char *address; /* the echo's URL, or the start of the published names */
    void *state;         /* the path's */
} worker;

/* The daemon's account of one run; -1 without a daemon. */
typedef struct account {
    int64_t queue_ns, gpu_ns;
} account;

/* A way to make calls. Runs finish in the order that they start, and `slot` is below the depth. */
typedef struct path {
    const char *name;
    bool paced; /* a run starts when the one before ends, whenever it was enqueued */
    dcd_code (*open)(worker *w, dcd_error *error);
    dcd_code (*start)(worker *w, int slot, dcd_error *error);
    dcd_code (*finish)(worker *w, int slot, account *spent, dcd_error *error);
    /* Brings the output into the scene. NULL if nothing is computed. */
    dcd_code (*fetch)(worker *w, dcd_error *error);
    void (*close)(worker *w); /* also after `open` has failed */
} path;

extern const path call_path, step_path, doorbell_path, stream_path; /* served.c */
extern const path direct_path, echo_path;                           /* direct.c */

extern const path chain_path; /* chain.c */

int patience_ms(const worker *w);
account account_of(const dcd_doorbell *doorbell);
/* Opens the daemon's device in this process. */
dcd_code open_same_device(const target *daemon, const backend **api, device_info *device,
                          dcd_error *error);

/* ---- helpers.c ---- */

dcd_code describe_target(target *daemon, dcd_error *error);
/* Bodies for helper_start. The first two take a worker, and the third a target. */
process_body publish_weights, serve_echo, run_private_daemon, run_mps;

/* A private daemon like `like`, reached over loopback TCP with a token. */
typedef struct tcp_target {
    target target;
    char token[33];
} tcp_target;

dcd_code tcp_target_start(const target *like, tcp_target *remote, process **helper,
                          dcd_error *error);
/* A new file that only this user can read. */
dcd_code write_text(const char *file, const char *text, dcd_error *error);
/* The name under which publish_weights put a tensor; the caller frees it. */
char *published_name(const char *address, op_id op, int tensor);
bool is_published(const load *l, int tensor);

#define MPS_VARIABLE "CUDA_MPS_PIPE_DIRECTORY"

/* ---- crew.c ---- */

enum { TOTAL, QUEUE, GPU, TRANSPORT, PARTS };

typedef struct percentiles {
    double p50, p90, p99; /* microseconds; NaN without samples */
} percentiles;

typedef struct result {
    percentiles parts[PARTS]; /* of one run */
    double calls_per_s;
    double gb_per_s; /* of a bulk row, which has nothing else */
} result;

/* Measures `measured`, while `background` (may be NULL) runs too. */
dcd_code measure(const target *daemon, const load *measured, const load *background, double seconds,
                 result *found, dcd_error *error);

/* ---- bulk.c ---- */

typedef struct bulk bulk;
typedef dcd_code bulk_pass(bulk *b, dcd_error *error);
bulk_pass bulk_socket, bulk_write, bulk_read, bulk_file, bulk_load;

dcd_code measure_bulk(const target *daemon, bulk_pass *pass, double seconds, result *found,
                      dcd_error *error);

/* ---- report.c ---- */

typedef struct report {
    json_t *list; /* NULL for a table */
    int rows, model_rows;
} report;

void print_device(const target *daemon);
void report_row(report *r, const target *daemon, const char *name, const result *found);
void report_end(report *r);

/* ---- rows.c ---- */

void print_rows_help(void);
dcd_code check_row_patterns(char *const *patterns, int count, dcd_error *error);
/* The rows whose names match a pattern; all of them without one. Both skip patterns for models. */
dcd_code run_rows(const target *daemon, char *const *patterns, int count, double seconds, report *r,
                  dcd_error *error);

#endif
