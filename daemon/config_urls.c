/* The settings that are addresses: their forms, their defaults, and whom they would let in. */
#include "daemon/config.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static dcd_code parse_url(const char *text, size_t length, url_text *url, dcd_error *error) {
    if (length >= sizeof url->text) return fail(error, DCD_BAD_ARGUMENT, "the URL is too long");
    snprintf(url->text, sizeof url->text, "%.*s", (int)length, text);
    struct sockaddr_un address;
    if (ipc_path(url->text)) return unix_address(url->text, DESCRIPTOR_SUFFIX, &address, error);
    if (starts_with(url->text, "tcp://") || starts_with(url->text, "tls+tcp://"))
        return split_address(strstr(url->text, "://") + 3, &(host_and_port){0}, error);
    return fail(error, DCD_BAD_ARGUMENT,
                "got '%s', needs ipc://PATH, tcp://HOST:PORT or tls+tcp://HOST:PORT", url->text);
}

dcd_code split_address(const char *text, host_and_port *parts, dcd_error *error) {
    const char *colon = strrchr(text, ':'), *port = colon ? colon + 1 : "";
    const size_t length = colon ? (size_t)(colon - text) : 0, digits = strspn(port, "0123456789");
    const size_t brackets = length >= 2 && text[0] == '[' && text[length - 1] == ']';
    if (digits == 0 || port[digits] || strtoul(port, NULL, 10) > UINT16_MAX ||
        length >= sizeof parts->host || strchr(text, '/'))
        return fail(error, DCD_BAD_ARGUMENT, "got '%s', needs HOST:PORT, as in 127.0.0.1:9464",
                    text);
    snprintf(parts->host, sizeof parts->host, "%.*s", (int)(length - 2 * brackets),
             text + brackets);
    snprintf(parts->port, sizeof parts->port, "%u", (uint16_t)strtoul(port, NULL, 10));
    return DCD_OK;
}

dcd_code config_add_url(const char *text, size_t length, void *urls, dcd_error *error) {
    url_list *list = urls;
    if (list->count == MAX_LISTENERS)
        return fail(error, DCD_BAD_ARGUMENT, "at most %d URLs can be given", MAX_LISTENERS);
    return parse_url(text, length, &list->urls[list->count++], error);
}

static bool is_loopback(const char *url) {
    const char *host = strstr(url, "://") + 3, *port = strrchr(host, ':');
    char name[INET6_ADDRSTRLEN + 2];
    struct in_addr address;
    snprintf(name, sizeof name, "%.*s", port ? (int)(port - host) : 0, host);
    if (inet_pton(AF_INET, name, &address) == 1)
        return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET;
    return strcmp(name, "localhost") == 0 || strcmp(name, "[::1]") == 0;
}

static dcd_code check_exposure(const config *settings, const char *url, dcd_error *error) {
    const bool tls = starts_with(url, "tls+");
    if (tls && !settings->tls_cert)
        return fail(error, DCD_BAD_ARGUMENT, "%s needs --tls-cert", url);
    if (ipc_path(url) || is_loopback(url) || settings->insecure) return DCD_OK;
    if (tls && settings->token_file) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "%s is beyond loopback: use tls+tcp:// with --tls-cert and --token-file, or give "
                "--insecure",
                url);
}

static dcd_code check_local(const url_list *list, dcd_error *error) {
    for (int i = 0; i < list->count; i++)
        if (!ipc_path(list->urls[i].text))
            return fail(error, DCD_BAD_ARGUMENT,
                        "every user of this machine can reach %s: give --token-file, or --insecure",
                        list->urls[i].text);
    return DCD_OK;
}

dcd_code config_check_tokenless(const config *settings, dcd_error *error) {
    if (settings->token_file || settings->insecure) return DCD_OK;
    TRY(check_local(&settings->listen, error));
    return check_local(&settings->stats, error);
}

dcd_code config_settle_urls(config *settings, dcd_error *error) {
    url_list *listen = &settings->listen;
    const char *shared = getenv("DECODED_URL");
    if (listen->count == 0 && shared && ipc_path(shared))
        TRY(config_add_url(shared, strlen(shared), listen, error));
    if (listen->count == 0) TRY(user_url(true, &listen->urls[listen->count++], error));
    for (int i = 0; i < listen->count; i++)
        TRY(check_exposure(settings, listen->urls[i].text, error));

    url_list *stats = &settings->stats;
    if (stats->count) TRY(check_exposure(settings, stats->urls[0].text, error));
    /* The administrator is known only over ipc://. */
    if (ipc_path(stats->urls[0].text) || !config_local_url(settings)) return DCD_OK;
    struct sockaddr_un address;
    TRY(unix_address(config_local_url(settings), STATS_SUFFIX, &address, error));
    url_text *local = &stats->urls[stats->count++];
    snprintf(local->text, sizeof local->text, IPC_SCHEME "%s", address.sun_path);
    return DCD_OK;
}

const char *config_local_url(const config *settings) {
    for (int i = 0; i < settings->listen.count; i++)
        if (ipc_path(settings->listen.urls[i].text)) return settings->listen.urls[i].text;
    return NULL;
}
