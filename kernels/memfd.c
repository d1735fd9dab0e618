/* Sealed memfds. Linux answers a reservation that it cannot meet by killing a process, so the free
 * memory of the machine and of our control group is read first. */
#include "kernels/memfd.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { HEADROOM = 64 << 20, LINE_BYTES = 1024 };

#define CGROUP_ROOT "/sys/fs/cgroup"

/* What follows `key` on the first line that starts with it. */
static bool read_field(const char *folder, const char *name, const char *key,
                       char value[LINE_BYTES]) {
    char path[PATH_MAX], line[LINE_BYTES];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    bool found = false;
    while (!found && fgets(line, sizeof line, file)) found = !strncmp(line, key, strlen(key));
    fclose(file);
    if (!found) return false;
    line[strcspn(line, "\n")] = '\0';
    snprintf(value, LINE_BYTES, "%s", line + strlen(key));
    return true;
}

/* -1 if there is no such number. */
static int64_t read_number(const char *folder, const char *name, const char *key) {
    char text[LINE_BYTES], *end;
    if (!read_field(folder, name, key, text)) return -1;
    const int64_t number = strtoll(text, &end, 10);
    return end == text ? -1 : number;
}

/* The group's limit less what it uses, not counting the file cache, which can be dropped. */
static int64_t cgroup_available(const char *folder) {
    const int64_t limit = read_number(folder, "memory.max", "");
    if (limit < 0) return INT64_MAX;
    return limit - read_number(folder, "memory.current", "") +
           read_number(folder, "memory.stat", "active_file ") +
           read_number(folder, "memory.stat", "inactive_file ");
}

static int64_t available_memory(void) {
    const int64_t kib = read_number("/proc", "meminfo", "MemAvailable:");
    int64_t available = kib < 0 ? INT64_MAX : kib * 1024;

    char folder[sizeof CGROUP_ROOT + LINE_BYTES] = CGROUP_ROOT;
    char *group = folder + strlen(CGROUP_ROOT);
    read_field("/proc/self", "cgroup", "0::", group);
    for (;;) {
        const int64_t in_group = cgroup_available(folder);
        if (in_group < available) available = in_group;
        char *last = strrchr(group, '/');
        if (!last) return available;
        *last = '\0';
    }
}

dcd_code check_host_room(uint64_t size, dcd_error *error) {
    const int64_t available = available_memory();
    const uint64_t spare = available > HEADROOM ? (uint64_t)available - HEADROOM : 0;
    if (size > spare)
        return fail(error, DCD_OUT_OF_MEMORY,
                    "%" PRIu64 " bytes of host memory were asked for and %" PRIu64 " are free",
                    size, spare);
    return DCD_OK;
}

dcd_code memfd_reserve(int fd, uint64_t size, dcd_error *error) {
    while (fallocate(fd, 0, 0, (off_t)size) != 0) {
        if (errno == EOPNOTSUPP) break;
        if (errno == ENOSPC) errno = ENOMEM;
        if (errno != EINTR) return fail_errno(error, "reserving %" PRIu64 " bytes", size);
    }
    return DCD_OK;
}

static dcd_code size_and_seal(int fd, uint64_t size, bool reserved, dcd_error *error) {
    if (reserved) TRY(check_host_room(size, error));
    if (reserved) TRY(memfd_reserve(fd, size, error));
    if (ftruncate(fd, (off_t)size) != 0) return fail_errno(error, "sizing a memfd");
    if (fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return fail_errno(error, "sealing a memfd");
    return DCD_OK;
}

static dcd_code create(const char *name, uint64_t size, bool reserved, int *fd, dcd_error *error) {
    if (size == 0) return fail(error, DCD_BAD_ARGUMENT, "shared memory cannot have 0 bytes");
    const int created = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (created < 0) return fail_errno(error, "creating a memfd");
    const dcd_code code = size_and_seal(created, size, reserved, error);
    if (code != DCD_OK) {
        close(created);
        return code;
    }
    *fd = created;
    return DCD_OK;
}

dcd_code sealed_memfd_create(const char *name, uint64_t size, int *fd, dcd_error *error) {
    return create(name, size, true, fd, error);
}

dcd_code sparse_memfd_create(const char *name, uint64_t size, int *fd, dcd_error *error) {
    return create(name, size, false, fd, error);
}

static dcd_code check_seals(int fd, dcd_error *error) {
    /* Seals first: unlike fstatfs, that call never waits on a file system of the sender's. */
    const int seals = fcntl(fd, F_GET_SEALS);
    if (seals < 0 || !(seals & F_SEAL_SHRINK))
        return fail(error, DCD_BAD_ARGUMENT,
                    "the descriptor is not a memfd sealed with F_SEAL_SHRINK");
    if ((seals & (F_SEAL_WRITE | F_SEAL_FUTURE_WRITE)) ||
        (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDWR)
        return fail(error, DCD_BAD_ARGUMENT, "the memfd must be readable and writable");
    /* A hole punched into huge pages raises SIGBUS once their pool is empty. */
    struct statfs system;
    if (fstatfs(fd, &system) == 0 && system.f_type == HUGETLBFS_MAGIC)
        return fail(error, DCD_BAD_ARGUMENT, "a memfd made with MFD_HUGETLB cannot be shared");
    return DCD_OK;
}

dcd_code sealed_memfd_map(int fd, uint64_t size, char **memory, dcd_error *error) {
    if (size == 0) return fail(error, DCD_BAD_ARGUMENT, "shared memory cannot have 0 bytes");
    TRY(check_seals(fd, error));
    struct stat status;
    if (fstat(fd, &status) != 0) return fail_errno(error, "reading a memfd's size");
    if ((uint64_t)status.st_size < size)
        return fail(error, DCD_BAD_ARGUMENT, "the memfd has %" PRIu64 " bytes and needs %" PRIu64,
                    (uint64_t)status.st_size, size);
    void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) return fail_errno(error, "mapping %" PRIu64 " bytes", size);
    *memory = mapped;
    return DCD_OK;
}
