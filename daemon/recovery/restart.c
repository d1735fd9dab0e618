#include "daemon/recovery/restart.h"

#include "daemon/log.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CHECK_SECONDS = 20 };

/* Returns an errno. */
static int spawn_check(restart_check *check, const char *backend_name) {
    char variable[64];
    const char *named = check->settings->backend;
    snprintf(variable, sizeof variable, CHECK_VARIABLE "=%s",
             strcmp(named, "auto") == 0 ? backend_name : named);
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
    char *const *words = check->settings->words;
    if (result == 0) result = posix_spawn(&check->pid, words[0], &actions, NULL, words, variables);
    posix_spawn_file_actions_destroy(&actions);
    free(variables);
    return result;
}

static dcd_code refuse(const restart_check *check, const char *cause, dcd_error *error) {
    error_format(error, DCD_IO, "not restarting, since %s could not take over: %s",
                 check->settings->words[0], cause);
    log_line("%s", error->message);
    return DCD_IO;
}

dcd_code restart_check_begin(restart_check *check, const config *settings, const char *backend_name,
                             dcd_error *error) {
    if (check->pid) return fail(error, DCD_BUSY, "another restart is under way");
    *check = (restart_check){
        .settings = settings, .log = -1, .ends_ns = now_ns() + NS_PER_MS * 1000 * CHECK_SECONDS};
    const int result = spawn_check(check, backend_name);
    if (result == 0) return DCD_OK;
    check->pid = 0;
    close_fd(&check->log);
    return refuse(check, strerror(result), error);
}

/* The first line that the check logged, or else how it ended. */
static dcd_code refuse_with_log(const restart_check *check, int status, dcd_error *error) {
    char text[DCD_MESSAGE_SIZE] = "";
    if (pread(check->log, text, sizeof text - 1, 0) <= 0) {
        if (WIFSIGNALED(status)) return refuse(check, strsignal(WTERMSIG(status)), error);
        snprintf(text, sizeof text, "it ended with status %d", WEXITSTATUS(status));
    }
    text[strcspn(text, "\n")] = '\0';
    return refuse(check, text, error);
}

bool restart_check_ended(restart_check *check, bool wanted, uint64_t now, dcd_code *code,
                         dcd_error *error) {
    if (!check->pid) return false;
    int status = -1;
    const bool running = waitpid(check->pid, &status, WNOHANG) == 0;
    if (running && wanted && now < check->ends_ns) return false;
    if (running) kill(check->pid, SIGKILL); /* not waited for: it may be stuck on a disk */

    *code = DCD_OK;
    if (wanted && running)
        *code = refuse(check, "its check did not end", error);
    else if (wanted && status != 0)
        *code = refuse_with_log(check, status, error);
    close_fd(&check->log);
    check->pid = 0;
    return true;
}
