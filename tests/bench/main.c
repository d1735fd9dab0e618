/* decoded-bench: checks and times the rows that match, and prints a table or JSON as it goes. */
#include "tests/bench/bench.h"
#include "tests/bench/draw.h"

#include <err.h>
#include <getopt.h>
#include <jansson.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { EXIT_USAGE = 2, MOST_DRAWN = 100000 };

static const char usage[] =
    "Usage: decoded-bench [PATTERN...] [--json] [--backend NAME] [--check | --list]\n"
    "                     [--sweep COUNT [--seed SEED]]\n"
    "Checks and times kernels beside their memory floor. A PATTERN is a row's name, a shell\n"
    "pattern or a part of a name. With none, every row runs.\n"
    "\n"
    "  --json          print a list of {name, us, floor_us, target_us, error, device}\n"
    "  --backend NAME  auto (default), cuda, hip or cpu\n"
    "  --check         check the results and time nothing\n"
    "  --list          print the rows' names\n"
    "  --sweep COUNT   draw that many shapes in place of the rows, and print the worst first\n"
    "  --seed SEED     of those shapes; default 1\n"
    "\n"
    "The exit status is 1 if a row could not run or was wrong. A missed target is only shown.\n";

typedef struct settings {
    const char *backend;
    int json, check, list;
    drawn_row *drawn; /* with --sweep */
    int drawn_count;
    char **patterns;
    int pattern_count;
} settings;

/* A figure that was not measured is NaN. */
typedef struct result {
    const char *name;
    double us, floor_us, target_us, error;
    dcd_error failure;
} result;

/* NULL past the end. */
static const bench_row *row_at(const settings *wanted, int index) {
    if (!wanted->drawn) return bench_row_at(index);
    return index < wanted->drawn_count ? &wanted->drawn[index].row : NULL;
}

static bool selected(const settings *wanted, const bench_row *row) {
    for (int i = 0; i < wanted->pattern_count; i++)
        if (bench_row_matches(row, wanted->patterns[i])) return true;
    return wanted->pattern_count == 0;
}

static bool matches_any_row(const settings *wanted, const char *pattern) {
    for (int i = 0; row_at(wanted, i); i++)
        if (bench_row_matches(row_at(wanted, i), pattern)) return true;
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

static void print_json(const char *device, const result *found, bool first) {
    /* json_real gives NULL for NaN, which "o?" makes null. */
    json_t *object =
        json_pack("{s:s, s:o?, s:o?, s:o?, s:o?, s:s, s:s*}", "name", found->name, "us",
                  json_real(found->us), "floor_us", json_real(found->floor_us), "target_us",
                  json_real(found->target_us), "error", json_real(found->error), "device", device,
                  "failure", found->failure.code == DCD_OK ? NULL : found->failure.message);
    printf("%s\n  ", first ? "" : ",");
    json_dumpf(object, stdout, JSON_REAL_PRECISION(5));
    json_decref(object);
}

static void print_line(const result *found) {
    printf("%-40s", found->name);
    if (found->failure.code != DCD_OK)
        printf(" FAILED: %s\n", found->failure.message);
    else if (isnan(found->us))
        printf(" %9s %9s %7s %9s %8.1e\n", "-", "-", "-", "-", found->error);
    else
        printf(" %9.2f %9.2f %7.2f %9.2f %8.1e  %s\n", found->us, found->floor_us,
               found->us / found->floor_us, found->target_us, found->error,
               found->us <= found->target_us ? "met" : "missed");
}

static void print_result(const settings *wanted, const char *device, const result *found,
                         bool first) {
    if (wanted->json)
        print_json(device, found, first);
    else
        print_line(found);
    fflush(stdout);
}

/* By the time over the target, which is the floor with an allowance for a launch. */
static double badness(const result *found) {
    return found->failure.code != DCD_OK ? INFINITY : fmax(found->us / found->target_us, 0);
}

static int worst_first(const void *left, const void *right) {
    return (badness(left) < badness(right)) - (badness(left) > badness(right));
}

static int run_rows(bench *session, const settings *wanted) {
    const char *device = bench_device_name(session);
    result *held = calloc(wanted->drawn_count + 1, sizeof *held);
    if (!held) err(EXIT_FAILURE, NULL);
    if (wanted->json)
        printf("[");
    else
        printf("%s\n%-40s %9s %9s %7s %9s %8s\n", device, "row", "us", "floor", "ratio", "target",
               "error");
    int status = EXIT_SUCCESS, count = 0;
    for (int i = 0; row_at(wanted, i); i++) {
        const bench_row *row = row_at(wanted, i);
        if (!selected(wanted, row)) continue;
        result found = {row->name, .us = NAN, .floor_us = NAN, .target_us = NAN, .error = NAN};
        found.failure.code = measure(session, row, !wanted->check, &found);
        if (found.failure.code != DCD_OK) status = EXIT_FAILURE;
        if (wanted->drawn)
            held[count] = found;
        else
            print_result(wanted, device, &found, count == 0);
        count++;
    }
    if (wanted->drawn) qsort(held, count, sizeof *held, worst_first);
    for (int i = 0; wanted->drawn && i < count; i++) print_result(wanted, device, &held[i], i == 0);
    free(held);
    if (wanted->json) printf("\n]\n");
    return status;
}

static uint32_t whole_number(const char *option, const char *text, uint32_t most) {
    char *end;
    const unsigned long value = strtoul(text, &end, 10);
    if (*end || value < 1 || value > most)
        errx(EXIT_USAGE, "%s: got '%s', needs a whole number from 1 to %u", option, text, most);
    return (uint32_t)value;
}

static void draw_rows(settings *wanted, uint32_t seed) {
    wanted->drawn = calloc(wanted->drawn_count, sizeof *wanted->drawn);
    if (!wanted->drawn) err(EXIT_FAILURE, NULL);
    for (int i = 0; i < wanted->drawn_count; i++) draw_row(seed, i, &wanted->drawn[i]);
}

static void parse_arguments(int argc, char **argv, settings *wanted) {
    const struct option options[] = {
        {"json", no_argument, &wanted->json, 1}, {"check", no_argument, &wanted->check, 1},
        {"list", no_argument, &wanted->list, 1}, {"backend", required_argument, NULL, 'b'},
        {"sweep", required_argument, NULL, 'n'}, {"seed", required_argument, NULL, 's'},
        {"help", no_argument, NULL, 'h'},        {0},
    };
    uint32_t seed = 1;
    for (int option = 0; option != -1; option = getopt_long(argc, argv, "h", options, NULL)) {
        if (option == 'b') wanted->backend = optarg;
        if (option == 'n') wanted->drawn_count = (int)whole_number("--sweep", optarg, MOST_DRAWN);
        if (option == 's') seed = whole_number("--seed", optarg, UINT32_MAX);
        if (option != 'h' && option != '?') continue;
        fputs(usage, option == 'h' ? stdout : stderr);
        exit(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
    }
    if (wanted->drawn_count) draw_rows(wanted, seed);
    wanted->patterns = argv + optind;
    wanted->pattern_count = argc - optind;
    for (int i = optind; i < argc; i++) {
        if (matches_any_row(wanted, argv[i])) continue;
        fprintf(stderr, "decoded-bench: no row matches '%s'; --list names them\n", argv[i]);
        exit(EXIT_USAGE);
    }
}

int main(int argc, char **argv) {
    static settings wanted = {.backend = "auto"};
    parse_arguments(argc, argv, &wanted);
    if (wanted.list) {
        for (int i = 0; row_at(&wanted, i); i++)
            if (selected(&wanted, row_at(&wanted, i))) puts(row_at(&wanted, i)->name);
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
