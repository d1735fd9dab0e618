/* Runs every case on one back end, by one runner. trial.h tells how to write a case. A GPU fault
 * poisons the process, so after one the program starts itself again at the next case. */
#include "tests/conformance/trial.h"

#include <errno.h>
#include <fnmatch.h>
#include <getopt.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { EXIT_USAGE = 2, EXIT_SKIP = 77, MOST_RESTARTS = 8 };

static const char USAGE[] =
    "Checks a back end against the float64 reference. A PATTERN is a glob that matches the start\n"
    "of a case's name, such as mla_decode or '*/bad_index'. With none, every case runs.\n\n"
    "  --backend NAME     cpu, cuda, hip or auto (the default)\n"
    "  --runner NAME      one of those below; the first is the default\n"
    "  --small            only the cases that are quick enough for a sanitizer or an emulator\n"
    "  --exclude PATTERN  leave these out; may be repeated\n"
    "  --seed NUMBER      other random data\n"
    "  --list             print the names and run nothing\n"
    "  --verbose          a line for every case, with its time and worst row error\n\n"
    "Exits with 0 if all passed, 1 if any failed, and 77 if the back end is not available.\n\n";

static void (*suites[64])(trial *t);
static size_t suite_count;

void add_suite(void (*cases)(trial *t)) {
    if (suite_count == COUNT_OF(suites)) abort();
    suites[suite_count++] = cases;
}

/* Carried over a restart, in the environment. */
typedef struct tally {
    long outcomes[SKIPPED + 1], restarts;
} tally;
static const char TALLY_VARIABLE[] = "DECODED_CONFORMANCE_TALLY";

static struct {
    char **argv;
    const char *backend, *runner;
    char **patterns;
    const char *excluded[16];
    int pattern_count, excluded_count;
    bool small, list, verbose;
    uint64_t seed;
    tally tally;
    long chosen;       /* cases so far, with those from before a restart */
    char current[160]; /* empty between cases */
    double started;
} session = {.backend = "auto"};

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static long finished(void) {
    const long *n = session.tally.outcomes;
    return n[PASSED] + n[FAILED] + n[SKIPPED];
}

static int summarize(void) {
    const long *n = session.tally.outcomes;
    printf("%ld passed, %ld failed, %ld skipped\n", n[PASSED], n[FAILED], n[SKIPPED]);
    return n[FAILED] ? EXIT_FAILURE : n[PASSED] ? EXIT_SUCCESS : EXIT_SKIP;
}

static void restart(void) {
    const long *n = session.tally.outcomes;
    char text[96];
    snprintf(text, sizeof text, "%ld %ld %ld %ld", n[PASSED], n[FAILED], n[SKIPPED],
             session.tally.restarts + 1);
    if (session.tally.restarts < MOST_RESTARTS && setenv(TALLY_VARIABLE, text, 1) == 0)
        execv("/proc/self/exe", session.argv); /* NOLINT(*.NonNullParamChecker): main sets it */
    puts("the device keeps failing: the other cases did not run");
    _exit(summarize());
}

static void read_tally(void) {
    char *text = getenv(TALLY_VARIABLE);
    for (int i = 0; text && i <= SKIPPED; i++) session.tally.outcomes[i] = strtol(text, &text, 10);
    if (text) session.tally.restarts = strtol(text, NULL, 10);
}

static void end_case(trial *t) {
    if (!session.current[0]) return;
    session.tally.outcomes[t->outcome]++;
    if (t->outcome == FAILED) printf("FAIL %s: %s\n", session.current, t->report);
    if (session.verbose && t->outcome == SKIPPED)
        printf("skip %s: %s\n", session.current, t->report);
    if (session.verbose && t->outcome == PASSED)
        printf("ok   %s: %.0f ms, error %.2g\n", session.current,
               1e3 * (seconds() - session.started), t->margin);
    session.current[0] = '\0';
    if (t->error.code == DCD_DEVICE_ERROR && t->runner->backend) restart();
}

static bool matches(const char *pattern, const char *name) {
    char prefix[200];
    snprintf(prefix, sizeof prefix, "%s*", pattern);
    return fnmatch(prefix, name, 0) == 0;
}

static bool is_chosen(case_size size, const char *name) {
    bool chosen = session.pattern_count == 0;
    for (int i = 0; i < session.pattern_count; i++) chosen |= matches(session.patterns[i], name);
    for (int i = 0; i < session.excluded_count; i++) chosen &= !matches(session.excluded[i], name);
    return chosen && (size == SMALL || !session.small);
}

bool begin(trial *t, case_size size, const char *name, ...) {
    end_case(t);
    char text[sizeof session.current];
    va_list arguments;
    va_start(arguments, name);
    vsnprintf(text, sizeof text, name, arguments);
    va_end(arguments);
    if (!is_chosen(size, text) || session.chosen++ < finished()) return false;
    if (session.list) {
        puts(text);
        return false;
    }
    ref_random hash = {session.seed};
    for (const char *c = text; *c; c++) hash.state = ref_bits(&hash) + (uint8_t)*c;
    trial_reset(t, hash.state);
    memcpy(session.current, text, sizeof text);
    session.started = seconds();
    return true;
}

/* So that a crash or a time limit still tells which case it met. */
static void name_the_case(int number) {
    static const char START[] = "\nstopped by a signal in case ";
    const bool written = write(STDOUT_FILENO, START, sizeof START - 1) >= 0 &&
                         write(STDOUT_FILENO, session.current, strlen(session.current)) >= 0 &&
                         write(STDOUT_FILENO, "\n", 1) >= 0;
    (void)written;
    raise(number);
}

static void watch_signals(void) {
    static const int fatal[] = {SIGTERM, SIGINT, SIGABRT, SIGSEGV, SIGBUS};
    const struct sigaction action = {.sa_handler = name_the_case, .sa_flags = (int)SA_RESETHAND};
    for (size_t i = 0; i < COUNT_OF(fatal); i++) {
        struct sigaction old; /* a sanitizer's handler says more than ours */
        if (sigaction(fatal[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(fatal[i], &action, NULL);
    }
}

static int print_usage(FILE *file, int status) {
    fprintf(file, "usage: %s [OPTION]... [PATTERN]...\n%s", program_invocation_short_name, USAGE);
    for (const runner_kind *kind = RUNNER_KINDS; kind->name; kind++)
        fprintf(file, "  %-18s %s\n", kind->name, kind->help);
    return status;
}

static bool parse_arguments(int argc, char **argv) {
    static const struct option options[] = {{"backend", required_argument, NULL, 'b'},
                                            {"runner", required_argument, NULL, 'r'},
                                            {"exclude", required_argument, NULL, 'x'},
                                            {"seed", required_argument, NULL, 'S'},
                                            {"small", no_argument, NULL, 's'},
                                            {"list", no_argument, NULL, 'l'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {"help", no_argument, NULL, 'h'},
                                            {NULL, 0, NULL, 0}};
    for (int letter; (letter = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        char *end = NULL;
        if (letter == 'h') exit(print_usage(stdout, EXIT_SUCCESS));
        if (letter == 'b') session.backend = optarg;
        if (letter == 'r') session.runner = optarg;
        if (letter == 'S') session.seed = strtoull(optarg, &end, 0);
        if (letter == '?' || (end && *end)) return false;
        if (letter == 'x' && session.excluded_count == COUNT_OF(session.excluded)) return false;
        if (letter == 'x') session.excluded[session.excluded_count++] = optarg;
        session.small |= letter == 's';
        session.list |= letter == 'l';
        session.verbose |= letter == 'v';
    }
    session.argv = argv;
    session.patterns = argv + optind;
    session.pattern_count = argc - optind;
    return true;
}

static dcd_code open_runner(runner **opened, dcd_error *error) {
    for (const runner_kind *kind = RUNNER_KINDS; kind->name; kind++)
        if (strcmp(kind->name, session.runner) == 0)
            return open_runner_of_kind((int)(kind - RUNNER_KINDS), session.backend, opened, error);
    return fail(error, DCD_BAD_ARGUMENT, "there is no runner '%s'", session.runner);
}

int main(int argc, char **argv) {
    static trial t;
    setvbuf(stdout, NULL, _IOLBF, 0);
    session.runner = RUNNER_KINDS[0].name;
    if (!parse_arguments(argc, argv)) return print_usage(stderr, EXIT_USAGE);
    read_tally();
    const dcd_code code = session.list ? DCD_OK : open_runner(&t.runner, &t.error);
    if (code != DCD_OK) {
        const bool absent = code == DCD_NO_DEVICE || code == DCD_UNSUPPORTED;
        printf("%s %s: %s\n", absent ? "skipped" : "FAIL", session.backend, t.error.message);
        return absent && finished() == 0 ? EXIT_SKIP : EXIT_FAILURE;
    }
    arena_init(&t.memory);
    watch_signals();
    for (size_t i = 0; i < suite_count; i++) suites[i](&t);
    end_case(&t);
    if (!session.list && t.runner->close(t.runner, &t.error) != DCD_OK) {
        printf("FAIL closing: %s\n", t.error.message);
        session.tally.outcomes[FAILED]++;
    }
    if (session.chosen > 0) return session.list ? EXIT_SUCCESS : summarize();
    fputs("no case has such a name\n", stderr);
    return EXIT_USAGE;
}
