/* The lock of ipc://FOLDER/NAME is on the file FOLDER/.NAME.lock, which containers that share the
 * folder share too. That of a TCP address is an abstract socket, which like a port belongs to the
 * network namespace. The kernel lets go of both when the keeper ends. */
#include "daemon/keeper/addresses.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static url_text lock_path(const char *url) {
    const char *path = ipc_path(url), *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    url_text lock;
    snprintf(lock.text, sizeof lock.text, "%.*s.%s.lock", (int)(name - path), path, name);
    return lock;
}

/* These return an errno, which is EADDRINUSE if the lock is taken. */

static int lock_file(const char *path, int *fd) {
    for (;;) {
        struct stat locked, named;
        *fd = open(path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
        /* A folder that cannot be used is a wrong setting, which the engine explains. */
        if (*fd < 0) return lstat(path, &named) == 0 ? errno : 0;
        if (flock(*fd, LOCK_EX | LOCK_NB) != 0) return errno == EWOULDBLOCK ? EADDRINUSE : errno;
        /* Its last holder may have removed it meanwhile. */
        if (fstat(*fd, &locked) != 0 || locked.st_nlink > 0) return 0;
        close_fd(fd);
    }
}

static int lock_port(const char *url, int *fd) {
    host_and_port parts;
    if (split_address(strstr(url, "://") + 3, &parts, NULL) != DCD_OK) return EINVAL;
    if (strcmp(parts.port, "0") == 0) return 0;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "decoded %s %.80s", parts.port,
             parts.host);
    *fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return *fd >= 0 && bind(*fd, (const struct sockaddr *)&name, sizeof name) == 0 ? 0 : errno;
}

static dcd_code claim(addresses *claimed, const url_list *list, dcd_error *error) {
    for (int i = 0; i < list->count; i++) {
        const char *url = list->urls[i].text;
        int fd = -1;
        const int result =
            ipc_path(url) ? lock_file(lock_path(url).text, &fd) : lock_port(url, &fd);
        if (result != 0) close_fd(&fd);
        if (result == EADDRINUSE)
            return fail(error, DCD_IO, "cannot listen on %s: another daemon has it", url);
        if (result != 0)
            return fail(error, DCD_IO, "cannot lock %s: %s (is another daemon running?)",
                        ipc_path(url) ? lock_path(url).text : url, strerror(result));
        claimed->held[claimed->count].url = url;
        claimed->held[claimed->count++].lock = fd;
    }
    return DCD_OK;
}

dcd_code addresses_claim(addresses *claimed, const config *settings, dcd_error *error) {
    claimed->count = 0;
    TRY(claim(claimed, &settings->listen, error));
    return claim(claimed, &settings->stats, error);
}

static void remove_socket(const char *url, const char *suffix) {
    struct sockaddr_un address;
    if (unix_address(url, suffix, &address, NULL) == DCD_OK) unlink(address.sun_path);
}

void addresses_release(addresses *claimed, bool served) {
    for (int i = 0; i < claimed->count; i++) {
        const char *url = claimed->held[i].url;
        if (served) remove_socket(url, "");
        if (served) remove_socket(url, DESCRIPTOR_SUFFIX);
        if (ipc_path(url) && claimed->held[i].lock >= 0) unlink(lock_path(url).text);
        close_fd(&claimed->held[i].lock);
    }
    claimed->count = 0;
}
