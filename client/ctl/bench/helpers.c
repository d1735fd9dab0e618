/* What a measurement needs besides its clients. Each runs in a process of its own; see process.h.
 */
#include "client/ctl/bench/bench.h"
#include "client/ctl/private_daemon.h"

#include <fcntl.h>
#include <ftw.h>
#include <netinet/in.h>
#include <nng/nng.h>
#include <nng/protocol/reqrep0/rep.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define MPS_PROGRAM "nvidia-cuda-mps-control"

typedef struct description {
    process process;
    target target;
} description;

static void copy_info(dcd_client *client, const char *key, char *text, size_t size) {
    const char *found = dcd_info_text(client, key);
    snprintf(text, size, "%s", found ? found : "");
}

static dcd_code ask_daemon(process *self, void *context, dcd_error *error) {
    (void)self;
    target *daemon = context;
    dcd_client *client;
    TRY(dcd_connect(daemon->url, &daemon->options, &client, error));
    copy_info(client, "backend", daemon->backend, sizeof daemon->backend);
    copy_info(client, "device.uuid", daemon->uuid, sizeof daemon->uuid);
    copy_info(client, "device.name", daemon->device, sizeof daemon->device);
    dcd_close(client);
    return DCD_OK;
}

dcd_code describe_target(target *daemon, dcd_error *error) {
    description *shared = share(sizeof *shared);
    shared->target = *daemon;
    dcd_code code = process_start(&shared->process, ask_daemon, &shared->target, error);
    if (code == DCD_OK) code = process_join(&shared->process, error);
    *daemon = shared->target;
    unshare_memory(shared, sizeof *shared);
    return code;
}

/* ---- Published weights ---- */

char *published_name(const char *address, op_id op, int tensor) {
    return format_text("%s.%s", address, op_table[op].tensors[tensor].name);
}

bool is_published(const load *l, int tensor) {
    if (l->weights == OWN_WEIGHTS || !(l->op->resident >> tensor & 1)) return false;
    return l->weights == SHARED_WEIGHTS || tensor != GEMV_ALPHA;
}

dcd_code publish_weights(process *self, void *context, dcd_error *error) {
    const worker *w = context;
    char *names[OP_MAX_TENSORS];
    dcd_tensor tensors[OP_MAX_TENSORS];
    size_t count = 0;
    dcd_client *client;
    snprintf(self->text.text, sizeof self->text.text, "bench-%llx", (unsigned long long)now_ns());
    TRY(dcd_connect(w->target->url, &w->target->options, &client, error));
    dcd_code code = DCD_OK;
    for (int i = 0; i < OP_MAX_TENSORS && code == DCD_OK; i++) {
        if (!is_published(w->load, i)) continue;
        names[count] = published_name(self->text.text, w->load->op->op, i);
        code = scene_upload(client, &w->scene->host.tensors[i], DCD_MEMORY_WEIGHTS,
                            &tensors[count++], error);
    }
    if (code == DCD_OK) code = dcd_publish(client, (const char **)names, tensors, count, 0, error);
    if (code == DCD_OK) {
        helper_hold(self);
        code = dcd_remove(client, (const char **)names, count, error);
    }
    while (count > 0) free(names[--count]);
    dcd_close(client);
    return code;
}

/* ---- The other end of the echo ---- */

static void *echo(void *argument) {
    const nng_socket *socket = argument;
    nng_msg *message;
    while (nng_recvmsg(*socket, &message, 0) == 0)
        if (nng_sendmsg(*socket, message, 0) != 0) nng_msg_free(message);
    return NULL;
}

dcd_code serve_echo(process *self, void *context, dcd_error *error) {
    (void)context;
    nng_socket socket;
    pthread_t thread;
    snprintf(self->text.text, sizeof self->text.text, "abstract://decoded-bench-%d", (int)getpid());
    int status = nng_rep0_open(&socket);
    if (status == 0) status = nng_listen(socket, self->text.text, NULL, 0);
    if (status != 0) return fail(error, DCD_IO, "the echo: %s", nng_strerror(status));
    if (pthread_create(&thread, NULL, echo, &socket) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot start the echo's thread");
    helper_hold(self);
    nng_close(socket);
    pthread_join(thread, NULL);
    return DCD_OK;
}

/* ---- A daemon and an MPS server of our own ---- */

/* `more` has up to four flags, and ends with NULL. */
static dcd_code start_like(const target *like, const char *const *more, private_daemon *daemon,
                           dcd_error *error) {
    const char *flags[9] = {"--backend", like->backend, "--device", "0"};
    for (int i = 0; more[i]; i++) flags[4 + i] = more[i];
    setenv("CUDA_VISIBLE_DEVICES", like->uuid, 1);
    return private_daemon_start(daemon, flags, error);
}

static dcd_code hold_daemon(process *self, private_daemon *daemon, dcd_error *error) {
    helper_hold(self);
    if (private_daemon_stop(daemon)) return DCD_OK;
    return fail(error, DCD_IO, "the private daemon did not shut down cleanly");
}

dcd_code run_private_daemon(process *self, void *context, dcd_error *error) {
    private_daemon daemon;
    TRY(start_like(context, (const char *const[]){NULL}, &daemon, error));
    self->text = daemon.url;
    return hold_daemon(self, &daemon, error);
}

dcd_code write_text(const char *file, const char *text, dcd_error *error) {
    int fd = open(file, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    const dcd_code code = fd >= 0 && dprintf(fd, "%s", text) == (int)strlen(text)
                              ? DCD_OK
                              : fail_errno(error, "cannot write %s", file);
    close_fd(&fd);
    return code;
}

static dcd_code find_port(url_text *url, dcd_error *error) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const bool found = fd >= 0 && bind(fd, (struct sockaddr *)&address, size) == 0 &&
                       getsockname(fd, (struct sockaddr *)&address, &size) == 0;
    const dcd_code code = found ? DCD_OK : fail_errno(error, "cannot find a free port");
    close_fd(&fd);
    snprintf(url->text, sizeof url->text, "tcp://127.0.0.1:%d", ntohs(address.sin_port));
    return code;
}

static dcd_code run_tcp_daemon(process *self, void *context, dcd_error *error) {
    const tcp_target *remote = context;
    char folder[] = "/tmp/decoded-bench-XXXXXX";
    TRY(find_port(&self->text, error));
    if (!mkdtemp(folder)) return fail_errno(error, "cannot make a folder in /tmp");
    char *file = format_text("%s/token", folder);
    const char *const flags[] = {"--listen", self->text.text, "--token-file", file, NULL};
    private_daemon daemon;
    dcd_code code = write_text(file, remote->token, error);
    if (code == DCD_OK) code = start_like(&remote->target, flags, &daemon, error);
    if (code == DCD_OK) code = hold_daemon(self, &daemon, error);
    unlink(file);
    rmdir(folder);
    free(file);
    return code;
}

dcd_code tcp_target_start(const target *like, tcp_target *remote, process **helper,
                          dcd_error *error) {
    unsigned long long secret[2];
    if (getentropy(secret, sizeof secret) != 0) return fail_errno(error, "cannot make a token");
    remote->target = *like;
    snprintf(remote->token, sizeof remote->token, "%016llx%016llx", secret[0], secret[1]);
    TRY(helper_start(run_tcp_daemon, remote, helper, error));
    remote->target.url = (*helper)->text.text;
    remote->target.options.auth = remote->token;
    return DCD_OK;
}

/* Runs MPS's control program on `input`, and says whether it succeeded. */
static bool control_mps(const char *option, const char *input) {
    char *const words[] = {MPS_PROGRAM, (char *)option, NULL};
    int ends[2], status = -1;
    pid_t pid;
    if (pipe2(ends, O_CLOEXEC) != 0) return false;
    dprintf(ends[1], "%s", input);
    close_fd(&ends[1]);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    if (posix_spawnp(&pid, MPS_PROGRAM, &actions, &attributes, words, environ) == 0)
        waitpid(pid, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
    close_fd(&ends[0]);
    return status == 0;
}

static int remove_entry(const char *name, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    remove(name);
    return 0;
}

dcd_code run_mps(process *self, void *context, dcd_error *error) {
    char *folder = self->text.text;
    snprintf(folder, sizeof self->text.text, "/tmp/decoded-mps-XXXXXX");
    if (!mkdtemp(folder)) return fail_errno(error, "cannot make a folder in /tmp");
    setenv("CUDA_VISIBLE_DEVICES", ((const target *)context)->uuid, 1);
    setenv(MPS_VARIABLE, folder, 1);
    setenv("CUDA_MPS_LOG_DIRECTORY", folder, 1);
    dcd_code code = DCD_OK;
    if (control_mps("-d", "")) {
        helper_hold(self);
        if (!control_mps(NULL, "quit\n")) code = fail(error, DCD_IO, "MPS did not quit");
    } else {
        code = fail(error, DCD_UNSUPPORTED, "cannot start " MPS_PROGRAM);
    }
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return code;
}
