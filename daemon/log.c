#include "daemon/log.h"

#include <stdarg.h>
#include <stdio.h>

void log_line(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    char escaped[4 * sizeof text];
    size_t at = 0;
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ' ' || *c == 0x7f)
            at += (size_t)snprintf(escaped + at, 5, "\\x%02x", *c);
        else
            escaped[at++] = (char)*c;
    }
    fprintf(stderr, "decoded: %.*s\n", (int)at, escaped);
}
