/* Preloaded, this makes Linux look older than 6.5, which brought SO_PEERPIDFD. */
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PEER_PIDFD = 77 };

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): those are reserved */
int getsockopt(int socket, int level, int option, void *value, socklen_t *size) {
    if (level != SOL_SOCKET || option != PEER_PIDFD)
        return (int)syscall(SYS_getsockopt, socket, level, option, value, size);
    errno = ENOPROTOOPT;
    return -1;
}
