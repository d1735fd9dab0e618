/* decodectl evict and restart: what only the administrator may do. */
#include "client/ctl/command.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { DEFAULT_WAIT_MS = 60000, RETRY_MS = 20 };

static dcd_code run_evict(const invocation *given, dcd_error *error) {
    const char *text = given->arguments[0];
    char *end;
    errno = 0;
    const uint64_t number = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || errno)
        return fail(error, DCD_BAD_ARGUMENT, "got '%s', needs a number from 'decodectl clients'",
                    text);
    TRY(require_stats_url(given, error));
    return dcd_evict(given->stats_url, &given->options, number, error);
}

const command evict_command = {
    .name = "evict",
    .usage = "CLIENT",
    .summary = "Close a client and free its memory",
    .details = "CLIENT is its number in 'decodectl clients'. Its work in flight finishes, and its\n"
               "later requests fail with 'expired', its doorbells with 'disconnected'. What it\n"
               "published stays. For root and the daemon's own user.",
    .least = 1,
    .most = 1,
    .run = run_evict,
};

/* `keeper` is a pidfd, or -1 if that process cannot be seen from here. */
static dcd_code wait_for_successor(const invocation *given, uint64_t epoch, int keeper,
                                   dcd_error *error) {
    const int32_t wait_ms = given->options.timeout_ms ? given->options.timeout_ms : DEFAULT_WAIT_MS;
    const uint64_t start = now_ns();
    invocation brief = *given;
    brief.options.connect_ms = RETRY_MS;
    while (now_ns() - start < (uint64_t)wait_ms * 1000000) {
        if (poll(&(struct pollfd){keeper, POLLIN, 0}, 1, RETRY_MS) > 0)
            return fail(error, DCD_DISCONNECTED, "the daemon has ended; see its log");
        json_t *stats;
        const dcd_code code = fetch_stats(&brief, &stats, error);
        if (code == DCD_DISCONNECTED) continue;
        TRY(code);
        const bool replaced = number_at(stats, "epoch") > epoch;
        const bool spare = json_is_true(value_at(stats, "spare"));
        if (replaced && !spare)
            printf("Engine %" PRIu64 ", version %s, took over %zu clients in %.1f s.\n",
                   number_at(stats, "engine_pid"), text_at(stats, "version"),
                   json_array_size(value_at(stats, "clients")), (double)(now_ns() - start) / 1e9);
        json_decref(stats);
        if (replaced && spare)
            return fail(error, DCD_IO,
                        "the program on disk did not start, so the last one that did has taken "
                        "over again; see the daemon's log");
        if (replaced) return DCD_OK;
    }
    return fail(error, DCD_TIMEOUT, "no new engine has started yet; see the daemon's log");
}

static dcd_code run_restart(const invocation *given, dcd_error *error) {
    json_t *stats;
    TRY(fetch_stats(given, &stats, error));
    const uint64_t epoch = number_at(stats, "epoch");
    int keeper = (int)syscall(SYS_pidfd_open, (pid_t)number_at(stats, "keeper_pid"), 0);
    json_decref(stats);
    dcd_code code = dcd_restart(given->stats_url, &given->options, error);
    if (code == DCD_OK) code = wait_for_successor(given, epoch, keeper, error);
    close_fd(&keeper);
    return code;
}

const command restart_command = {
    .name = "restart",
    .usage = "",
    .summary = "Replace the engine, keeping all memory and clients",
    .details =
        "The engine finishes the work that it has started, and the program now on disk takes\n"
        "over. Returns once that answers. If that program finds that it could not start, nothing\n"
        "changes. For root and the daemon's own user.",
    .run = run_restart,
};
