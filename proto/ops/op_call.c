/* Looking up ops, tensors and options by name, and setting options. */
#include "proto/ops/ops.h"

#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_QUOTED = 64 };

/* Names at a fixed distance from each other: one field of an array of records. */
typedef struct name_list {
    const char *const *first;
    size_t stride;
    int count;
} name_list;

static const char *name_at(name_list names, int index) {
    return *(const char *const *)((const char *)names.first + (size_t)index * names.stride);
}

static int quoted_length(size_t length) { return length < MAX_QUOTED ? (int)length : MAX_QUOTED; }

static dcd_code find_name(name_list names, const char *owner, const char *kind, const char *name,
                          size_t length, int *index, dcd_error *error) {
    for (*index = 0; *index < names.count; ++*index) {
        const char *known = name_at(names, *index);
        if (strlen(known) == length && memcmp(known, name, length) == 0) return DCD_OK;
    }
    char known[DCD_MESSAGE_SIZE] = "none";
    size_t at = 0;
    for (int i = 0; i < names.count && at < sizeof known; i++)
        at += (size_t)snprintf(known + at, sizeof known - at, "%s%s", i ? ", " : "",
                               name_at(names, i));
    return fail(error, DCD_BAD_ARGUMENT, "%s has no %s '%.*s'; it has %s", owner, kind,
                quoted_length(length), name, known);
}

dcd_code op_find(const char *name, size_t length, op_id *op, dcd_error *error) {
    const name_list names = {&op_table[0].name, sizeof(op_info), OP_COUNT};
    int index;
    TRY(find_name(names, "decoded", "op", name, length, &index, error));
    *op = (op_id)index;
    return DCD_OK;
}

dcd_code op_find_tensor(op_id op, const char *name, size_t length, int *index, dcd_error *error) {
    const op_info *info = &op_table[op];
    const name_list names = {&info->tensors->name, sizeof(dcd_tensor_info), info->tensor_count};
    return find_name(names, info->name, "tensor", name, length, index, error);
}

dcd_code op_find_option(op_id op, const char *name, size_t length, int *index, dcd_error *error) {
    const op_info *info = &op_table[op];
    const name_list names = {&info->options->name, sizeof(dcd_option_info), info->option_count};
    return find_name(names, info->name, "option", name, length, index, error);
}

static const op_info *info_named(const char *name) {
    op_id op;
    return name && op_find(name, strlen(name), &op, NULL) == DCD_OK ? &op_table[op] : NULL;
}

const char *dcd_op_name(int index) {
    return index >= 0 && index < OP_COUNT ? op_table[index].name : NULL;
}

const char *dcd_op_help(const char *op) {
    const op_info *info = info_named(op);
    return info ? info->help : NULL;
}

const dcd_tensor_info *dcd_op_tensor(const char *op, int index) {
    const op_info *info = info_named(op);
    return info && index >= 0 && index < info->tensor_count ? &info->tensors[index] : NULL;
}

const dcd_option_info *dcd_op_option(const char *op, int index) {
    const op_info *info = info_named(op);
    return info && index >= 0 && index < info->option_count ? &info->options[index] : NULL;
}

void op_call_init(op_call *call, op_id op) {
    memset(call, 0, sizeof *call);
    call->op = op;
    for (int i = 0; i < op_table[op].option_count; i++)
        call->options[i] = op_table[op].options[i].initial;
}

dcd_code op_set_number(op_call *call, int option, double value, dcd_error *error) {
    const dcd_option_info *info = &op_table[call->op].options[option];
    if (info->kind == DCD_OPTION_CHOICE)
        return fail(error, DCD_BAD_ARGUMENT, "%s: got %g, needs a name such as '%s'", info->name,
                    value, info->choices[0]);
    const bool whole = info->kind != DCD_OPTION_FLOAT;
    if (value >= info->least && value <= info->most && (!whole || value == floor(value))) {
        call->options[option] = value;
        return DCD_OK;
    }
    if (info->kind == DCD_OPTION_BOOL)
        return fail(error, DCD_BAD_ARGUMENT, "%s: got %g, needs true or false", info->name, value);
    return fail(error, DCD_BAD_ARGUMENT, "%s: got %g, needs %s from %.10g to %.10g", info->name,
                value, whole ? "a whole number" : "a number", info->least, info->most);
}

/* Whatever the program's locale. */
static bool parse_number(const char *text, size_t length, double *value) {
    char copy[MAX_QUOTED];
    if (length == 0 || length >= sizeof copy) return false;
    memcpy(copy, text, length);
    copy[length] = '\0';
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return false;
    char *end;
    *value = strtod_l(copy, &end, plain);
    freelocale(plain);
    return end == copy + length;
}

dcd_code op_set_text(op_call *call, int option, const char *text, size_t length, dcd_error *error) {
    const dcd_option_info *info = &op_table[call->op].options[option];
    if (info->kind == DCD_OPTION_CHOICE) {
        name_list names = {info->choices, sizeof(char *), 0};
        while (info->choices[names.count]) names.count++;
        int index;
        TRY(find_name(names, info->name, "choice", text, length, &index, error));
        call->options[option] = index;
        return DCD_OK;
    }
    const bool flag = info->kind == DCD_OPTION_BOOL;
    double value;
    if (flag && length == 4 && strncasecmp(text, "true", length) == 0)
        value = 1;
    else if (flag && length == 5 && strncasecmp(text, "false", length) == 0)
        value = 0;
    else if (!parse_number(text, length, &value))
        return fail(error, DCD_BAD_ARGUMENT, "%s: got '%.*s', needs %s", info->name,
                    quoted_length(length), text, flag ? "true or false" : "a number");
    return op_set_number(call, option, value, error);
}
