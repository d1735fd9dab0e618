/* The secret of a --token-file, read alike by the daemon and by its clients. It is UTF-8 text,
 * without a byte order mark before it or white space after it. */
#ifndef DECODED_PROTO_WIRE_SECRET_H
#define DECODED_PROTO_WIRE_SECRET_H

#include "proto/wire/wire.h"

enum { MAX_SECRET_FILE_BYTES = 1 << 16 };

/* The secret within a file's contents. */
wire_bytes secret_within(wire_bytes contents);
/* bad_argument unless all of `secret` can travel as `auth`. `what` names it in the message. */
dcd_code secret_check(wire_bytes secret, const char *what, dcd_error *error);
/* Reads and checks a file's secret, which the caller frees. */
dcd_code secret_read(const char *path, char **secret, dcd_error *error);

/* In a time that does not tell where they differ. */
bool same_secret(const void *given, size_t given_size, const void *known, size_t size);

#endif
