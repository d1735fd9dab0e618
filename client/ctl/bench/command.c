/* decodectl bench: the standard rows, or one load described by flags. */
#include "client/ctl/bench/models.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* clang-format off */
enum {
    JSON, SECONDS, PROFILE, MODEL, OP, SHAPE, PATH, CLIENTS, DEPTH, CALLS, PRIORITY, HOST,
    PUBLISHED, BENCH_FLAGS,
};
/* clang-format on */
enum { MAX_CLIENTS = 1024, MAX_SIZE = 1 << 24, MAX_SECONDS = 1000000 };

#define MAX_SIZE_PRODUCT 0x1p33 /* keeps the workloads' own arithmetic within an int */

static const char *flag_name(int index) { return bench_command.flags[index].name; }

static dcd_code read_count(const invocation *given, int index, int most, int *count,
                           dcd_error *error) {
    const char *text = given->flags[index] ? given->flags[index] : "1";
    char *end;
    const long value = strtol(text, &end, 10);
    *count = (int)value;
    if (!*end && value >= 1 && value <= most) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs a whole number from 1 to %d",
                flag_name(index), text, most);
}

/* The first name is the default. */
static dcd_code read_choice(const invocation *given, int index, const char *const *names, int count,
                            int *chosen, dcd_error *error) {
    const char *text = given->flags[index] ? given->flags[index] : names[0];
    for (*chosen = 0; *chosen < count; ++*chosen)
        if (strcmp(text, names[*chosen]) == 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs %s", flag_name(index), text,
                bench_command.flags[index].help);
}

static dcd_code read_shape(const char *text, load *l, dcd_error *error) {
    const char *next = text;
    double product = 1;
    bool good = true;
    for (int i = 0; good && i < MAX_SIZES && l->op->full[i]; i++) {
        char *end;
        if (i > 0 && *next++ != 'x') next = "?";
        const long size = strtol(next, &end, 10);
        good = isdigit((unsigned char)*next) && size >= 1 && size <= MAX_SIZE;
        l->sizes[i] = (int)size;
        product *= (double)size;
        next = end;
    }
    if (!good || *next)
        return fail(error, DCD_BAD_ARGUMENT, "--shape: got '%s', needs %s, each from 1 to %d", text,
                    l->op->size_names, MAX_SIZE);
    if (l->op->op == OP_NVFP4_GEMV && (l->sizes[1] % GEMV_GROUP || l->sizes[2] > GEMV_MAX_TOKENS))
        return fail(error, DCD_BAD_ARGUMENT,
                    "--shape: got '%s', needs K a multiple of %d and at most %d tokens", text,
                    GEMV_GROUP, GEMV_MAX_TOKENS);
    if (product <= MAX_SIZE_PRODUCT) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--shape: %s is too large", text);
}

static dcd_code read_load(const invocation *given, load *l, dcd_error *error) {
    static const path *const paths[] = {&doorbell_path, &call_path, &step_path, &stream_path};
    static const char *const priorities[] = {
        [DCD_PRIORITY_NORMAL] = "normal", [DCD_PRIORITY_LOW] = "low", [DCD_PRIORITY_HIGH] = "high"};
    const char *op_names[DEMO_OPS], *path_names[COUNT_OF(paths)];
    for (int i = 0; i < DEMO_OPS; i++) op_names[i] = op_table[demo_ops[i].op].name;
    for (size_t i = 0; i < COUNT_OF(paths); i++) path_names[i] = paths[i]->name;
    int op, way, priority;
    if (given->count > 0) return fail(error, DCD_BAD_ARGUMENT, "give either rows or --op");
    TRY(read_choice(given, OP, op_names, DEMO_OPS, &op, error));
    TRY(read_choice(given, PATH, path_names, COUNT_OF(paths), &way, error));
    TRY(read_choice(given, PRIORITY, priorities, COUNT_OF(priorities), &priority, error));
    *l = (load){.path = paths[way],
                .op = &demo_ops[op],
                .host_activations = given->flags[HOST] != NULL,
                .weights = given->flags[PUBLISHED] ? SHARED_WEIGHTS : OWN_WEIGHTS,
                .priority = (dcd_priority)priority};
    if (given->flags[PUBLISHED] && op != DEMO_GEMV)
        return fail(error, DCD_BAD_ARGUMENT, "--published is for the weights of nvfp4_gemv");
    if (given->flags[SHAPE]) TRY(read_shape(given->flags[SHAPE], l, error));
    TRY(read_count(given, CLIENTS, MAX_CLIENTS, &l->clients, error));
    TRY(read_count(given, DEPTH, MAX_DEPTH, &l->depth, error));
    return read_count(given, CALLS, MAX_CALLS_AT_ONCE, &l->calls, error);
}

static dcd_code read_seconds(const char *text, double *seconds, dcd_error *error) {
    char *end;
    *seconds = strtod(text ? text : "1", &end);
    if (!*end && *seconds > 0 && *seconds <= MAX_SECONDS) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--seconds: got '%s', needs more than 0, up to %d", text,
                MAX_SECONDS);
}

static dcd_code run_load(const target *daemon, load *l, double seconds, report *r,
                         dcd_error *error) {
    const bool on_cpu = strcmp(daemon->backend, "cpu") == 0;
    if (!l->sizes[0]) memcpy(l->sizes, on_cpu ? l->op->small : l->op->full, sizeof l->sizes);
    result found;
    TRY(measure(daemon, l, NULL, seconds, &found, error));
    report_row(r, daemon, op_table[l->op->op].name, &found);
    return DCD_OK;
}

static dcd_code check_rows(const invocation *given, const model_request *models, dcd_error *error) {
    bool for_models = models->folder != NULL;
    for (int i = 0; i < given->count; i++) for_models |= is_model_pattern(given->arguments[i]);
    if (models->profile && !for_models)
        return fail(error, DCD_BAD_ARGUMENT,
                    "--profile needs rows of a model, such as 'model/*/b1'");
    TRY(check_row_patterns(given->arguments, given->count, error));
    return check_model_patterns(models, error);
}

static dcd_code run_all_rows(const target *daemon, const model_request *asked, report *r,
                             dcd_error *error) {
    if (asked->count > 0 || !asked->folder)
        TRY(run_rows(daemon, asked->patterns, asked->count, asked->seconds, r, error));
    return run_model_rows(daemon, asked, r, error);
}

static dcd_code run_bench(const invocation *given, dcd_error *error) {
    target daemon = {.url = given->url, .options = given->options};
    load custom = {0};
    model_request rows = {given->arguments, given->count, given->flags[MODEL],
                          .profile = given->flags[PROFILE] != NULL};
    TRY(read_seconds(given->flags[SECONDS], &rows.seconds, error));
    for (int i = OP + 1; i < BENCH_FLAGS && !given->flags[OP]; i++)
        if (given->flags[i]) return fail(error, DCD_BAD_ARGUMENT, "--%s needs --op", flag_name(i));
    if (given->flags[OP] && (rows.profile || rows.folder))
        return fail(error, DCD_BAD_ARGUMENT, "--profile and --model do not go with --op");
    TRY(given->flags[OP] ? read_load(given, &custom, error) : check_rows(given, &rows, error));
    TRY(describe_target(&daemon, error));
    report r = {.list = given->flags[JSON] ? json_array() : NULL};
    const dcd_code code = custom.op ? run_load(&daemon, &custom, rows.seconds, &r, error)
                                    : run_all_rows(&daemon, &rows, &r, error);
    report_end(&r);
    return code;
}

static void print_more_help(void) {
    print_rows_help();
    print_model_rows_help();
    puts("\nShapes:");
    for (const demo_op *op = demo_ops; op < demo_ops + DEMO_OPS; op++)
        printf("  %-22s%s\n", op_table[op->op].name, op->size_names);
}

const command bench_command = {
    .name = "bench",
    .usage = "[ROW...]",
    .summary = "Load a running daemon, and measure its latency and throughput",
    .details =
        "Runs the rows below, or those that match the shell patterns, or the load that --op and\n"
        "the flags after it describe. Every client is a process, and checks its result. A run's\n"
        "time is split into queue (arrival to launch), GPU (launch to completion) and transport.\n"
        "The stream rows start a private daemon, and the MPS rows a private MPS server.",
    .most = ANY_NUMBER,
    .flags =
        {
            [JSON] = {"json", NULL, "print a JSON list"},
            [SECONDS] = {"seconds", "S", "how long to measure each row; default 1"},
            [PROFILE] = {"profile", NULL, "show where the time of a model's pass goes, op by op"},
            [MODEL] = {"model", "FOLDER", "time this config.json instead, as model/own/ROW"},
            [OP] = {"op", "NAME", "mla_decode, nvfp4_gemv or gdn_decode"},
            [SHAPE] = {"shape", "SIZES", "as above; default as in decodectl demo"},
            [PATH] = {"path", "NAME", "doorbell (default), call, step or stream"},
            [CLIENTS] = {"clients", "N", "processes; default 1"},
            [DEPTH] = {"depth", "N", "runs that each has in flight; default 1"},
            [CALLS] = {"calls", "N", "calls in one run; default 1"},
            [PRIORITY] = {"priority", "NAME", "low, normal (default) or high"},
            [HOST] = {"host", NULL, "keep activations and indices in pinned host memory"},
            [PUBLISHED] = {"published", NULL, "share one copy of the weights, so that calls merge"},
        },
    .print_more_help = print_more_help,
    .run = run_bench,
};
