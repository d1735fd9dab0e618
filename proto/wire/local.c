#include "proto/wire/local.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

const char *ipc_path(const char *url) {
    return strncmp(url, IPC_SCHEME, strlen(IPC_SCHEME)) == 0 ? url + strlen(IPC_SCHEME) : NULL;
}

dcd_code user_url(bool create_folder, url_text *url, dcd_error *error) {
    const char *runtime = secure_getenv("XDG_RUNTIME_DIR");
    char folder[sizeof url->text / 2];
    if (runtime && runtime[0] == '/')
        snprintf(folder, sizeof folder, "%s/decoded", runtime);
    else
        snprintf(folder, sizeof folder, "/tmp/decoded-%u", (unsigned)geteuid());
    snprintf(url->text, sizeof url->text, IPC_SCHEME "%s/decoded.sock", folder);

    if (create_folder && mkdir(folder, S_IRWXU) != 0 && errno != EEXIST)
        return fail_errno(error, "cannot make %s", folder);
    struct stat status;
    if (lstat(folder, &status) == 0 && (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
                                        (status.st_mode & (S_IRWXG | S_IRWXO))))
        return fail(error, DCD_DENIED,
                    "%s is not a folder private to this user; remove it, or give a URL", folder);
    return DCD_OK;
}

dcd_code default_url(url_text *url, dcd_error *error) {
    const char *given = secure_getenv("DECODED_URL");
    if (given && given[0]) {
        snprintf(url->text, sizeof url->text, "%s", given);
        return DCD_OK;
    }
    TRY(user_url(false, url, error));
    if (access(url->text + strlen(IPC_SCHEME), F_OK) != 0 &&
        access(&SYSTEM_URL[strlen(IPC_SCHEME)], F_OK) == 0)
        snprintf(url->text, sizeof url->text, SYSTEM_URL);
    return DCD_OK;
}

dcd_code unix_address(const char *url, const char *suffix, struct sockaddr_un *address,
                      dcd_error *error) {
    const char *path = ipc_path(url);
    if (!path) return fail(error, DCD_UNSUPPORTED, "%s is not a local (ipc://) URL", url);
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    const size_t room = sizeof address->sun_path;
    if ((size_t)snprintf(address->sun_path, room, "%s%s", path, suffix) >= room)
        return fail(error, DCD_BAD_ARGUMENT,
                    "%s%s is longer than a socket's path may be (%zu bytes)", path, suffix,
                    room - 1);
    return DCD_OK;
}

typedef union fd_control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(MAX_PASSED_FDS * sizeof(int))];
} fd_control;

ssize_t send_with_fds(int socket, const void *data, size_t size, const int *fds, int count) {
    fd_control control = {.bytes = {0}};
    struct iovec io = {(void *)data, size};
    struct msghdr message = {.msg_iov = &io, .msg_iovlen = 1};
    if (count > 0) {
        const size_t bytes = (size_t)count * sizeof(int);
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(bytes);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        control.header.cmsg_len = CMSG_LEN(bytes);
        memcpy(control.bytes + CMSG_LEN(0), fds, bytes);
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL));
}

ssize_t receive_with_fds(int socket, void *data, size_t size, int fds[MAX_PASSED_FDS]) {
    fd_control control = {.bytes = {0}};
    struct iovec io = {data, size};
    struct msghdr message = {
        .msg_iov = &io, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    for (int i = 0; i < MAX_PASSED_FDS; i++) fds[i] = -1;
    const ssize_t received = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
    if (received < 0) return received;
    if (message.msg_controllen >= CMSG_LEN(0) && control.header.cmsg_level == SOL_SOCKET &&
        control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, control.bytes + CMSG_LEN(0), control.header.cmsg_len - CMSG_LEN(0));
    if (!(message.msg_flags & MSG_CTRUNC)) return received;
    for (int i = 0; i < MAX_PASSED_FDS; i++) close_fd(&fds[i]);
    errno = EMFILE;
    return -1;
}

dcd_code sibling_program(const char *name, char path[PATH_MAX], dcd_error *error) {
    const size_t size = strlen(name) + 1;
    const ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - size);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash) return fail_errno(error, "cannot find this program's folder");
    memcpy(slash + 1, name, size);
    return access(path, X_OK) == 0 ? DCD_OK : fail_errno(error, "cannot run %s", path);
}

void close_fd(int *fd) {
    if (*fd >= 0) close(*fd);
    *fd = -1;
}

bool has_cores_to_spin(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) >= 4;
}

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}
