/* The daemon's settings. config.c declares each once, and its flag, variable and help follow. */
#ifndef DECODED_DAEMON_CONFIG_H
#define DECODED_DAEMON_CONFIG_H

#include "proto/wire/local.h"

enum { MAX_LISTENERS = 8, MAX_CHECKPOINTS = 16 };

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)

typedef struct url_list {
    url_text urls[MAX_LISTENERS];
    int count;
} url_list;

typedef struct checkpoint_setting {
    char prefix[256], path[PATH_MAX];
} checkpoint_setting;

typedef struct checkpoint_list {
    checkpoint_setting items[MAX_CHECKPOINTS];
    int count;
} checkpoint_list;

typedef struct config {
    char **words;  /* the command line */
    bool is_spare; /* no setting: the program on disk failed, and this is the last that served */
    const char *backend;
    uint64_t device;
    url_list listen;
    url_list stats; /* --stats, and a local one if that is not */
    const char *metrics;
    checkpoint_list load, model; /* a model's `prefix` is its name */
    uint64_t socket_mode;
    const char *tls_cert, *tls_key, *token_file;
    bool insecure, no_imports, no_merge;

    /* 0 where the default depends on the device; see config_fit_device. */
    uint64_t max_memory, max_client_memory, max_work;
    uint64_t max_host_memory, max_workspace, max_message;
    uint64_t max_clients, max_buffers, max_imports, max_steps, max_doorbells, max_names, max_plans;
    uint64_t pool_tokens, pool_sequences; /* 0: by the free memory */
    uint64_t queue_depth;
    uint64_t lease_ms, gap_ms, stall_ms, drain_ms, spin_us;
} config;

/* For the keeper, before it parses: trims the variables, and settles what depends on the files that
 * exist now, so that all its engines read the same settings. */
void config_settle_variables(void);
/* Logs each DECODED_* variable that is no setting. */
void config_report_unknown_variables(void);
/* From the defaults, then DECODED_* variables, then the flags. `*finished` is set when --help or
 * --version has done all there is to do. */
dcd_code config_parse(int argc, char **argv, config *settings, bool *finished, dcd_error *error);
/* For config_parse: adds to a url_list, and fills in the default addresses and checks them all. */
dcd_code config_add_url(const char *text, size_t length, void *urls, dcd_error *error);
dcd_code config_settle_urls(config *settings, dcd_error *error);
/* Refuses TCP with neither a token nor --insecure. Only a first start does: an engine that takes
 * over such a daemon keeps its memory and clients, and lets no new client in over TCP. */
dcd_code config_check_tokenless(const config *settings, dcd_error *error);

void config_fit_device(config *settings, uint64_t memory_bytes, bool is_cpu);
/* The first ipc:// URL to listen on, or NULL. */
const char *config_local_url(const config *settings);

typedef struct host_and_port {
    char host[256], port[8];
} host_and_port;

/* HOST:PORT, [IPV6]:PORT or :PORT. */
dcd_code split_address(const char *text, host_and_port *parts, dcd_error *error);

#endif
