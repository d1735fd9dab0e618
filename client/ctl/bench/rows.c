/* The standard rows. Those that compare life with and without MPS must decide that for the daemon
 * too, so they get a private one. */
#include "client/ctl/bench/models.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define PREFIX "serve/"

typedef enum mps_use { AS_FOUND, WITHOUT_MPS, WITH_MPS } mps_use;

typedef struct row {
    const char *name, *help;
    load load;
    mps_use mps;
    bool flooded;
    bulk_pass *pass; /* in place of the load */
} row;

#define GDN .op = &demo_ops[DEMO_GDN], .sizes = {1}
#define GEMV .op = &demo_ops[DEMO_GEMV], .sizes = {7168, 16384, 1}
#define ONE_CLIENT(way) .path = &(way), .clients = 1, .depth = 1, .calls = 1
#define EIGHT_CLIENTS(way) .path = &(way), .clients = 8, .depth = 1, .calls = 1
#define STREAM .path = &stream_path, .clients = 1, .depth = 4, .calls = 1

/* clang-format off */
static const row rows[] = {
    {"in_process", "gdn_decode of one request, launched and awaited with no daemon",
     .load = {ONE_CLIENT(direct_path), GDN}},
    {"nng_echo", "a bare nng round trip", .load = {ONE_CLIENT(echo_path), GDN}},
    {"nng", "that gdn_decode as a plain call", .load = {ONE_CLIENT(call_path), GDN}},
    {"doorbell", "as a step, from a client with no GPU context",
     .load = {ONE_CLIENT(doorbell_path), GDN}},
    {"doorbell_host", "the same, with activations and indices in pinned host memory",
     .load = {ONE_CLIENT(doorbell_path), GDN, .host_activations = true}},
    {"flooded", "doorbell, while another client keeps its queue full of 100 us calls",
     .load = {ONE_CLIENT(doorbell_path), GDN}, .flooded = true},
    {"layers", "12 linear-attention layers of Qwen3-Next for one token, as one step",
     .load = {ONE_CLIENT(chain_path), GDN}},
    {"kernel_rate", "nvfp4_gemv of 7168x16384, back to back with no daemon",
     .load = {.path = &direct_path, .clients = 1, .depth = 1, .calls = 64, GEMV}},
    {"unmerged8", "that nvfp4_gemv on published weights from 8 clients, none merged",
     .load = {EIGHT_CLIENTS(doorbell_path), GEMV, .weights = UNMERGED_WEIGHTS}},
    {"merged8", "the same, merged",
     .load = {EIGHT_CLIENTS(doorbell_path), GEMV, .weights = SHARED_WEIGHTS}},
    {"bulk_socket", "256 MiB through a bare unix socket", .pass = bulk_socket},
    {"bulk_write", "the same into a device buffer", .pass = bulk_write},
    {"bulk_read", "and out of it", .pass = bulk_read},
    {"bulk_file", "reading a cached checkpoint of 256 MiB", .pass = bulk_file},
    {"bulk_load", "loading and publishing it", .pass = bulk_load},
    {"contexts8", "from 8 processes with a GPU context and weights each, and no daemon",
     .load = {EIGHT_CLIENTS(direct_path), GEMV}, .mps = WITHOUT_MPS},
    {"stream_no_mps", "stream, without MPS", .load = {STREAM, GDN}, .mps = WITHOUT_MPS},
    {"stream", "the gdn_decode step in stream order between a client's kernels, under MPS",
     .load = {STREAM, GDN}, .mps = WITH_MPS},
    {"contexts8_mps", "contexts8, under MPS",
     .load = {EIGHT_CLIENTS(direct_path), GEMV}, .mps = WITH_MPS},
};
/* clang-format on */

/* A call takes 100 us on an H100, and the depth is the default --queue-depth. */
static const load flood = {.path = &call_path,
                           .op = &demo_ops[DEMO_GDN],
                           .sizes = {68},
                           .clients = 1,
                           .depth = 256,
                           .calls = 1};

void print_rows_help(void) {
    puts("\nRows:");
    for (const row *r = rows; r < rows + COUNT_OF(rows); r++)
        printf("  " PREFIX "%-16s%s\n", r->name, r->help);
}

static bool matches(const row *r, const char *pattern) {
    if (strncmp(pattern, PREFIX, strlen(PREFIX)) == 0) pattern += strlen(PREFIX);
    return fnmatch(pattern, r->name, 0) == 0;
}

dcd_code check_row_patterns(char *const *patterns, int count, dcd_error *error) {
    for (int i = 0; i < count; i++) {
        const row *r = rows;
        while (r < rows + COUNT_OF(rows) && !matches(r, patterns[i])) r++;
        if (r == rows + COUNT_OF(rows) && !is_model_pattern(patterns[i]))
            return fail(error, DCD_BAD_ARGUMENT, "no row matches '%s'; see --help", patterns[i]);
    }
    return DCD_OK;
}

/* The CPU back end is for trying things out, and gets sizes that take it about a millisecond. */
static load fitted(const target *daemon, load l) {
    static const int gemv_sizes[MAX_SIZES] = {256, 1024, 1};
    if (strcmp(daemon->backend, "cpu") != 0) return l;
    if (l.op->op == OP_NVFP4_GEMV)
        memcpy(l.sizes, gemv_sizes, sizeof gemv_sizes);
    else
        l.sizes[0] = 1;
    if (l.depth > 8) l.depth = 8;
    return l;
}

static dcd_code run_row(const target *daemon, const row *r, process **mps, double seconds,
                        result *found, dcd_error *error) {
    if (r->pass) return measure_bulk(daemon, r->pass, seconds, found, error);
    const load measured = fitted(daemon, r->load), background = fitted(daemon, flood);
    const bool on_cuda = strcmp(daemon->backend, "cuda") == 0;
    target used = *daemon;
    process *own = NULL;
    if (r->mps == WITH_MPS && !on_cuda) return fail(error, DCD_UNSUPPORTED, "MPS needs CUDA");
    if (r->mps == WITH_MPS && !*mps) TRY(helper_start(run_mps, &used, mps, error));
    /* The driver does without MPS where it finds no pipes. */
    if (r->mps != AS_FOUND) setenv(MPS_VARIABLE, *mps ? (*mps)->text.text : "/dev/null", 1);
    /* Each has one stream. With the back end's 32 queues each, MPS runs out of them. */
    if (r->mps == WITH_MPS && measured.clients > 1) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    if (r->mps != AS_FOUND && on_cuda && measured.path != &direct_path) {
        TRY(helper_start(run_private_daemon, &used, &own, error));
        used.url = own->text.text;
    }
    const dcd_code code =
        measure(&used, &measured, r->flooded ? &background : NULL, seconds, found, error);
    helper_stop(own);
    return code;
}

dcd_code run_rows(const target *daemon, char *const *patterns, int count, double seconds, report *r,
                  dcd_error *error) {
    process *mps = NULL; /* the table's order lets it stay once it has started */
    dcd_code worst = DCD_OK;
    for (const row *next = rows; next < rows + COUNT_OF(rows); next++) {
        bool wanted = count == 0;
        for (int i = 0; i < count; i++) wanted |= matches(next, patterns[i]);
        if (!wanted) continue;
        char *name = format_text(PREFIX "%s", next->name);
        result found;
        dcd_error cause;
        const dcd_code code = run_row(daemon, next, &mps, seconds, &found, &cause);
        if (code == DCD_OK)
            report_row(r, daemon, name, &found);
        else if (code == DCD_UNSUPPORTED || code == DCD_NO_DEVICE)
            warn("skipped %s: %s", name, cause.message);
        else if (worst == DCD_OK)
            worst = fail(error, code, "%s: %s", name, cause.message);
        else
            warn("%s failed too: %s", name, cause.message);
        free(name);
    }
    helper_stop(mps);
    return worst;
}
