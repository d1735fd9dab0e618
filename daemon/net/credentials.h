/* The contents of --token-file, --tls-cert and --tls-key. Each engine reads them anew, and the
 * keeper holds the last good ones, so that a missing file cannot keep an engine from starting. */
#ifndef DECODED_DAEMON_NET_CREDENTIALS_H
#define DECODED_DAEMON_NET_CREDENTIALS_H

#include "daemon/config.h"
#include "daemon/recovery/journal.h"

#include <nng/nng.h>
#include <nng/supplemental/tls/tls.h>

typedef struct credentials {
    char *token, *cert, *key; /* NULL without the flag */
    uint64_t id;              /* of their record; 0 if there is none */
} credentials;

/* bad_argument unless the files can be used. */
dcd_code credentials_check(const config *settings, dcd_error *error);
dcd_code credentials_restore(credentials *held, uint64_t id, const wire_value *record,
                             dcd_error *error);
/* Reads and records the files. If they cannot be used, restored ones stay. */
dcd_code credentials_renew(credentials *held, const config *settings, journal *j, dcd_error *error);
void credentials_free(credentials *held);

/* Whether a peer on TCP may come in with the message's `auth`; else `denied`. */
dcd_code credentials_admit(const credentials *held, const config *settings,
                           const wire_value *message, dcd_error *error);

/* Returns nng's result. On success the caller frees `*tls`. */
int credentials_tls(const credentials *held, nng_tls_config **tls);

#endif
