#include "tests/unit/call_text.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* Numbers with commas between them. Moves `text` past them. */
static int parse_list(char **text, int64_t *values) {
    int count = 0;
    while (**text != ']' && **text != '\0') {
        values[count++] = strtoll(*text, text, 10);
        *text += **text == ',';
    }
    return count;
}

static dcd_layout parse_layout(char *text) {
    int64_t shape[DCD_MAX_DIMS];
    const dcd_dtype dtype = dcd_dtype_from_name(strsep(&text, "["));
    assert_int_not_equal(dtype, DCD_NO_DTYPE);
    const int ndim = parse_list(&text, shape);
    dcd_layout layout = dcd_dense(dtype, ndim, shape);
    if (text[1] == '/') {
        text += 2;
        assert_int_equal(parse_list(&text, layout.strides), ndim);
    }
    return layout;
}

/* Never followed, so any number will do. */
static void *address(uintptr_t number) { return (void *)number; /* NOLINT(*-int-to-ptr) */ }

static dcd_code apply(op_call *call, char *word, dcd_error *error) {
    const bool remove = *word == '-';
    word += remove;
    const size_t length = strcspn(word, "=@:");
    char *rest = word + length + 1;
    int index;
    if (word[length] == ':') {
        TRY(op_find_option(call->op, word, length, &index, error));
        return op_set_text(call, index, rest, strlen(rest), error);
    }
    TRY(op_find_tensor(call->op, word, length, &index, error));
    op_tensor *tensor = &call->tensors[index];
    if (remove) {
        *tensor = (op_tensor){0};
    } else if (word[length] == '=') {
        *tensor = (op_tensor){address((uintptr_t)(index + 1) << 52), parse_layout(rest)};
    } else {
        const size_t base = strcspn(rest, "+");
        if (base) assert_int_equal(op_find_tensor(call->op, rest, base, &index, NULL), DCD_OK);
        tensor->data =
            address((uintptr_t)call->tensors[index].data + strtoul(rest + base, NULL, 10));
    }
    return DCD_OK;
}

dcd_code parse_call(const char *text, op_call *call, dcd_error *error) {
    char words[1024];
    char *state;
    op_id op;
    snprintf(words, sizeof words, "%s", text);
    char *word = strtok_r(words, " ", &state);
    TRY(op_find(word, strlen(word), &op, error));
    op_call_init(call, op);
    while ((word = strtok_r(NULL, " ", &state))) TRY(apply(call, word, error));
    return DCD_OK;
}

dcd_code check_text(const char *text, op_checked *checked, dcd_error *error) {
    op_call call;
    *error = (dcd_error){DCD_OK, ""};
    TRY(parse_call(text, &call, error));
    return op_check(&call, checked, error);
}

void expect_all(const char *const *texts, size_t count, dcd_code code, bool empty) {
    for (size_t i = 0; i < count; i++) {
        op_checked checked = {0};
        dcd_error error;
        if (check_text(texts[i], &checked, &error) != code || checked.empty != empty)
            fail_msg("%s: %s", texts[i], error.message);
    }
}

void expect_refusals(const char *const (*cases)[2], size_t count) {
    int wrong = 0;
    for (size_t i = 0; i < count; i++) {
        op_checked checked;
        dcd_error error;
        if (check_text(cases[i][0], &checked, &error) == DCD_BAD_ARGUMENT &&
            error.code == DCD_BAD_ARGUMENT && strstr(error.message, cases[i][1]) == error.message)
            continue;
        print_error("%s\n  gave '%s', wanted '%s'\n", cases[i][0], error.message, cases[i][1]);
        wrong++;
    }
    assert_int_equal(wrong, 0);
}
