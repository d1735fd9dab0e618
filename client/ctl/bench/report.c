/* Results as a table, row by row, or as one JSON list at the end. */
#include "client/ctl/bench/bench.h"

#include <math.h>
#include <stdlib.h>

static void put_us(json_t *row, const char *prefix, const char *name, double us) {
    char *key = format_text("%s%s_us", prefix, name);
    if (!isnan(us)) json_object_set_new(row, key, json_real(round(us * 100) / 100));
    free(key);
}

static json_t *to_json(const char *name, const result *found) {
    static const char *const prefixes[PARTS] = {"", "queue_", "gpu_", "transport_"};
    if (found->gb_per_s > 0)
        return json_pack("{ss sf}", "name", name, "gb_per_s", round(found->gb_per_s * 1000) / 1000);
    json_t *row = json_pack("{ss}", "name", name);
    for (int part = 0; part < PARTS; part++) {
        put_us(row, prefixes[part], "p50", found->parts[part].p50);
        put_us(row, prefixes[part], "p90", found->parts[part].p90);
        put_us(row, prefixes[part], "p99", found->parts[part].p99);
    }
    json_object_set_new(row, "calls_per_s", json_real(round(found->calls_per_s * 10) / 10));
    return row;
}

void print_device(const target *daemon) {
    fputs("Back end ", stdout);
    print_safely(stdout, daemon->backend);
    fputs(", on ", stdout);
    print_safely(stdout, daemon->device);
    puts(". Times are microseconds.\n");
}

static void print_heading(const target *daemon) {
    print_device(daemon);
    printf("%-31s%18s%18s%18s%18s\n%-21s%10s", "", "total", "queue", "GPU", "transport", "",
           "calls/s");
    for (int part = 0; part < PARTS; part++) printf("%9s%9s", "p50", "p99");
    putchar('\n');
}

void report_row(report *r, const target *daemon, const char *name, const result *found) {
    if (r->list) {
        json_array_append_new(r->list, to_json(name, found));
        return;
    }
    if (r->rows++ == 0) print_heading(daemon);
    const bool is_bulk = found->gb_per_s > 0;
    printf(is_bulk ? "%-21s%10.2f GB/s" : "%-21s%10.0f", name,
           is_bulk ? found->gb_per_s : found->calls_per_s);
    for (int part = 0; !is_bulk && part < PARTS && !isnan(found->parts[part].p50); part++)
        printf(" %8.1f %8.1f", found->parts[part].p50, found->parts[part].p99);
    putchar('\n');
    fflush(stdout);
}

void report_end(report *r) {
    if (!r->list) return;
    json_dumpf(r->list, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12));
    putchar('\n');
    json_decref(r->list);
}
