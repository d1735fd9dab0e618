/* The stats socket. Each question has a connection of its own, which is never redialled: these
 * requests have no numbers, and a repeated restart would be a second restart. */
#include "client/lib/json.h"
#include "client/lib/link.h"
#include "proto/wire/local.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static dcd_code default_stats_url(url_text *url, dcd_error *error) {
    const char *given = secure_getenv("DECODED_STATS");
    if (given && given[0]) {
        snprintf(url->text, sizeof url->text, "%s", given);
        return DCD_OK;
    }
    TRY(default_url(url, error));
    if (!ipc_path(url->text))
        return fail(error, DCD_BAD_ARGUMENT, "%s has no stats socket beside it; give its URL",
                    url->text);
    const size_t length = strlen(url->text);
    snprintf(url->text + length, sizeof url->text - length, STATS_SUFFIX);
    return DCD_OK;
}

static dcd_code round_trip(nng_socket socket, const char *url, const dcd_options *options,
                           const msgpack_sbuffer *question, nng_msg **reply, dcd_error *error) {
    const nng_duration timeout =
        options->timeout_ms < 0 ? NNG_DURATION_INFINITE : options->timeout_ms;
    nng_socket_set_ms(socket, NNG_OPT_RECVTIMEO, timeout);
    nng_dialer dialer;
    TRY(link_dial(socket, url, options, false, &dialer, error));
    /* A send could only wait for a connection that is already gone. */
    int status = nng_send(socket, question->data, question->size, NNG_FLAG_NONBLOCK);
    if (status == NNG_EAGAIN) status = NNG_ECONNRESET;
    if (status == 0) status = nng_recvmsg(socket, reply, 0);
    if (status == 0) return DCD_OK;
    return fail(error, status == NNG_ETIMEDOUT ? DCD_TIMEOUT : DCD_DISCONNECTED,
                "no reply from %s: %s", url, nng_strerror(status));
}

static dcd_code read_reply(nng_msg *bytes, char **json, dcd_error *error) {
    wire_message reply;
    TRY(wire_parse(nng_msg_body(bytes), nng_msg_len(bytes), &reply, error));
    dcd_code code = wire_get_outcome(&reply.root, error);
    if (code == DCD_OK && json) code = reply_to_json_text(&reply.root, json, error);
    wire_release(&reply);
    return code;
}

/* `client_number` and `json` are NULL where the request has no use for them. */
static dcd_code ask(const char *url, const dcd_options *given, const char *type,
                    const uint64_t *client_number, char **json, dcd_error *error) {
    dcd_options options;
    url_text usual;
    nng_socket socket;
    TRY(options_complete(given, &options, error));
    if (!url) TRY(default_stats_url(&usual, error));
    if (!url) url = usual.text;
    TRY(link_open(&socket, error));

    wire_writer question;
    nng_msg *reply = NULL;
    wire_begin(&question);
    wire_put_text(&question, "type", type);
    if (options.auth && !ipc_path(url)) wire_put_text(&question, "auth", options.auth);
    if (client_number) wire_put_uint(&question, "client", *client_number);
    dcd_code code = wire_finish(&question, error);
    if (code == DCD_OK) code = round_trip(socket, url, &options, &question.buffer, &reply, error);
    if (code == DCD_OK) code = read_reply(reply, json, error);
    nng_msg_free(reply);
    wire_discard(&question);
    nng_close(socket);
    return code;
}

dcd_code dcd_stats(const char *stats_url, const dcd_options *options, char **json,
                   dcd_error *error) {
    REQUIRE(json);
    *json = NULL;
    return ask(stats_url, options, "stats", NULL, json, error);
}

void dcd_stats_free(char *json) { free(json); }

dcd_code dcd_evict(const char *stats_url, const dcd_options *options, uint64_t client_number,
                   dcd_error *error) {
    return ask(stats_url, options, "evict", &client_number, NULL, error);
}

dcd_code dcd_restart(const char *stats_url, const dcd_options *options, dcd_error *error) {
    return ask(stats_url, options, "restart", NULL, NULL, error);
}
