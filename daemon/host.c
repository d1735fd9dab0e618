#include "daemon/host.h"

#include <sys/resource.h>
#include <sys/select.h>
#include <unistd.h>

enum { FDS_FOR_CONNECTIONS = 4096 };

dcd_code admit_fd(int fd, dcd_error *error) {
    struct rlimit limit = {.rlim_cur = FD_SETSIZE};
    getrlimit(RLIMIT_NOFILE, &limit);
    const int most = limit.rlim_cur < INT32_MAX ? (int)limit.rlim_cur : INT32_MAX;
    const int kept = most / 4 < FDS_FOR_CONNECTIONS ? most / 4 : FDS_FOR_CONNECTIONS;
    /* A new descriptor gets the lowest free number, so its number says how many are in use. */
    if (fd < most - kept) return DCD_OK;
    return fail(error, DCD_OUT_OF_MEMORY,
                "the daemon is out of file descriptors, with %d in use; raise its RLIMIT_NOFILE",
                fd);
}

bool is_administrator(uid_t uid) { return uid == 0 || uid == geteuid(); }
