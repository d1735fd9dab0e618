#include "daemon/net/credentials.h"

#include "daemon/log.h"
#include "proto/wire/secret.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

static dcd_code read_file(const char *flag, const char *path, char **text, dcd_error *error) {
    FILE *file = fopen(path, "re");
    if (!file)
        return fail(error, DCD_BAD_ARGUMENT, "%s: cannot open %s: %s", flag, path, strerror(errno));
    size_t room = 0;
    char *contents = NULL;
    const bool got = getdelim(&contents, &room, '\0', file) > 0;
    *text = contents;
    fclose(file);
    if (got) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s: %s is empty or cannot be read", flag, path);
}

static dcd_code read_token(const char *path, char **token, dcd_error *error) {
    const dcd_code code = secret_read(path, token, error);
    if (code != DCD_OK) error_prefix(error, "--token-file");
    return code;
}

dcd_code credentials_admit(const credentials *held, const config *settings,
                           const wire_value *message, dcd_error *error) {
    wire_bytes auth = {"", 0};
    TRY(wire_get_text(message, "auth", WIRE_OPTIONAL, &auth, error));
    if (!held->token && settings->insecure) return DCD_OK;
    if (!held->token)
        return fail(error, DCD_DENIED,
                    "this daemon takes no new TCP clients, since it was started with neither "
                    "--token-file nor --insecure");
    const wire_bytes given = secret_within(auth);
    const wire_bytes known = secret_within((wire_bytes){held->token, strlen(held->token)});
    if (known.size > 0 && same_secret(given.data, given.size, known.data, known.size))
        return DCD_OK;
    return fail(error, DCD_DENIED, "%s: this daemon has a --token-file",
                auth.size ? "the token is wrong" : "no token was given");
}

int credentials_tls(const credentials *held, nng_tls_config **tls) {
    int result = nng_tls_config_alloc(tls, NNG_TLS_MODE_SERVER);
    if (result != 0) return result;
    result = nng_tls_config_own_cert(*tls, held->cert, held->key, NULL);
    if (result != 0) nng_tls_config_free(*tls);
    return result;
}

/* `fresh` must be freed in any case. */
static dcd_code read_all(const config *settings, credentials *fresh, dcd_error *error) {
    if (settings->token_file) TRY(read_token(settings->token_file, &fresh->token, error));
    if (!settings->tls_cert) return DCD_OK;
    const char *key_path = settings->tls_key ? settings->tls_key : settings->tls_cert;
    TRY(read_file("--tls-cert", settings->tls_cert, &fresh->cert, error));
    TRY(read_file("--tls-key", key_path, &fresh->key, error));
    nng_tls_config *tls;
    const int result = credentials_tls(fresh, &tls);
    if (result != 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "--tls-cert: cannot use the certificate %s with the key %s: %s",
                    settings->tls_cert, key_path, nng_strerror(result));
    nng_tls_config_free(tls);
    return DCD_OK;
}

dcd_code credentials_check(const config *settings, dcd_error *error) {
    credentials fresh = {0};
    const dcd_code code = read_all(settings, &fresh, error);
    credentials_free(&fresh);
    return code;
}

static void put_secret(wire_writer *record, const char *key, const char *text) {
    if (text) wire_put_bytes(record, key, text, strlen(text));
}

dcd_code credentials_renew(credentials *held, const config *settings, journal *j,
                           dcd_error *error) {
    if (!settings->token_file && !settings->tls_cert) return DCD_OK;
    credentials fresh = {0};
    const dcd_code code = read_all(settings, &fresh, error);
    if (code != DCD_OK) {
        credentials_free(&fresh);
        if (!held->id) return code;
        log_line("%s; going on with the last engine's token and certificate", error->message);
        return DCD_OK;
    }
    fresh.id = held->id ? held->id : journal_new_id(j);
    credentials_free(held);
    *held = fresh;
    wire_writer record;
    record_begin(&record, "credentials");
    put_secret(&record, "token", held->token);
    put_secret(&record, "cert", held->cert);
    put_secret(&record, "key", held->key);
    journal_put(j, held->id, &record, -1, -1);
    return DCD_OK;
}

static dcd_code get_secret(const wire_value *record, const char *key, char **text,
                           dcd_error *error) {
    wire_bytes bytes = {0};
    TRY(wire_get_bytes(record, key, WIRE_OPTIONAL, &bytes, error));
    if (!bytes.data) return DCD_OK;
    *text = strndup(bytes.data, bytes.size);
    return *text ? DCD_OK : fail(error, DCD_OUT_OF_MEMORY, "no host memory for the %s", key);
}

dcd_code credentials_restore(credentials *held, uint64_t id, const wire_value *record,
                             dcd_error *error) {
    held->id = id;
    TRY(get_secret(record, "token", &held->token, error));
    TRY(get_secret(record, "cert", &held->cert, error));
    return get_secret(record, "key", &held->key, error);
}

void credentials_free(credentials *held) {
    free(held->token);
    free(held->cert);
    free(held->key);
    *held = (credentials){0};
}
