/* decodectl ls and rm: the published names. */
#include "client/ctl/command.h"
#include "proto/layout.h"

#include <stdlib.h>

enum { LS_JSON };
enum { RM_PREFIX };

static int print_row(const dcd_entry *entry, void *context) {
    (void)context;
    if (entry->refusal) {
        printf("%-41s", "refused");
        print_safely(stdout, entry->name);
        fputs(": ", stdout);
        print_safely(stdout, entry->refusal);
        if (putchar('\n') == EOF || entry->bytes == 0) return ferror(stdout);
    }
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
    json_t *object = json_pack("{ss ss so sI sI ss*}", "name", entry->name, "dtype",
                               dcd_dtype_name(entry->layout.dtype), "shape", shape, "bytes",
                               (json_int_t)entry->bytes, "uid", (json_int_t)entry->uid, "refused",
                               entry->refusal);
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
static dcd_code expand(dcd_client *client, const char *word, name_list *list, dcd_error *error) {
    const size_t before = list->count;
    char *prefix = format_text("%s:", word);
    const dcd_code code = dcd_list(client, prefix, collect, list, error);
    free(prefix);
    dcd_tensor tensor;
    if (list->count == before || dcd_lookup(client, word, &tensor, NULL) != DCD_NOT_FOUND)
        add_name(list, word);
    return code;
}

static dcd_code run_rm(const invocation *given, dcd_client *client, dcd_error *error) {
    if (given->flags[RM_PREFIX])
        return dcd_remove_prefixes(client, (const char *const *)given->arguments,
                                   (size_t)given->count, error);
    name_list list = {0};
    dcd_code code = DCD_OK;
    for (int i = 0; i < given->count && code == DCD_OK; i++)
        code = expand(client, given->arguments[i], &list, error);
    if (code == DCD_OK)
        code = dcd_remove(client, (const char *const *)list.names, list.count, error);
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
