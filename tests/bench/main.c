/* decoded-bench: checks and times the rows that match, and prints a table or JSON as it goes. */
#include "tests/bench/bench.h"

#include <getopt.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2 };

static const char usage[] =
    "Usage: decoded-bench [PATTERN...] [--json] [--backend NAME] [--check | --list]\n"
    "Checks and times kernels beside their memory floor. A PATTERN is a row's name, a shell\n"
    "pattern or a part of a name. With none, every row runs.\n"
    "\n"
    "  --json          print a list of {name, us, floor_us, target_us, error, device}\n"
    "  --backend NAME  auto (default), cuda, hip or cpu\n"
    "  --check         check the results and time nothing\n"
    "  --list          print the rows' names\n"
    "\n"
    "The exit status is 1 if a row could not run or was wrong. A missed target is only shown.\n";

typedef struct settings {
    const char *backend;
    int json, check, list;
    char **patterns;
    int pattern_count;
} settings;

/* A figure that was not measured is NaN. */
typedef struct result {
    double us, floor_us, target_us, error;
    dcd_error failure;
} result;

static bool selected(const settings *wanted, const bench_row *row) {
    for (int i = 0; i < wanted->pattern_count; i++)
        if (bench_row_matches(row, wanted->patterns[i])) return true;
    return wanted->pattern_count == 0;
}

static bool matches_any_row(const char *pattern) {
    for (int i = 0; bench_row_at(i); i++)
        if (bench_row_matches(bench_row_at(i), pattern)) return true;
    return false;
}

static dcd_code measure(bench *session, const bench_row *row, bool timed, result *found) {
    dcd_error *error = &found->failure;
    TRY(bench_load(session, row, error));
    TRY(bench_plan(session, error));
    TRY(bench_check(session, bench_launch, 0, &found->error, error));
    if (!timed) return DCD_OK;
    TRY(bench_time(session, bench_launch, &found->us, error));
    return bench_floor(session, &found->floor_us, &found->target_us, error);
}

static void print_json(const char *name, const char *device, const result *found, bool first) {
    /* json_real gives NULL for NaN, which "o?" makes null. */
    json_t *object =
        json_pack("{s:s, s:o?, s:o?, s:o?, s:o?, s:s, s:s*}", "name", name, "us",
                  json_real(found->us), "floor_us", json_real(found->floor_us), "target_us",
                  json_real(found->target_us), "error", json_real(found->error), "device", device,
                  "failure", found->failure.code == DCD_OK ? NULL : found->failure.message);
    printf("%s\n  ", first ? "" : ",");
    json_dumpf(object, stdout, JSON_REAL_PRECISION(5));
    json_decref(object);
}

static void print_line(const char *name, const result *found) {
    printf("%-28s", name);
    if (found->failure.code != DCD_OK)
        printf(" FAILED: %s\n", found->failure.message);
    else if (isnan(found->us))
        printf(" %9s %9s %7s %9s %8.1e\n", "-", "-", "-", "-", found->error);
    else
        printf(" %9.2f %9.2f %7.2f %9.2f %8.1e  %s\n", found->us, found->floor_us,
               found->us / found->floor_us, found->target_us, found->error,
               found->us <= found->target_us ? "met" : "missed");
}

static int run_rows(bench *session, const settings *wanted) {
    const char *device = bench_device_name(session);
    if (wanted->json)
        printf("[");
    else
        printf("%s\n%-28s %9s %9s %7s %9s %8s\n", device, "row", "us", "floor", "ratio", "target",
               "error");
    int status = EXIT_SUCCESS;
    bool first = true;
    for (int i = 0; bench_row_at(i); i++) {
        const bench_row *row = bench_row_at(i);
        if (!selected(wanted, row)) continue;
        result found = {.us = NAN, .floor_us = NAN, .target_us = NAN, .error = NAN};
        found.failure.code = measure(session, row, !wanted->check, &found);
        if (found.failure.code != DCD_OK) status = EXIT_FAILURE;
        if (wanted->json)
            print_json(row->name, device, &found, first);
        else
            print_line(row->name, &found);
        fflush(stdout);
        first = false;
    }
    if (wanted->json) printf("\n]\n");
    return status;
}

static void parse_arguments(int argc, char **argv, settings *wanted) {
    const struct option options[] = {
        {"json", no_argument, &wanted->json, 1}, {"check", no_argument, &wanted->check, 1},
        {"list", no_argument, &wanted->list, 1}, {"backend", required_argument, NULL, 'b'},
        {"help", no_argument, NULL, 'h'},        {0},
    };
    for (int option = 0; option != -1; option = getopt_long(argc, argv, "h", options, NULL)) {
        if (option == 'b') wanted->backend = optarg;
        if (option != 'h' && option != '?') continue;
        fputs(usage, option == 'h' ? stdout : stderr);
        exit(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
    }
    wanted->patterns = argv + optind;
    wanted->pattern_count = argc - optind;
    for (int i = optind; i < argc; i++) {
        if (matches_any_row(argv[i])) continue;
        fprintf(stderr, "decoded-bench: no row matches '%s'; --list names them\n", argv[i]);
        exit(EXIT_USAGE);
    }
}

int main(int argc, char **argv) {
    settings wanted = {.backend = "auto"};
    parse_arguments(argc, argv, &wanted);
    if (wanted.list) {
        for (int i = 0; bench_row_at(i); i++)
            if (selected(&wanted, bench_row_at(i))) puts(bench_row_at(i)->name);
        return EXIT_SUCCESS;
    }

    bench *session = NULL;
    dcd_error error;
    if (bench_open(wanted.backend, &session, &error) != DCD_OK) {
        fprintf(stderr, "decoded-bench: %s\n", error.message);
        return EXIT_FAILURE;
    }
    const int status = run_rows(session, &wanted);
    bench_close(session);
    return status;
}
