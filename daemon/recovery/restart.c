#include "daemon/recovery/restart.h"

#include "daemon/admin/checks.h"
#include "daemon/log.h"

#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHECK_SECONDS = 20 };

/* Returns an errno. */
static int spawn_check(engine *e) {
    restart_check *check = &e->check;
    char variable[64];
    const char *named = e->settings.backend;
    snprintf(variable, sizeof variable, CHECK_VARIABLE "=%s",
             strcmp(named, "auto") == 0 ? e->api->name : named);
    size_t count = 0;
    while (environ[count]) count++;
    char **variables = calloc(count + 2, sizeof *variables);
    if (!variables) return ENOMEM;
    variables[0] = variable;
    memcpy(variables + 1, environ, count * sizeof *variables);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    check->log = memfd_create("decoded-check", MFD_CLOEXEC);
    int result = check->log < 0
                     ? errno
                     : posix_spawn_file_actions_adddup2(&actions, check->log, STDERR_FILENO);
    char *const *words = e->settings.words;
    if (result == 0) result = posix_spawn(&check->pid, words[0], &actions, NULL, words, variables);
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
    return result;
}

static dcd_code refuse(const engine *e, const char *cause, dcd_error *error) {
    error_format(error, DCD_IO, "not restarting, since %s could not take over: %s",
                 e->settings.words[0], cause);
    log_line("%s", error->message);
    return DCD_IO;
}

static void answer(const engine *e, exchange *asker, dcd_code code, const dcd_error *error) {
    if (!asker) return;
    wire_writer reply;
    wire_begin(&reply);
    wire_put_uint(&reply, "epoch", e->journal.ledger->epoch);
    exchange_answer(asker, &reply, code, error);
}

dcd_code restart_begin(engine *e, exchange *asker, dcd_error *error) {
    if (e->phase != SERVING) {
        answer(e, asker, DCD_OK, NULL);
        return DCD_OK;
    }
    if (e->check.pid) return fail(error, DCD_BUSY, "another restart is under way");
    e->check = (restart_check){
        .log = -1, .asker = asker, .ends_ns = now_ns() + NS_PER_MS * 1000 * CHECK_SECONDS};
    const int result = spawn_check(e);
    if (result == 0) return DCD_OK;
    e->check.pid = 0;
    close_fd(&e->check.log);
    return refuse(e, strerror(result), error);
}

/* The first line that the check logged, or else how it ended. */
static dcd_code refuse_with_log(const engine *e, int status, dcd_error *error) {
    char text[DCD_MESSAGE_SIZE] = "";
    if (pread(e->check.log, text, sizeof text - 1, 0) <= 0) {
        if (WIFSIGNALED(status)) return refuse(e, strsignal(WTERMSIG(status)), error);
        snprintf(text, sizeof text, "it ended with status %d", WEXITSTATUS(status));
    }
    text[strcspn(text, "\n")] = '\0';
    return refuse(e, text, error);
}

void restart_tick(engine *e, uint64_t now) {
    restart_check *check = &e->check;
    if (!check->pid) return;
    int status = -1;
    const bool running = waitpid(check->pid, &status, WNOHANG) == 0, wanted = e->phase == SERVING;
    if (running && wanted && now < check->ends_ns) return;
    if (running) kill(check->pid, SIGKILL); /* not waited for: it may be stuck on a disk */

    dcd_error error;
    dcd_code code = DCD_OK;
    if (wanted && running)
        code = refuse(e, "its check did not end", &error);
    else if (wanted && status != 0)
        code = refuse_with_log(e, status, &error);
    else
        engine_drain(e, true);
    answer(e, check->asker, code, &error);
    close_fd(&check->log);
    check->pid = 0;
}
