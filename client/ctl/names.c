/* decodectl ls and rm: the published names. */
#include "client/ctl/command.h"
#include "proto/layout.h"

#include <stdlib.h>
#include <string.h>

enum { LS_JSON };
enum { RM_PREFIX };

/* Names that one message is sure to hold. */
enum { REMOVED_AT_ONCE = 4096 };

static int print_row(const dcd_entry *entry, void *context) {
    (void)context;
    printf("%-5s %-22s %10s  ", dcd_dtype_name(entry->layout.dtype),
           dims_to_text(entry->layout.ndim, entry->layout.shape).text,
           size_to_text(entry->bytes).text);
    print_safely(stdout, entry->name);
    return putchar('\n') == EOF;
}

static int print_object(const dcd_entry *entry, void *context) {
    bool *first = context;
    json_t *shape = json_array();
    for (int axis = 0; axis < entry->layout.ndim; axis++)
        json_array_append_new(shape, json_integer(entry->layout.shape[axis]));
    json_t *object = json_pack("{ss ss so sI sI}", "name", entry->name, "dtype",
                               dcd_dtype_name(entry->layout.dtype), "shape", shape, "bytes",
                               (json_int_t)entry->bytes, "uid", (json_int_t)entry->uid);
    fputs(*first ? "" : ",\n ", stdout);
    *first = false;
    const int status = json_dumpf(object, stdout, 0);
    json_decref(object);
    return status;
}

static dcd_code run_ls(const invocation *given, dcd_client *client, dcd_error *error) {
    const char *prefix = given->count ? given->arguments[0] : NULL;
    if (!given->flags[LS_JSON]) return dcd_list(client, prefix, print_row, NULL, error);
    bool first = true;
    putchar('[');
    TRY(dcd_list(client, prefix, print_object, &first, error));
    puts("]");
    return DCD_OK;
}

const command ls_command = {
    .name = "ls",
    .usage = "[PREFIX]",
    .summary = "List the published tensors",
    .most = 1,
    .flags = {[LS_JSON] = {"json", NULL, "print a JSON list"}},
    .run_connected = run_ls,
};

typedef struct name_list {
    char **names;
    size_t count, capacity;
} name_list;

static void add_name(name_list *list, const char *name) {
    if (list->count == list->capacity) {
        list->capacity = list->capacity * 2 + 16;
        list->names = reallocate(list->names, list->capacity, sizeof *list->names);
    }
    list->names[list->count++] = format_text("%s", name);
}

static int collect(const dcd_entry *entry, void *context) {
    add_name(context, entry->name);
    return 0;
}

/* A word is a tensor's name, a layer's, or both. */
static dcd_code expand(dcd_client *client, const char *word, bool is_prefix, name_list *list,
                       dcd_error *error) {
    const size_t before = list->count;
    dcd_tensor tensor;
    dcd_code code = is_prefix ? DCD_NOT_FOUND : dcd_lookup(client, word, &tensor, error);
    if (code != DCD_OK && code != DCD_NOT_FOUND) return code;
    if (code == DCD_OK) add_name(list, word);
    char *prefix = format_text(is_prefix ? "%s" : "%s:", word);
    code = dcd_list(client, prefix, collect, list, error);
    free(prefix);
    if (code != DCD_OK || list->count > before) return code;
    return fail(error, DCD_NOT_FOUND, "nothing is published %s '%s'", is_prefix ? "under" : "as",
                word);
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void drop_repeats(name_list *list) {
    if (list->count < 2) return;
    qsort(list->names, list->count, sizeof *list->names, by_name);
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++) {
        char *name = list->names[i];
        if (strcmp(name, list->names[kept - 1]) == 0)
            free(name);
        else
            list->names[kept++] = name;
    }
    list->count = kept;
}

static dcd_code run_rm(const invocation *given, dcd_client *client, dcd_error *error) {
    name_list list = {0};
    dcd_code code = DCD_OK;
    for (int i = 0; i < given->count && code == DCD_OK; i++)
        code = expand(client, given->arguments[i], given->flags[RM_PREFIX] != NULL, &list, error);
    drop_repeats(&list);
    for (size_t done = 0; done < list.count && code == DCD_OK; done += REMOVED_AT_ONCE) {
        const size_t left = list.count - done;
        code = dcd_remove(client, (const char *const *)list.names + done,
                          left < REMOVED_AT_ONCE ? left : REMOVED_AT_ONCE, error);
    }
    for (size_t i = 0; i < list.count; i++) free(list.names[i]);
    free(list.names);
    return code;
}

const command rm_command = {
    .name = "rm",
    .usage = "NAME...",
    .summary = "Remove published tensors or layers",
    .details = "If a name is unknown, nothing is removed. Memory goes with its last name, once no\n"
               "prepared step uses it.",
    .least = 1,
    .most = ANY_NUMBER,
    .flags = {[RM_PREFIX] = {"prefix", NULL, "remove every name that starts with a NAME"}},
    .run_connected = run_rm,
};
