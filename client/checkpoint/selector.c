#include "client/checkpoint/selector.h"

#include <ctype.h>
#include <fnmatch.h>
#include <regex.h>
#include <stdio.h>

/* Configs and tensors of one checkpoint differ in whether their names have this. */
#define WRAPPER "language_model."

enum { MAX_NAME = 512 };

typedef struct pattern {
    struct pattern *next;
    const char *shell; /* or else `expression` */
    regex_t expression;
    const void *value;
} pattern;

static void unwrap(const char *name, char out[MAX_NAME]) {
    const char *at = strstr(name, WRAPPER);
    snprintf(out, MAX_NAME, "%.*s%s", at ? (int)(at - name) : 0, name,
             at ? at + strlen(WRAPPER) : name);
}

/* Translates to POSIX's syntax. False for what that lacks, such as a look-ahead, and for counted
 * repeats, which can take any amount of memory. */
static bool compile(const char *python, regex_t *expression) {
    char posix[MAX_NAME * 5 + 4];
    if (strlen(python) >= MAX_NAME || strchr(python, '{')) return false;
    char *end = stpcpy(posix, "^(");
    bool in_set = false;
    for (const char *at = python; *at; at++) {
        if (has_prefix(at, "\\d")) {
            end = stpcpy(end, in_set ? "0-9" : "[0-9]");
            at++;
        } else if (has_prefix(at, "\\Z")) {
            *end++ = '$';
            at++;
        } else if (*at == '\\') {
            if (!ispunct((unsigned char)at[1]) || in_set) return false;
            *end++ = *at++;
            *end++ = *at;
        } else if (has_prefix(at, "(?")) {
            if (at[2] != ':') return false;
            *end++ = '(';
            at += 2;
        } else {
            in_set = *at == '[' || (in_set && *at != ']');
            *end++ = *at;
        }
    }
    stpcpy(end, ")");
    return regcomp(expression, posix, REG_EXTENDED | REG_NOSUB) == 0;
}

static bool add_pattern(selector *list, arena *memory, const char *entry, const void *value) {
    pattern *added = arena_alloc(memory, 1, sizeof *added);
    if (!added) return false;
    if (!has_prefix(entry, "re:"))
        added->shell = arena_text(memory, "%s", entry);
    else if (!compile(entry + strlen("re:"), &added->expression))
        return false;
    added->value = value;
    added->next = list->patterns;
    list->patterns = added;
    return true;
}

void selector_add(selector *list, arena *memory, const char *entry, const void *value,
                  unsure rule) {
    char name[MAX_NAME];
    unwrap(entry, name);
    bool sure = true;
    if (has_prefix(entry, "re:")) {
        sure = add_pattern(list, memory, entry, value);
    } else if (strchr(entry, '*')) {
        sure = add_pattern(list, memory, name, value);
    } else if (strcmp(entry, "Linear") == 0) {
        list->linear = value;
    } else if (strcmp(entry, "Embedding") == 0) {
        list->embedding = value;
    } else {
        sure = !isupper((unsigned char)entry[0]); /* which would be another class */
        if (!list->names) list->names = json_object();
        if (json_object_set_new_nocheck(list->names, name, json_integer((intptr_t)value)) != 0)
            memory->exhausted = true;
    }
    if (!sure && rule == UNSURE_PICKS_ALL) list->unsure = value;
}

static const void *find_name(const selector *list, const char *name, size_t length) {
    const json_int_t address = json_integer_value(json_object_getn(list->names, name, length));
    return (const void *)(intptr_t)address;
}

/* The layer itself, a module around it, or the end of its name. */
static const void *find_by_name(const selector *list, const char *name) {
    const void *value = find_name(list, name, strlen(name));
    if (list->whole_names) return value;
    for (const char *dot = strchr(name, '.'); dot && !value; dot = strchr(dot + 1, '.')) {
        value = find_name(list, name, (size_t)(dot - name));
        if (!value) value = find_name(list, dot + 1, strlen(dot + 1));
    }
    return value;
}

const void *selector_find(const selector *list, const char *layer) {
    if (list->unsure) return list->unsure;
    char name[MAX_NAME];
    unwrap(layer, name);
    const void *value = find_by_name(list, name);
    for (const pattern *each = list->patterns; each && !value; each = each->next)
        if (each->shell ? fnmatch(each->shell, name, 0) == 0
                        : regexec(&each->expression, layer, 0, NULL, 0) == 0 ||
                              regexec(&each->expression, name, 0, NULL, 0) == 0)
            value = each->value;
    if (value) return value;
    return has_suffix(name, "embed_tokens") ? list->embedding : list->linear;
}

void selector_free(selector *list) {
    json_decref(list->names);
    for (pattern *each = list->patterns; each; each = each->next)
        if (!each->shell) regfree(&each->expression);
}
