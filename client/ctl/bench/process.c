#include "client/ctl/bench/process.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { NAP_US = 1000 };

void *share(size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory != MAP_FAILED) return memory;
    fputs("decodectl: out_of_memory: no host memory\n", stderr);
    exit(EXIT_FAILURE);
}

void unshare_memory(void *memory, size_t size) { munmap(memory, size); }

void nap(void) { usleep(NAP_US); }

dcd_code process_start(process *child, process_body *body, void *context, dcd_error *error) {
    const pid_t parent = getpid();
    fflush(NULL);
    const pid_t pid = fork();
    if (pid < 0) return fail_errno(error, "cannot start a process");
    if (pid > 0) {
        child->pid = pid;
        return DCD_OK;
    }
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) != 0 || getppid() != parent) _exit(EXIT_FAILURE);
    child->error.code = body(child, context, &child->error);
    _exit(EXIT_SUCCESS);
}

/* Says whether it has ended. */
static bool reap(process *child, int options) {
    int status = 0;
    if (child->pid == 0) return true;
    if (TEMP_FAILURE_RETRY(waitpid(child->pid, &status, options)) == 0) return false;
    child->pid = 0;
    if (WIFSIGNALED(status))
        error_format(&child->error, DCD_IO, "a process died: %s", strsignal(WTERMSIG(status)));
    else if (status != 0)
        error_format(&child->error, DCD_IO, "a process exited with %d", WEXITSTATUS(status));
    return true;
}

dcd_code process_join(process *child, dcd_error *error) {
    reap(child, 0);
    if (error && child->error.code != DCD_OK) *error = child->error;
    return child->error.code;
}

dcd_code process_await(process *child, dcd_error *error) {
    while (!child->ready) {
        if (reap(child, WNOHANG)) return process_join(child, error);
        nap();
    }
    return DCD_OK;
}

static sigset_t endings(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTERM);
    sigaddset(&set, SIGINT);
    sigaddset(&set, SIGHUP);
    return set;
}

dcd_code helper_start(process_body *body, void *context, process **helper, dcd_error *error) {
    process *child = share(sizeof *child);
    const sigset_t blocked = endings();
    sigset_t before;
    sigprocmask(SIG_BLOCK, &blocked, &before);
    dcd_code code = process_start(child, body, context, error);
    sigprocmask(SIG_SETMASK, &before, NULL);
    if (code == DCD_OK) code = process_await(child, error);
    if (code == DCD_OK)
        *helper = child;
    else
        helper_stop(child);
    return code;
}

void helper_hold(process *self) {
    const sigset_t awaited = endings();
    int number;
    self->ready = true;
    sigwait(&awaited, &number);
}

void helper_stop(process *helper) {
    if (!helper) return;
    dcd_error error;
    if (helper->pid && kill(helper->pid, SIGTERM) == 0 && process_join(helper, &error) != DCD_OK)
        warn("while cleaning up: %s", error.message);
    unshare_memory(helper, sizeof *helper);
}
