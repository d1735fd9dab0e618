#include "client/lib/link.h"

#include "proto/wire/keepalive.h"
#include "proto/wire/local.h"
#include "proto/wire/secret.h"

#include <errno.h>
#include <nng/protocol/reqrep0/req.h>
#include <nng/supplemental/tls/tls.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

enum {
    DEFAULT_TIMEOUT_MS = 60000,
    DEFAULT_RECONNECT_MS = 10000,
    FIRST_REDIAL_MS = 10,
    SLOWEST_REDIAL_MS = 100,
    RESTART_MS = 3000,
    NO_REDIAL_MS = 1 << 30,
    MOST_TASK_THREADS = 4,
};

#define TLS_SCHEME "tls+tcp"

static atomic_bool forked;

static void note_fork(void) { forked = true; }

static void prepare_process(void) {
    pthread_atfork(NULL, NULL, note_fork);
#if NNG_MAJOR_VERSION * 10000 + NNG_MINOR_VERSION * 100 + NNG_PATCH_VERSION >= 10701
    nng_init_set_parameter(NNG_INIT_MAX_TASK_THREADS, MOST_TASK_THREADS);
    nng_init_set_parameter(NNG_INIT_MAX_EXPIRE_THREADS, 1);
    nng_init_set_parameter(NNG_INIT_MAX_POLLER_THREADS, 1);
#endif
}

dcd_code refuse_if_forked(dcd_error *error) {
    if (!forked) return DCD_OK;
    return fail(error, DCD_FORKED,
                "this process was forked from one that had connected; connect after the fork, or "
                "start the child with exec");
}

dcd_code copy_sized(void *own, size_t own_size, size_t first_size, const void *given,
                    const char *what, const char *start, dcd_error *error) {
    const size_t size = *(const size_t *)given;
    if (size < first_size)
        return fail(error, DCD_BAD_ARGUMENT, "%s: size is %zu; start from %s", what, size, start);
    memcpy(own, given, size < own_size ? size : own_size);
    for (size_t at = own_size; at < size; at++)
        if (((const char *)given)[at])
            return fail(error, DCD_UNSUPPORTED, "%s: one is set that libdecoded %s lacks", what,
                        DECODED_VERSION);
    return DCD_OK;
}

dcd_code options_complete(const dcd_options *given, dcd_options *options, dcd_error *error) {
    memset(options, 0, sizeof *options);
    if (given)
        TRY(copy_sized(options, sizeof *options, SIZE_UP_TO(dcd_options, reconnect_ms), given,
                       "options", "DCD_OPTIONS()", error));
    if ((unsigned)options->priority > DCD_PRIORITY_HIGH)
        return fail(error, DCD_BAD_ARGUMENT, "options: %d is not a priority", options->priority);
    if (options->auth)
        TRY(secret_check((wire_bytes){options->auth, strlen(options->auth)}, "auth", error));
    if (!options->name) options->name = program_invocation_short_name;
    if (!options->timeout_ms) options->timeout_ms = DEFAULT_TIMEOUT_MS;
    if (!options->reconnect_ms) options->reconnect_ms = DEFAULT_RECONNECT_MS;
    return DCD_OK;
}

uint64_t deadline_after(int timeout_ms) {
    return timeout_ms < 0 ? UINT64_MAX : now_ns() + (uint64_t)timeout_ms * NS_PER_MS;
}

void sleep_ms(int milliseconds) {
    const long ns = (long)milliseconds * NS_PER_MS;
    nanosleep(&(struct timespec){ns / NS_PER_S, ns % NS_PER_S}, NULL);
}

void condition_init(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline) {
    const struct timespec until = {(time_t)(deadline / NS_PER_S), (long)(deadline % NS_PER_S)};
    if (deadline == UINT64_MAX)
        pthread_cond_wait(condition, lock);
    else
        pthread_cond_timedwait(condition, lock, &until);
}

/* Threads inherit the mask, so that a handler in the program never runs on one of ours. */
static sigset_t block_signals(void) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    return previous;
}

dcd_code start_thread(pthread_t *thread, void *(*run)(void *), void *argument, dcd_error *error) {
    const sigset_t previous = block_signals();
    const int status = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    errno = status;
    return status == 0 ? DCD_OK : fail_errno(error, "cannot start a thread");
}

static uint16_t pipe_port(nng_pipe pipe, const char *end) {
    nng_sockaddr address;
    if (nng_pipe_get_addr(pipe, end, &address) != 0) return 0;
    if (address.s_family == NNG_AF_INET6) return address.s_in6.sa_port;
    return address.s_family == NNG_AF_INET ? address.s_in.sa_port : 0;
}

static void watch_peer(nng_pipe pipe, nng_pipe_ev event, void *unused) {
    (void)event, (void)unused;
    keepalive_tighten(pipe_port(pipe, NNG_OPT_LOCADDR), pipe_port(pipe, NNG_OPT_REMADDR));
}

dcd_code link_open(nng_socket *socket, dcd_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    TRY(refuse_if_forked(error));
    pthread_once(&once, prepare_process);

    const sigset_t previous = block_signals(); /* the first socket starts nng's threads */
    int status = nng_req0_open(socket);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (status != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot open a socket: %s", nng_strerror(status));
    status = nng_socket_set_ms(*socket, NNG_OPT_REQ_RESENDTIME, NNG_DURATION_INFINITE);
    if (status == 0) status = nng_socket_set_size(*socket, NNG_OPT_RECVMAXSZ, 0);
    if (status == 0) status = nng_pipe_notify(*socket, NNG_PIPE_EV_ADD_POST, watch_peer, NULL);
    if (status == 0) return DCD_OK;
    nng_close(*socket);
    return fail(error, DCD_IO, "cannot set up a socket: %s", nng_strerror(status));
}

static const char *system_certificates(void) {
    static const char *const places[] = {"/etc/ssl/certs/ca-certificates.crt",
                                         "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (access(places[i], R_OK) == 0) return places[i];
    return places[0];
}

/* The dialer's own configuration already checks the certificate against the URL's host. */
static dcd_code require_trusted_peer(nng_dialer dialer, const char *ca_file, dcd_error *error) {
    if (!ca_file) ca_file = system_certificates();
    void *config = NULL;
    int status = nng_dialer_get_ptr(dialer, NNG_OPT_TLS_CONFIG, &config);
    if (status == 0) status = nng_tls_config_auth_mode(config, NNG_TLS_AUTH_MODE_REQUIRED);
    if (status == 0) status = nng_tls_config_ca_file(config, ca_file);
    if (status == 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "cannot use the certificates in %s: %s", ca_file,
                nng_strerror(status));
}

static dcd_code fail_to_dial(int status, const char *url, dcd_error *error) {
    const char *reason = nng_strerror(status);
    switch (status) {
    case NNG_EADDRINVAL:
    case NNG_EINVAL:
        return fail(error, DCD_BAD_ARGUMENT,
                    "cannot use '%s' (%s); a URL is ipc://PATH, tcp://HOST:PORT or "
                    "tls+tcp://HOST:PORT",
                    url, reason);
    case NNG_ENOTSUP:
        return fail(error, DCD_UNSUPPORTED, "this nng has no transport for '%s'", url);
    case NNG_EPERM:
        return fail(error, DCD_DENIED, "this user may not connect to %s", url);
    case NNG_EPEERAUTH:
    case NNG_ECRYPTO:
        return fail(error, DCD_DENIED,
                    "TLS with %s failed (%s): is its certificate trusted, and does it have the "
                    "URL's host among its DNS names?",
                    url, reason);
    case NNG_ENOMEM:
    case NNG_ENOFILES:
        return fail(error, DCD_OUT_OF_MEMORY, "cannot connect to %s: %s", url, reason);
    default:
        return fail(error, DCD_DISCONNECTED, "no daemon answers at %s: %s", url, reason);
    }
}

static dcd_code make_dialer(nng_socket socket, const char *url, const char *tls_ca_file,
                            bool redial, nng_dialer *dialer, dcd_error *error) {
    const int status = nng_dialer_create(dialer, socket, url);
    if (status != 0) return fail_to_dial(status, url, error);
    nng_dialer_set_ms(*dialer, NNG_OPT_RECONNMINT, redial ? FIRST_REDIAL_MS : NO_REDIAL_MS);
    nng_dialer_set_ms(*dialer, NNG_OPT_RECONNMAXT, redial ? SLOWEST_REDIAL_MS : NO_REDIAL_MS);
    if (!ipc_path(url)) nng_dialer_set_bool(*dialer, NNG_OPT_TCP_KEEPALIVE, true);
    if (strncmp(url, TLS_SCHEME, strlen(TLS_SCHEME)) != 0) return DCD_OK;
    const dcd_code code = require_trusted_peer(*dialer, tls_ca_file, error);
    if (code != DCD_OK) nng_dialer_close(*dialer);
    return code;
}

/* Of the daemon whose request socket or stats socket this is. */
static bool find_descriptor_socket(const char *url, struct sockaddr_un *address) {
    const char *dot = strrchr(url, '.');
    const size_t length = dot && strcmp(dot, STATS_SUFFIX) == 0 ? (size_t)(dot - url) : strlen(url);
    url_text requests;
    snprintf(requests.text, sizeof requests.text, "%.*s", (int)length, url);
    return unix_address(requests.text, DESCRIPTOR_SUFFIX, address, NULL) == DCD_OK &&
           access(address->sun_path, F_OK) == 0;
}

/* A daemon that stops removes its descriptor socket, and one between two engines does not. */
bool link_between_engines(const char *url) {
    struct sockaddr_un address;
    if (!find_descriptor_socket(url, &address)) return false;
    int probe = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    const bool refused = probe >= 0 &&
                         connect(probe, (const struct sockaddr *)&address, sizeof address) != 0 &&
                         errno == ECONNREFUSED;
    close_fd(&probe);
    return refused;
}

dcd_code link_dial(nng_socket socket, const char *url, const dcd_options *options, bool redial,
                   nng_dialer *dialer, dcd_error *error) {
    const bool may_restart =
        options->connect_ms == 0 && find_descriptor_socket(url, &(struct sockaddr_un){0});
    const uint64_t deadline = deadline_after(may_restart ? RESTART_MS : options->connect_ms);
    for (;;) {
        TRY(make_dialer(socket, url, options->tls_ca_file, redial, dialer, error));
        const int status = nng_dialer_start(*dialer, 0);
        if (status == 0) return DCD_OK;
        nng_dialer_close(*dialer);
        const dcd_code code = fail_to_dial(status, url, error);
        if (code != DCD_DISCONNECTED || now_ns() >= deadline) return code;
        do sleep_ms(FIRST_REDIAL_MS);
        while (now_ns() < deadline && link_between_engines(url));
    }
}

void link_replace_dialer(nng_socket socket, const char *url, const char *tls_ca_file,
                         nng_dialer *dialer) {
    nng_dialer fresh;
    if (make_dialer(socket, url, tls_ca_file, true, &fresh, NULL) != DCD_OK) return;
    nng_dialer_close(*dialer);
    nng_dialer_start(fresh, NNG_FLAG_NONBLOCK);
    *dialer = fresh;
}
