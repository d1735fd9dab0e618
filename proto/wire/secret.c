#include "proto/wire/secret.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

wire_bytes secret_within(wire_bytes contents) {
    static const char spaces[] = " \t\n\v\f\r";
    const size_t mark = strlen(BYTE_ORDER_MARK);
    if (contents.size >= mark && memcmp(contents.data, BYTE_ORDER_MARK, mark) == 0)
        contents = (wire_bytes){contents.data + mark, contents.size - mark};
    while (contents.size > 0 && memchr(spaces, contents.data[contents.size - 1], sizeof spaces - 1))
        contents.size--;
    return contents;
}

dcd_code secret_check(wire_bytes secret, const char *what, dcd_error *error) {
    for (size_t at = 0, length; at < secret.size; at += length) {
        length = utf8_length(secret.data + at, secret.size - at);
        if (length == 0 || secret.data[at] == '\0')
            return fail(error, DCD_BAD_ARGUMENT,
                        "%s is not UTF-8 text (is it UTF-16, or raw bytes?); save it as UTF-8, or "
                        "make a token with: openssl rand -hex 32",
                        what);
    }
    return DCD_OK;
}

static dcd_code take_secret(FILE *file, const char *path, char *text, dcd_error *error) {
    const size_t size = fread(text, 1, MAX_SECRET_FILE_BYTES + 1, file);
    if (ferror(file))
        return fail(error, DCD_BAD_ARGUMENT, "cannot read %s: %s", path, strerror(errno));
    if (size > MAX_SECRET_FILE_BYTES)
        return fail(error, DCD_BAD_ARGUMENT, "%s has more than the %d bytes that a token may have",
                    path, MAX_SECRET_FILE_BYTES);
    const wire_bytes secret = secret_within((wire_bytes){text, size});
    if (secret.size == 0) return fail(error, DCD_BAD_ARGUMENT, "%s holds no token", path);
    TRY(secret_check(secret, path, error));
    memmove(text, secret.data, secret.size);
    text[secret.size] = '\0';
    return DCD_OK;
}

dcd_code secret_read(const char *path, char **secret, dcd_error *error) {
    FILE *file = fopen(path, "re");
    if (!file) return fail(error, DCD_BAD_ARGUMENT, "cannot open %s: %s", path, strerror(errno));
    char *text = malloc(MAX_SECRET_FILE_BYTES + 1);
    const dcd_code code = text ? take_secret(file, path, text, error)
                               : fail(error, DCD_OUT_OF_MEMORY, "no host memory for a token");
    fclose(file);
    if (code == DCD_OK)
        *secret = text;
    else
        free(text);
    return code;
}

bool same_secret(const void *given, size_t given_size, const void *known, size_t size) {
    const uint8_t *a = given, *b = known;
    unsigned difference = given_size != size;
    for (size_t i = 0; i < given_size; i++) difference |= a[i] ^ b[i % size];
    return difference == 0;
}
