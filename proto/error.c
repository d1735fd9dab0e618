#include "proto/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const struct {
    const char *name, *meaning;
} codes[] = {
#define X(constant, name, meaning) {name, meaning},
    DCD_CODE_MAP(X)
#undef X
};

const char *dcd_code_name(dcd_code code) {
    return (size_t)code < COUNT_OF(codes) ? codes[code].name : "unknown";
}

const char *dcd_code_meaning(dcd_code code) {
    return (size_t)code < COUNT_OF(codes) ? codes[code].meaning : "an unknown error";
}

bool code_from_name(const char *name, size_t length, dcd_code *code) {
    for (size_t i = 0; i < COUNT_OF(codes); i++) {
        if (strlen(codes[i].name) == length && memcmp(codes[i].name, name, length) == 0) {
            *code = (dcd_code)i;
            return true;
        }
    }
    return false;
}

/* Sets the message to the formatted text, then ": " and `tail` if there is one. */
static void compose(dcd_error *error, const char *tail, const char *format, va_list arguments) {
    const int length = vsnprintf(error->message, sizeof error->message, format, arguments);
    if (tail && length >= 0 && (size_t)length < sizeof error->message) {
        const size_t room = sizeof error->message - (size_t)length;
        snprintf(error->message + length, room, ": %.*s", (int)room, tail);
    }
}

void error_format(dcd_error *error, dcd_code code, const char *format, ...) {
    if (!error) return;
    va_list arguments;
    va_start(arguments, format);
    error->code = code;
    compose(error, NULL, format, arguments);
    va_end(arguments);
}

dcd_code fail_errno(dcd_error *error, const char *format, ...) {
    const int number = errno;
    const bool exhausted = number == ENOMEM || number == EMFILE || number == ENFILE;
    const dcd_code code = exhausted ? DCD_OUT_OF_MEMORY : DCD_IO;
    if (!error) return code;
    char text[128];
    va_list arguments;
    va_start(arguments, format);
    error->code = code;
    compose(error, strerror_r(number, text, sizeof text), format, arguments);
    va_end(arguments);
    return code;
}

void error_prefix(dcd_error *error, const char *format, ...) {
    if (!error) return;
    const dcd_error before = *error;
    va_list arguments;
    va_start(arguments, format);
    compose(error, before.message, format, arguments);
    va_end(arguments);
}
