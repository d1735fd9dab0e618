/* Filling in a dcd_error. Both setters return the code, so that a caller can `return fail(...)`. */
#ifndef DECODED_PROTO_ERROR_H
#define DECODED_PROTO_ERROR_H

#include <decoded/types.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

void error_format(dcd_error *error, dcd_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A macro, so that static analysis sees which code comes back. `code` is evaluated twice. */
#define fail(error, code, ...) (error_format((error), (code), __VA_ARGS__), (code))

/* "WHAT: strerror(errno)", as out_of_memory when memory or descriptors ran out and io otherwise. */
dcd_code fail_errno(dcd_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Puts "CONTEXT: " before the message that `error` holds. */
void error_prefix(dcd_error *error, const char *format, ...) __attribute__((format(printf, 2, 3)));

bool code_from_name(const char *name, size_t length, dcd_code *code);

#define X(constant, name, meaning) CODE_INDEX_##constant,
enum { DCD_CODE_MAP(X) CODE_COUNT };
#undef X

/* Returns from the calling function unless `expression` gives DCD_OK. */
#define TRY(expression)                                                                            \
    do {                                                                                           \
        const dcd_code tried_ = (expression);                                                      \
        if (tried_ != DCD_OK) return tried_;                                                       \
    } while (0)

#define REQUIRE(pointer)                                                                           \
    do {                                                                                           \
        if (!(pointer)) return fail(error, DCD_BAD_ARGUMENT, "%s is NULL", #pointer);              \
    } while (0)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* The bytes of the control character that UTF-8 text begins with, or 0. A terminal obeys U+0080 to
 * U+009F too. */
static inline int control_length(const char *text) {
    const unsigned char *c = (const unsigned char *)text;
    if (c[0] == 0xC2 && c[1] >= 0x80 && c[1] <= 0x9F) return 2;
    return c[0] < ' ' || c[0] == 0x7F;
}

#ifdef __cplusplus
}
#endif
#endif
