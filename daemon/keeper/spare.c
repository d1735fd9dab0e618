/* The spare's libraries are preloaded, and the loader then takes them for those of the same names.
 * The C library stays the system's, since it must match the loader, and so does the GPU's driver,
 * which must match the kernel. */
#include "daemon/keeper/spare.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#ifndef MFD_EXEC
#define MFD_EXEC 0x10U
#endif

#define FD_FOLDER "/proc/self/fd/"

/* Takes `fd` and `path`. */
static void append(spare *to, file_role role, int fd, char *path, int original) {
    if (fd < 0 || !path || to->count == MAX_SPARE_FILES) {
        close_fd(&fd);
        free(path);
        return;
    }
    to->files[to->count].role = role;
    to->files[to->count].fd = fd;
    to->files[to->count].path = path;
    fstat(original, &to->files[to->count++].on_disk);
}

/* A copy, since a file may be overwritten where it lies. Where the system lets no memory be run as
 * a program, the file itself. */
static int copy_of(int file) {
    int copy = memfd_create("decoded", MFD_CLOEXEC | MFD_EXEC);
    if (copy < 0 && errno == EINVAL) copy = memfd_create("decoded", MFD_CLOEXEC);
    off_t at = 0;
    ssize_t sent = -1;
    while (copy >= 0 && (sent = sendfile(copy, file, &at, INT32_MAX / 2)) > 0) continue;
    char path[32];
    snprintf(path, sizeof path, FD_FOLDER "%d", copy);
    /* A file that is open for writing cannot be run. */
    const int readable = sent == 0 ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    close_fd(&copy);
    return readable >= 0 ? readable : fcntl(file, F_DUPFD_CLOEXEC, 0);
}

void spare_add(spare *copy, const frame *offer) {
    if (offer->fds[0] < 0 || (copy->count == 0) != (offer->key == FILE_PROGRAM)) return;
    append(copy, (file_role)offer->key, copy_of(offer->fds[0]),
           strndup(offer->size ? offer->data : "", offer->size), offer->fds[0]);
}

void spare_clear(spare *copy) {
    while (copy->count > 0) {
        close(copy->files[--copy->count].fd);
        free(copy->files[copy->count].path);
    }
}

bool spare_is_on_disk(const spare *copy, const char *program) {
    for (int i = 0; i < copy->count; i++) {
        const struct stat *then = &copy->files[i].on_disk;
        struct stat now;
        if (stat(i == 0 ? program : copy->files[i].path, &now) != 0 || now.st_dev != then->st_dev ||
            now.st_ino != then->st_ino || now.st_ctim.tv_sec != then->st_ctim.tv_sec ||
            now.st_ctim.tv_nsec != then->st_ctim.tv_nsec)
            return false;
    }
    return true;
}

void spare_run(const spare *copy, char *const *words) {
    char libraries[MAX_SPARE_FILES * 32] = "", backend[32] = "";
    for (int i = 1; i < copy->count; i++) {
        const int fd = copy->files[i].fd;
        fcntl(fd, F_SETFD, 0);
        if (copy->files[i].role == FILE_BACKEND)
            sprintf(backend, FD_FOLDER "%d", fd);
        else
            sprintf(strchr(libraries, '\0'), FD_FOLDER "%d ", fd);
    }
    const char *preloaded = getenv("LD_PRELOAD");
    if (setenv(SPARE_PRELOAD_VARIABLE, preloaded ? preloaded : "", 1) == 0 &&
        setenv(SPARE_VARIABLE, backend, 1) == 0 && setenv("LD_PRELOAD", libraries, 1) == 0)
        fexecve(copy->files[0].fd, words, environ);
}

/* ---- In an engine ---- */

static spare own_files;

static void note_file(file_role role, const char *path) {
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    append(&own_files, role, fd, strdup(path), fd);
}

static int note_library(struct dl_phdr_info *loaded, size_t size, void *unused) {
    static const char system_part[] = "*/@(ld[-.6]*|lib@(c|m|dl|rt|pthread|resolv).so*)";
    (void)size, (void)unused;
    if (strchr(loaded->dlpi_name, '/') && fnmatch(system_part, loaded->dlpi_name, FNM_EXTMATCH))
        note_file(FILE_LIBRARY, loaded->dlpi_name);
    return 0;
}

bool spare_begin(const char **backend_path) {
    const char *backend = getenv(SPARE_VARIABLE), *preloaded = getenv(SPARE_PRELOAD_VARIABLE);
    if (!backend || !preloaded) {
        note_file(FILE_PROGRAM, "/proc/self/exe");
        if (own_files.count > 0) dl_iterate_phdr(note_library, NULL);
        return false;
    }
    /* Its children, such as a restart's check of the program on disk, get their own libraries. */
    setenv("LD_PRELOAD", preloaded, 1);
    prctl(PR_SET_NAME, "decoded");
    *backend_path = backend[0] ? backend : NULL;
    return true;
}

void spare_offer(int link, const void *backend) {
    Dl_info library, program;
    if (own_files.count > 0 && dladdr(backend, &library) && dladdr(&own_files, &program) &&
        library.dli_fbase != program.dli_fbase)
        note_file(FILE_BACKEND, library.dli_fname);
    for (int i = 0; i < own_files.count; i++) {
        char *path = own_files.files[i].path;
        const frame offer = {FRAME_FILE,
                             own_files.files[i].role,
                             path,
                             (uint32_t)strlen(path),
                             {own_files.files[i].fd, -1}};
        frame_send(link, &offer);
    }
    spare_clear(&own_files);
}
