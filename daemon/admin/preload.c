#include "daemon/admin/preload.h"

#include "daemon/log.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_WORDS = 12 };

bool preload_done(const preload *p) {
    return p->ledger->loads_done >=
           (uint64_t)p->settings->load.count + (uint64_t)p->settings->model.count;
}

/* The next one: those of --load come first, then those of --model. */
static const checkpoint_setting *next_checkpoint(const preload *p, bool *is_model) {
    const checkpoint_list *loads = &p->settings->load;
    const int done = (int)p->ledger->loads_done;
    *is_model = done >= loads->count;
    return *is_model ? &p->settings->model.items[done - loads->count] : &loads->items[done];
}

static dcd_code start_loader(preload *p, const checkpoint_setting *load, bool is_model,
                             dcd_error *error) {
    ledger *book = p->ledger;
    char decodectl[PATH_MAX];
    TRY(sibling_program("decodectl", decodectl, error));
    /* The last engine's loader may have published just before that engine ended. */
    const bool again = book->loads_started > book->loads_done;
    book->loads_started = book->loads_done + 1;
    const char *words[MOST_WORDS] = {decodectl, "--url", config_local_url(p->settings)};
    const char **rest = words + 3;
    *rest++ = is_model ? "model" : "load";
    if (is_model) *rest++ = "add";
    if (load->prefix[0]) {
        *rest++ = is_model ? "--name" : "--prefix";
        *rest++ = load->prefix;
    }
    if (again) *rest++ = is_model ? "--if-absent" : "--replace";
    *rest++ = "--";
    *rest = load->path;

    log_line("loading %s", load->path);
    p->output = memfd_create("decoded-loader", MFD_CLOEXEC);
    p->output_read = 0;
    const pid_t self = getpid(), child = p->output < 0 ? -1 : fork();
    if (child < 0) return fail_errno(error, "cannot start %s", decodectl);
    p->loader = child;
    if (child > 0) return DCD_OK;
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == self &&
        dup2(p->output, STDOUT_FILENO) >= 0 && dup2(p->output, STDERR_FILENO) >= 0)
        execv(decodectl, (char *const *)words);
    _exit(EXIT_FAILURE);
}

/* Through the log, which unlike the loader's own writing neither waits nor fails. */
static void relay_output(preload *p, bool ended) {
    char text[900];
    for (ssize_t size; (size = pread(p->output, text, sizeof text, p->output_read)) > 0;) {
        const char *end = memchr(text, '\n', (size_t)size);
        if (!end && !ended && size < (ssize_t)sizeof text) return;
        const int length = (int)(end ? end - text : size);
        log_line("%.*s", length, text);
        p->output_read += length + (end != NULL);
    }
}

dcd_code preload_continue(preload *p, dcd_error *error) {
    bool is_model;
    const checkpoint_setting *load = next_checkpoint(p, &is_model);
    if (!p->loader) return start_loader(p, load, is_model, error);
    int status = -1;
    const bool ended = waitpid(p->loader, &status, WNOHANG) != 0;
    relay_output(p, ended);
    if (!ended) return DCD_OK;
    close_fd(&p->output);
    p->loader = 0;
    if (status != 0)
        return fail(error, DCD_IO, "--%s: cannot load %s", is_model ? "model" : "load", load->path);
    p->ledger->loads_done++;
    return DCD_OK;
}

void preload_cancel(preload *p) {
    if (p->loader) kill(p->loader, SIGKILL);
    p->loader = 0;
}
