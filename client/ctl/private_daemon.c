#include "client/ctl/private_daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_WORDS = 32, ATTEMPT_MS = 50, START_SECONDS = 90, EXIT_NOT_RUN = 127 };

#define SOCKET_NAME "decoded.sock"
#define FOLDER_PATTERN "/decoded-XXXXXX"

static dcd_code make_folder(private_daemon *daemon, dcd_error *error) {
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' ||
        strlen(parent) + sizeof FOLDER_PATTERN > sizeof daemon->folder)
        parent = "/tmp";
    snprintf(daemon->folder, sizeof daemon->folder, "%s" FOLDER_PATTERN, parent);
    if (!mkdtemp(daemon->folder)) return fail_errno(error, "cannot make a folder in %s", parent);
    snprintf(daemon->url.text, sizeof daemon->url.text, IPC_SCHEME "%s/" SOCKET_NAME,
             daemon->folder);
    snprintf(daemon->stats_url.text, sizeof daemon->stats_url.text,
             IPC_SCHEME "%s/" SOCKET_NAME STATS_SUFFIX, daemon->folder);
    return DCD_OK;
}

static dcd_code spawn(private_daemon *daemon, const char *program, const char *const *flags,
                      dcd_error *error) {
    const char *words[MAX_WORDS + 1] = {program, "--listen", daemon->url.text, "--stats",
                                        daemon->stats_url.text};
    for (int count = 5; *flags; flags++) {
        if (count == MAX_WORDS) return fail(error, DCD_LIMIT, "too many flags for the daemon");
        words[count++] = *flags;
    }
    const pid_t parent = getpid();
    daemon->pid = fork();
    if (daemon->pid < 0) return fail_errno(error, "cannot start %s", program);
    if (daemon->pid > 0) return DCD_OK;
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent)
        execv(program, (char *const *)words);
    _exit(EXIT_NOT_RUN);
}

static dcd_code wait_until_ready(private_daemon *daemon, dcd_error *error) {
    const dcd_options options = DCD_OPTIONS(.connect_ms = ATTEMPT_MS);
    const uint64_t deadline = now_ns() + START_SECONDS * UINT64_C(1000000000);
    for (;;) {
        dcd_client *client;
        const dcd_code code = dcd_connect(daemon->url.text, &options, &client, error);
        dcd_close(client);
        if (code != DCD_DISCONNECTED || now_ns() > deadline) return code;
        if (waitpid(daemon->pid, NULL, WNOHANG) == daemon->pid) {
            daemon->pid = 0;
            return fail(error, DCD_DISCONNECTED, "the daemon did not start; its log is above");
        }
    }
}

dcd_code private_daemon_start(private_daemon *daemon, const char *const *flags, dcd_error *error) {
    char program[PATH_MAX];
    *daemon = (private_daemon){0};
    TRY(sibling_program("decoded", program, error));
    TRY(make_folder(daemon, error));
    dcd_code code = spawn(daemon, program, flags, error);
    if (code == DCD_OK) code = wait_until_ready(daemon, error);
    if (code != DCD_OK) private_daemon_stop(daemon);
    return code;
}

bool private_daemon_stop(private_daemon *daemon) {
    static const char *const files[] = {SOCKET_NAME, SOCKET_NAME DESCRIPTOR_SUFFIX,
                                        SOCKET_NAME STATS_SUFFIX};
    int status = -1;
    if (daemon->pid > 0 && kill(daemon->pid, SIGTERM) == 0)
        TEMP_FAILURE_RETRY(waitpid(daemon->pid, &status, 0));
    daemon->pid = 0;
    int folder = open(daemon->folder, O_DIRECTORY | O_CLOEXEC);
    for (size_t i = 0; folder >= 0 && i < COUNT_OF(files); i++) unlinkat(folder, files[i], 0);
    close_fd(&folder);
    rmdir(daemon->folder);
    return status == 0;
}
