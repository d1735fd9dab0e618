/* decodectl stats: whatever the stats socket reports, as JSON or as an indented outline. */
#include "client/ctl/command.h"

#include <stdlib.h>
#include <string.h>

enum { STATS_JSON };

dcd_code require_stats_url(const invocation *given, dcd_error *error) {
    if (!given->url || given->stats_url) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s has no stats socket beside it; give --stats",
                given->url);
}

json_t *value_at(json_t *object, const char *path) {
    const char *dot = strchr(path, '.');
    if (!dot) return json_object_get(object, path);
    return value_at(json_object_getn(object, path, (size_t)(dot - path)), dot + 1);
}

uint64_t number_at(json_t *object, const char *path) {
    return (uint64_t)json_integer_value(value_at(object, path));
}

const char *text_at(json_t *object, const char *path) {
    const char *text = json_string_value(value_at(object, path));
    return text ? text : "";
}

dcd_code fetch_stats(const invocation *given, json_t **stats, dcd_error *error) {
    TRY(require_stats_url(given, error));
    char *text;
    json_error_t flaw;
    TRY(dcd_stats(given->stats_url, &given->options, &text, error));
    *stats = json_loads(text, JSON_ALLOW_NUL, &flaw);
    dcd_stats_free(text);
    return *stats ? DCD_OK : fail(error, DCD_BAD_MESSAGE, "the stats: %s", flaw.text);
}

static void print_leaf(const char *key, const json_t *value) {
    if (json_is_string(value))
        print_safely(stdout, json_string_value(value));
    else if (json_is_integer(value) && ends_with(key, "bytes"))
        fputs(size_to_text((uint64_t)json_integer_value(value)).text, stdout);
    else
        json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(4));
}

static void print_outline(json_t *object, int indent) {
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        printf("%*s", indent, "");
        print_safely(stdout, key);
        putchar(':');
        const bool is_table = json_is_object(json_array_get(value, 0));
        if (!is_table && json_object_size(value) == 0) {
            putchar(' ');
            print_leaf(key, value);
        }
        putchar('\n');
        print_outline(value, indent + 2);
        for (size_t i = 0; is_table && i < json_array_size(value); i++) {
            printf("%*s-\n", indent + 2, "");
            print_outline(json_array_get(value, i), indent + 4);
        }
    }
}

static dcd_code run_stats(const invocation *given, dcd_error *error) {
    json_t *stats = NULL;
    TRY(fetch_stats(given, &stats, error));
    if (given->flags[STATS_JSON]) {
        json_dumpf(stats, stdout, 0);
        putchar('\n');
    } else {
        print_outline(stats, 0);
    }
    json_decref(stats);
    return DCD_OK;
}

const command stats_command = {
    .name = "stats",
    .usage = "",
    .summary = "Show the daemon's counters, memory and clients",
    .flags = {[STATS_JSON] = {"json", NULL, "print one JSON object"}},
    .run = run_stats,
};
