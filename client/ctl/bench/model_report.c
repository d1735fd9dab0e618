/* A model's row beside its floor, and where the time of one pass goes. */
#include "client/ctl/bench/models.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define FLOPS_A_SECOND 650e12 /* that an H100 sustains on 16-bit products */

/* The calls of one op on one shape, or all of a pass. */
typedef struct group {
    const char *op, *shape;
    double calls, us, bytes, flops, experts, choosing_calls;
} group;

static double field(json_t *call, const char *key) {
    return json_number_value(json_object_get(call, key));
}

static void add_call(group *g, json_t *call) {
    g->calls++;
    g->us += field(call, "ns") / 1e3;
    g->bytes += field(call, "bytes");
    g->flops += field(call, "flops");
    g->experts += field(call, "experts");
    g->choosing_calls += field(call, "experts") > 0;
}

static double floor_us(const group *g, double rate) {
    return 1e6 * fmax(g->bytes / rate, g->flops / FLOPS_A_SECOND);
}

/* In the order of their first calls. `groups` has room for every call. */
static size_t find_groups(json_t *calls, group *groups) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(calls); i++) {
        json_t *call = json_array_get(calls, i);
        const group key = {.op = text_at(call, "op"), .shape = text_at(call, "shape")};
        group *g = groups;
        while (g < groups + count &&
               (strcmp(g->op, key.op) != 0 || strcmp(g->shape, key.shape) != 0))
            g++;
        if (g == groups + count) groups[count++] = key;
        add_call(g, call);
    }
    return count;
}

static void put_number(json_t *row, const char *key, double value) {
    json_object_set_new(row, key, json_real(round(value * 100) / 100));
}

static void put_groups(json_t *row, const group *groups, size_t count, double rate) {
    json_t *list = json_array();
    for (const group *g = groups; g < groups + count; g++) {
        json_t *each =
            json_pack("{sssssi}", "op", g->op, "shape", g->shape, "calls", (int)g->calls);
        put_number(each, "us", g->us);
        put_number(each, "floor_us", floor_us(g, rate));
        put_number(each, "bytes", g->bytes);
        json_array_append_new(list, each);
    }
    json_object_set_new(row, "profile", list);
}

static void print_group(const group *g, const group *all, double rate) {
    const double least = floor_us(g, rate);
    char *name = format_text("    %-12s %-26s", g->op, g->shape);
    print_safely(stdout, name);
    free(name);
    printf("%6.0f %9.1f %5.1f%% %8.2f %8.2f %8.2f %9.1f\n", g->calls, g->us, 100 * g->us / all->us,
           g->us / g->calls, least / g->calls, g->bytes / g->calls / 1e6, g->us - least);
}

static void print_groups(json_t *profile, const group *groups, size_t count, const group *all,
                         double rate) {
    char *title = format_text("a pass of %.0f tokens and %.0f sequences", field(profile, "tokens"),
                              field(profile, "sequences"));
    printf("\n    %-39s%6s %9s %6s %8s %8s %8s %9s\n", title, "calls", "us", "share", "us each",
           "floor", "MB each", "us over");
    free(title);
    for (const group *g = groups; g < groups + count; g++) print_group(g, all, rate);
    print_group(all, all, rate);
    putchar('\n');
}

static void print_row(report *r, const target *daemon, const model_result *found,
                      const group *all) {
    if (r->model_rows++ == 0) {
        print_device(daemon);
        printf("%-46s%11s%11s%9s%9s%9s\n", "", "us", "floor", "x floor", "GB", "experts");
    }
    printf("%-46s%11.1f", found->name, found->us);
    const double least = floor_us(all, found->rate);
    if (found->profile) printf("%11.1f%9.2f%9.2f", least, found->us / least, all->bytes / 1e9);
    if (all->choosing_calls > 0) printf("%9.1f", all->experts / all->choosing_calls);
    putchar('\n');
}

void report_model_row(report *r, const target *daemon, const model_result *found, bool profiled) {
    json_t *calls = json_object_get(found->profile, "calls");
    group all = {.op = "all", .shape = ""};
    group *groups = allocate(json_array_size(calls) + 1, sizeof *groups);
    const size_t count = profiled ? find_groups(calls, groups) : 0;
    for (size_t i = 0; i < json_array_size(calls); i++) add_call(&all, json_array_get(calls, i));
    group whole = all;
    whole.flops *= found->passes;
    if (r->list) {
        json_t *row = json_pack("{ss}", "name", found->name);
        put_number(row, "us", found->us);
        if (found->profile) put_number(row, "floor_us", floor_us(&whole, found->rate));
        if (found->profile) put_number(row, "bytes", all.bytes);
        if (all.choosing_calls > 0) put_number(row, "experts", all.experts / all.choosing_calls);
        json_object_set_new(row, "device", json_string(daemon->device));
        if (count > 0) put_groups(row, groups, count, found->rate);
        json_array_append_new(r->list, row);
    } else {
        print_row(r, daemon, found, &whole);
        if (count > 0) print_groups(found->profile, groups, count, &all, found->rate);
        fflush(stdout);
    }
    free(groups);
}
