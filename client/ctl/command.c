#include "client/ctl/command.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static void *or_exit(void *memory) {
    if (memory) return memory;
    fputs("decodectl: out_of_memory: no host memory\n", stderr);
    exit(EXIT_FAILURE);
}

void *allocate(size_t count, size_t size) { return or_exit(calloc(count ? count : 1, size)); }

void *reallocate(void *memory, size_t count, size_t size) {
    return or_exit(reallocarray(memory, count ? count : 1, size));
}

char *format_text(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    const int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return or_exit(length < 0 ? NULL : text);
}

void print_safely(FILE *stream, const char *text) {
    while (*text) {
        const int control = control_length(text);
        putc(control ? '?' : *text, stream);
        text += control ? control : 1;
    }
}

void warn(const char *format, ...) {
    char text[DCD_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fputs("decodectl: warning: ", stderr);
    print_safely(stderr, text);
    putc('\n', stderr);
}

dcd_code read_whole(const char *name, const char *text, int64_t least, int64_t most,
                    int64_t *number, dcd_error *error) {
    if (!text) return DCD_OK;
    char *end;
    errno = 0;
    *number = strtoll(text, &end, 10);
    if (end > text && !*end && errno == 0 && *number >= least && *number <= most) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--%s: got '%s', needs a whole number from %lld to %lld",
                name, text, (long long)least, (long long)most);
}

bool ends_with(const char *text, const char *suffix) {
    const size_t length = strlen(text), suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}
