/* The rows for whole models. Each model is added with random weights, timed and removed. */
#include "client/ctl/bench/models.h"

#include <decoded/checkpoint.h>
#include <decoded/models.h>
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "model/"

enum { PROMPT = 1024, POOL_TOKENS = 96 << 10, POOL_SEQUENCES = 72 };
enum { TINY_PROMPT_DIVISOR = 64, COPY_BYTES = 64 << 20 };

/* What a kernel that only reads gets of the rated bandwidth, on an H100 and on an H200. */
#define READ_EFFICIENCY 0.925

/* clang-format off */
static const model_row rows[] = {
    {"b1", "a step of greedy decoding, after a prompt of 1024 tokens", STEP_TIME, 1, PROMPT, .clients = 1},
    {"b8", "the same for 8 sequences", STEP_TIME, 8, PROMPT, .clients = 1},
    {"b32", "and for 32", STEP_TIME, 32, PROMPT, .clients = 1},
    {"prefill", "from such a prompt to its first token", FIRST_TOKEN, 1, PROMPT, .clients = 1},
    {"b1_32k", "b1 after 32,768 tokens", STEP_TIME, 1, 32768, 1, .further = true},
    {"b1_sampled", "b1 with a temperature, top-k, top-p and a penalty",
     STEP_TIME, 1, PROMPT, 1, .further = true, .sampled = true},
    {"b8_processes", "b8 as 8 clients", STEP_TIME, 1, PROMPT, 8, .further = true},
    {"b8_in_turn", "a token for each of 8 sequences that run one after another",
     IN_TURN, 8, PROMPT, 1, .further = true},
    {"b8_longest_gap", "between two steps of b8, while a prompt of 8192 tokens arrives",
     LONGEST_GAP, 8, PROMPT, 2, .further = true, .arriving = 8192},
    {"b1_tcp", "b1 over loopback TCP, to a private daemon",
     STEP_TIME, 1, PROMPT, 1, .further = true, .by_tcp = true},
};
/* clang-format on */

void print_model_rows_help(void) {
    puts("\nRows " PREFIX "NAME/ROW, which run only when asked for, as by '" PREFIX "*':");
    for (const model_row *r = rows; r < rows + COUNT_OF(rows); r++)
        printf("  %-22s%s\n", r->name, r->help);
    puts("Their models; a pattern picks the rows after prefill only for the first and the last:");
    for (const bench_model *m = bench_models; m->name; m++)
        printf("  %s%s\n", m->name, m->tiny ? ", for the CPU, with short prompts" : "");
}

bool is_model_pattern(const char *pattern) { return strncmp(pattern, PREFIX, strlen(PREFIX)) == 0; }

static bool matches(const char *pattern, const bench_model *m, const model_row *row) {
    char *name = format_text(PREFIX "%s/%s", m->name, row->name);
    const bool found = is_model_pattern(pattern) && fnmatch(pattern, name, 0) == 0 &&
                       (!row->further || m->all_rows || ends_with(pattern, row->name));
    free(name);
    return found;
}

static bool is_wanted(const model_request *asked, const target *daemon, const bench_model *m,
                      const model_row *row) {
    const bool on_cpu = strcmp(daemon->backend, "cpu") == 0;
    for (int i = 0; i < asked->count; i++)
        if (matches(asked->patterns[i], m, row) &&
            (!m->tiny || on_cpu || strstr(asked->patterns[i], m->name)))
            return true;
    return asked->count == 0 && asked->folder && !row->further;
}

/* The list ends with no name. */
static const bench_model *models_of(const model_request *asked, bench_model own[2]) {
    if (!asked->folder) return bench_models;
    own[0] = (bench_model){.name = "own", .folder = asked->folder};
    own[1] = (bench_model){0};
    return own;
}

dcd_code check_model_patterns(const model_request *asked, dcd_error *error) {
    bench_model own[2];
    for (int i = 0; i < asked->count; i++) {
        bool found = !is_model_pattern(asked->patterns[i]);
        for (const bench_model *m = models_of(asked, own); m->name; m++)
            for (const model_row *row = rows; row < rows + COUNT_OF(rows); row++)
                found |= matches(asked->patterns[i], m, row);
        if (!found)
            return fail(error, DCD_BAD_ARGUMENT, "no row matches '%s'; see --help",
                        asked->patterns[i]);
    }
    return DCD_OK;
}

/* ---- The process that holds a model ---- */

typedef struct holding {
    const target *daemon;
    const bench_model *model;
    double *rate; /* shared */
} holding;

/* For a device that does not say what its memory is rated for. */
static dcd_code time_copy(dcd_client *client, double *rate, dcd_error *error) {
    dcd_tensor half = {.layout = DCD_LAYOUT(DCD_U8, 1024, COPY_BYTES / 1024)};
    TRY(dcd_alloc(client, DCD_MEMORY_DEVICE, 2 * (uint64_t)COPY_BYTES, &half.buffer, error));
    dcd_call *call = dcd_call_new("copy");
    dcd_set_tensor(call, "src", &half);
    half.offset = COPY_BYTES;
    dcd_set_tensor(call, "dst", &half);
    dcd_code code = DCD_OK;
    for (int i = 0; i < 3 && code == DCD_OK; i++) {
        dcd_request *request;
        code = dcd_submit(client, &call, 1, 0, &request, error);
        if (code == DCD_OK) code = dcd_wait(request, DCD_FOREVER, error);
        if (code == DCD_OK)
            *rate = fmax(*rate, 2e9 * COPY_BYTES / (double)dcd_request_detail(request, DCD_GPU_NS));
        dcd_request_free(request);
    }
    dcd_call_free(call);
    return code == DCD_OK ? dcd_free(client, half.buffer, error) : code;
}

static dcd_code add_from(dcd_client *client, const char *folder, const char *name,
                         dcd_error *error) {
    const dcd_add_options options =
        DCD_ADD_OPTIONS(.name = name, .flags = DCD_ADD_RANDOM, .pool_tokens = POOL_TOKENS,
                        .pool_sequences = POOL_SEQUENCES);
    return dcd_model_add(client, folder, &options, error);
}

static dcd_code add_model(dcd_client *client, const bench_model *m, const char *name,
                          dcd_error *error) {
    if (m->folder) return add_from(client, m->folder, name, error);
    char folder[] = "/tmp/decoded-bench-XXXXXX";
    if (!mkdtemp(folder)) return fail_errno(error, "cannot make a folder in /tmp");
    char *file = format_text("%s/config.json", folder);
    dcd_code code = write_text(file, m->config, error);
    if (code == DCD_OK) code = add_from(client, folder, name, error);
    unlink(file);
    rmdir(folder);
    free(file);
    return code;
}

static dcd_code hold_model(process *self, void *context, dcd_error *error) {
    const holding *h = context;
    char *name = self->text.text;
    dcd_client *client;
    snprintf(name, sizeof self->text.text, "bench-%d", (int)getpid());
    TRY(dcd_connect(h->daemon->url, &h->daemon->options, &client, error));
    *h->rate = READ_EFFICIENCY * (double)dcd_info_number(client, "device.memory_rate");
    dcd_code code = *h->rate > 0 ? DCD_OK : time_copy(client, h->rate, error);
    if (code == DCD_OK) code = add_model(client, h->model, name, error);
    if (code == DCD_OK) {
        helper_hold(self);
        code = dcd_model_remove(client, name, error);
    }
    dcd_close(client);
    return code;
}

/* ---- Running the rows ---- */

typedef struct run {
    const model_request *asked;
    report *report;
    dcd_error failure; /* the first */
} run;

static void note_failure(run *all, const char *name, dcd_code code, const dcd_error *cause) {
    if (all->failure.code == DCD_OK)
        error_format(&all->failure, code, "%s: %s", name, cause->message);
    else
        warn("%s failed too: %s", name, cause->message);
}

static void run_row(run *all, const served_model *served, const bench_model *m,
                    const model_row *row, double rate) {
    char *name = format_text(PREFIX "%s/%s", m->name, row->name);
    model_result found = {.name = name, .passes = 1, .rate = rate};
    dcd_error cause;
    const dcd_code code = measure_model(served, row, &found.us, &found.profile, &cause);
    if (row->measure == FIRST_TOKEN && found.profile)
        found.passes = (double)row->prompt / served->prompt_divisor /
                       (double)number_at(found.profile, "tokens");
    if (code == DCD_OK)
        report_model_row(all->report, served->daemon, &found, all->asked->profile);
    else
        note_failure(all, name, code, &cause);
    json_decref(found.profile);
    free(name);
}

static dcd_code run_on(run *all, const target *daemon, const bench_model *m, bool by_tcp,
                       dcd_error *error) {
    holding h = {daemon, m, share(sizeof(double))};
    process *holder = NULL;
    const dcd_code code = helper_start(hold_model, &h, &holder, error);
    for (const model_row *row = rows; code == DCD_OK && row < rows + COUNT_OF(rows); row++) {
        const served_model served = {daemon, holder->text.text, m->tiny ? TINY_PROMPT_DIVISOR : 1,
                                     all->asked->seconds};
        if (row->by_tcp == by_tcp && is_wanted(all->asked, daemon, m, row))
            run_row(all, &served, m, row, *h.rate);
    }
    helper_stop(holder);
    unshare_memory(h.rate, sizeof(double));
    return code;
}

static dcd_code run_by_tcp(run *all, const target *daemon, const bench_model *m, dcd_error *error) {
    tcp_target remote;
    process *own = NULL;
    TRY(tcp_target_start(daemon, &remote, &own, error));
    const dcd_code code = run_on(all, &remote.target, m, true, error);
    helper_stop(own);
    return code;
}

static dcd_code run_model(run *all, const target *daemon, const bench_model *m, dcd_error *error) {
    bool here = false, by_tcp = false;
    for (const model_row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (is_wanted(all->asked, daemon, m, row)) *(row->by_tcp ? &by_tcp : &here) = true;
    if (!here && !by_tcp) return DCD_OK;
    if (m->config && !m->tiny && strcmp(daemon->backend, "cpu") == 0)
        return fail(error, DCD_NO_DEVICE, "its prompts would take the CPU back end hours");
    if (here) TRY(run_on(all, daemon, m, false, error));
    return by_tcp ? run_by_tcp(all, daemon, m, error) : DCD_OK;
}

dcd_code run_model_rows(const target *daemon, const model_request *asked, report *r,
                        dcd_error *error) {
    run all = {.asked = asked, .report = r};
    bench_model own[2];
    for (const bench_model *m = models_of(asked, own); m->name; m++) {
        dcd_error cause;
        char *name = format_text(PREFIX "%s", m->name);
        const dcd_code code = run_model(&all, daemon, m, &cause);
        if (code == DCD_NO_DEVICE || code == DCD_OUT_OF_MEMORY || code == DCD_LIMIT)
            warn("skipped %s: %s", name, cause.message);
        else if (code != DCD_OK)
            note_failure(&all, name, code, &cause);
        free(name);
    }
    if (all.failure.code != DCD_OK) *error = all.failure;
    return all.failure.code;
}
