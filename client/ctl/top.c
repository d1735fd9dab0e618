/* decodectl top and clients: tables made of the stats. top shows what changed between two of them.
 */
#include "client/ctl/command.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { CLIENTS_JSON };
enum { TOP_INTERVAL, TOP_COUNT };

static uint64_t errors_of(json_t *usage) {
    const char *code;
    json_t *count;
    uint64_t sum = 0;
    json_object_foreach (value_at(usage, "errors"), code, count)
        sum += (uint64_t)json_integer_value(count);
    return sum;
}

static void print_client(json_t *client) {
    char process[32] = "remote";
    if (json_is_true(value_at(client, "local")))
        snprintf(process, sizeof process, "%" PRIu64 ":%" PRIu64, number_at(client, "uid"),
                 number_at(client, "pid"));
    const char *state = json_is_true(value_at(client, "connected")) ? "connected" : "away";
    if (json_is_true(value_at(client, "closing"))) state = "closing";
    printf("%8" PRIu64 " %-13s %-9s %-8s %10s %7" PRIu64 " %5" PRIu64 " %10" PRIu64 " %7" PRIu64
           "  ",
           number_at(client, "client"), process, state, text_at(client, "priority"),
           size_to_text(number_at(client, "memory_bytes")).text, number_at(client, "buffers"),
           number_at(client, "steps"), number_at(client, "calls"), errors_of(client));
    print_safely(stdout, text_at(client, "name"));
    putchar('\n');
}

static dcd_code run_clients(const invocation *given, dcd_error *error) {
    json_t *stats;
    TRY(fetch_stats(given, &stats, error));
    json_t *clients = value_at(stats, "clients");
    if (given->flags[CLIENTS_JSON]) {
        json_dumpf(clients, stdout, 0);
        putchar('\n');
    } else {
        printf("%8s %-13s %-9s %-8s %10s %7s %5s %10s %7s  NAME\n", "CLIENT", "UID:PID", "STATE",
               "PRIORITY", "MEMORY", "BUFFERS", "STEPS", "CALLS", "ERRORS");
        for (size_t i = 0; i < json_array_size(clients); i++)
            print_client(json_array_get(clients, i));
    }
    json_decref(stats);
    return DCD_OK;
}

const command clients_command = {
    .name = "clients",
    .usage = "",
    .summary = "List the clients and what they hold",
    .flags = {[CLIENTS_JSON] = {"json", NULL, "print a JSON list"}},
    .run = run_clients,
};

/* What an op or a client did between two frames. */
typedef struct activity {
    json_t *usage;
    double calls, errors, bytes, gpu_ns, queue_ns, runs;
} activity;

static double count_of(json_t *usage, const char *histogram) {
    const json_t *buckets = value_at(value_at(usage, histogram), "buckets");
    double sum = 0;
    for (size_t i = 0; i < json_array_size(buckets); i++)
        sum += json_number_value(json_array_get(buckets, i));
    return sum;
}

static double growth(json_t *now, json_t *before, const char *path) {
    return (double)(number_at(now, path) - number_at(before, path));
}

static activity activity_of(json_t *now, json_t *before) {
    return (activity){now,
                      growth(now, before, "calls"),
                      (double)(errors_of(now) - errors_of(before)),
                      growth(now, before, "bytes"),
                      growth(now, before, "gpu_time.sum_ns"),
                      growth(now, before, "queue_time.sum_ns"),
                      count_of(now, "gpu_time") - count_of(before, "gpu_time")};
}

typedef struct screen {
    bool terminal;
    int rows, columns; /* rows that are left */
    double seconds;    /* that the frame covers */
} screen;

__attribute__((format(printf, 2, 3))) static void put_line(screen *s, const char *format, ...) {
    char text[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (s->rows-- <= 0) return;
    size_t end = strnlen(text, (size_t)s->columns);
    while (end > 0 && (text[end] & 0xC0) == 0x80) end--; /* not inside a character */
    text[end] = '\0';
    print_safely(stdout, text);
    fputs(s->terminal ? "\033[K\n" : "\n", stdout);
}

static screen begin_frame(void) {
    struct winsize size = {0};
    screen s = {.terminal = isatty(STDOUT_FILENO), .rows = INT32_MAX, .columns = INT32_MAX};
    if (!s.terminal) return s;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 && size.ws_col > 0) {
        s.rows = size.ws_row - 1;
        s.columns = size.ws_col - 1;
    }
    fputs("\033[H", stdout);
    return s;
}

static void put_heading(screen *s, const char *first, const char *last) {
    put_line(s, "%s", "");
    put_line(s, "%-12s %9s %6s %8s %9s %9s %7s%s", first, "CALLS/S", "GPU%", "GB/S", "QUEUE us",
             "GPU us", "ERRORS", last);
}

static void put_row(screen *s, const char *first, const activity *a, const char *last) {
    const double runs = fmax(a->runs, 1);
    put_line(s, "%-12s %9.0f %6.1f %8.1f %9.1f %9.1f %7.0f%s", first, a->calls / s->seconds,
             a->gpu_ns / s->seconds / 1e7, a->bytes / s->seconds / 1e9, a->queue_ns / runs / 1e3,
             a->gpu_ns / runs / 1e3, a->errors, last);
}

static int busiest_first(const void *left, const void *right) {
    const activity *a = left, *b = right;
    if (a->gpu_ns != b->gpu_ns) return a->gpu_ns < b->gpu_ns ? 1 : -1;
    const uint64_t x = number_at(a->usage, "memory_bytes"), y = number_at(b->usage, "memory_bytes");
    return (x < y) - (x > y);
}

/* Both lists are in the order of the clients' numbers. */
static void put_clients(screen *s, json_t *now, json_t *before) {
    const size_t count = json_array_size(now);
    activity *rows = allocate(count, sizeof *rows);
    for (size_t i = 0, j = 0; i < count; i++) {
        const uint64_t number = number_at(json_array_get(now, i), "client");
        json_t *earlier = json_array_get(before, j);
        while (earlier && number_at(earlier, "client") < number)
            earlier = json_array_get(before, ++j);
        rows[i] = activity_of(json_array_get(now, i),
                              number_at(earlier, "client") == number ? earlier : NULL);
    }
    qsort(rows, count, sizeof *rows, busiest_first);
    put_heading(s, "CLIENT", "     MEMORY  NAME");
    for (const activity *row = rows; row < rows + count; row++) {
        char *number = format_text("%" PRIu64, number_at(row->usage, "client"));
        char *rest =
            format_text(" %10s  %s", size_to_text(number_at(row->usage, "memory_bytes")).text,
                        text_at(row->usage, "name"));
        put_row(s, number, row, rest);
        free(number);
        free(rest);
    }
    free(rows);
}

static double mean_ms(json_t *now, json_t *before, const char *histogram) {
    const double ns = growth(value_at(now, histogram), value_at(before, histogram), "sum_ns");
    return ns / 1e6 / fmax(count_of(now, histogram) - count_of(before, histogram), 1);
}

static double percent_used(json_t *model, const char *used, const char *all) {
    return 100 * (double)number_at(model, used) / fmax((double)number_at(model, all), 1);
}

static void put_models(screen *s, json_t *models, json_t *earlier) {
    if (json_object_size(models) == 0) return;
    put_line(s, "%s", "");
    put_line(s, "%9s %8s %9s %8s %6s %6s %6s %7s  MODEL", "TOKENS/S", "READ/S", "FIRST ms",
             "NEXT ms", "BATCH", "PAGES%", "SLOTS%", "WAITING");
    const char *name;
    json_t *now;
    json_object_foreach (models, name, now) {
        json_t *before = json_object_get(earlier, name);
        if (number_at(before, "passes") > number_at(now, "passes")) before = NULL; /* a new one */
        put_line(s, "%9.0f %8.0f %9.1f %8.2f %6.1f %6.1f %6.1f %7" PRIu64 "  %s",
                 growth(now, before, "tokens_generated") / s->seconds,
                 growth(now, before, "tokens_read") / s->seconds,
                 mean_ms(now, before, "first_token_time"), mean_ms(now, before, "next_token_time"),
                 growth(now, before, "batched") / fmax(growth(now, before, "passes"), 1),
                 percent_used(now, "pages_used", "pages"), percent_used(now, "slots_used", "slots"),
                 number_at(now, "waiting"), name);
    }
}

static void put_frame(screen *s, json_t *now, json_t *before) {
    if (number_at(now, "engine_pid") != number_at(before, "engine_pid")) before = NULL;
    s->seconds = json_number_value(value_at(now, "uptime_s")) -
                 json_number_value(value_at(before, "uptime_s"));
    put_line(s, "%s on %s: %s, engine %" PRIu64 ", %" PRIu64 " restarts, %zu clients",
             text_at(now, "backend"), text_at(now, "device.name"), text_at(now, "state"),
             number_at(now, "engine_pid"), number_at(now, "restarts"),
             json_array_size(value_at(now, "clients")));
    put_line(s, "Memory: %s of %s, %s published; %s on the host. Last %.1f s:",
             size_to_text(number_at(now, "memory.device_bytes")).text,
             size_to_text(number_at(now, "limits.memory_bytes")).text,
             size_to_text(number_at(now, "memory.published_bytes")).text,
             size_to_text(number_at(now, "memory.host_bytes")).text, s->seconds);
    put_models(s, value_at(now, "models"), value_at(before, "models"));
    put_heading(s, "OP", "");
    const char *name;
    json_t *usage;
    json_object_foreach (value_at(now, "ops"), name, usage) {
        const activity a = activity_of(usage, json_object_get(value_at(before, "ops"), name));
        if (number_at(usage, "calls") || errors_of(usage)) put_row(s, name, &a, "");
    }
    put_clients(s, value_at(now, "clients"), value_at(before, "clients"));
}

static dcd_code read_number(const char *name, const char *text, double least, double *value,
                            dcd_error *error) {
    if (!text) return DCD_OK;
    char *end;
    *value = strtod(text, &end);
    if (!*end && *value >= least && *value <= INT32_MAX) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs a number from %g", name, text,
                least);
}

static dcd_code run_top(const invocation *given, dcd_error *error) {
    double interval = 1, frames = INFINITY;
    TRY(read_number("interval", given->flags[TOP_INTERVAL], 0.01, &interval, error));
    TRY(read_number("count", given->flags[TOP_COUNT], 1, &frames, error));
    const struct timespec pause = {(time_t)interval, (long)(fmod(interval, 1) * 1e9)};
    json_t *before = NULL;
    dcd_code code = DCD_OK;
    for (int64_t drawn = 0; (double)drawn < frames && !ferror(stdout); drawn++) {
        json_t *now = NULL;
        if (drawn > 0) nanosleep(&pause, NULL);
        code = fetch_stats(given, &now, error);
        if (code != DCD_OK && drawn == 0) break;
        screen s = begin_frame();
        if (now)
            put_frame(&s, now, before);
        else
            put_line(&s, "Waiting for the daemon: %s", error->message);
        fputs(s.terminal ? "\033[J" : "\n", stdout);
        fflush(stdout);
        json_decref(before);
        before = now;
    }
    json_decref(before);
    return code;
}

const command top_command = {
    .name = "top",
    .usage = "",
    .summary = "Watch the work of each model, op and client",
    .details =
        "The first frame covers the engine's whole life. Times are means. Launches overlap,\n"
        "so GPU% can add up to more than 100. Ctrl-C ends it.",
    .flags = {[TOP_INTERVAL] = {"interval", "SECONDS", "between frames; default 1"},
              [TOP_COUNT] = {"count", "N", "stop after so many frames"}},
    .run = run_top,
};
