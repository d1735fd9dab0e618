#include "proto/wire/keepalive.h"

#include <dirent.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/socket.h>

enum { PROBE_S = 5, SILENCE_MS = 20000 };

typedef union address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} address;

/* 0 if the descriptor has no such address. */
static uint16_t port_of(int fd, int peer) {
    address found = {.v6 = {0}};
    socklen_t size = sizeof found;
    if ((peer ? getpeername(fd, &found.any, &size) : getsockname(fd, &found.any, &size)) != 0)
        return 0;
    if (found.any.sa_family == AF_INET6) return found.v6.sin6_port;
    return found.any.sa_family == AF_INET ? found.v4.sin_port : 0;
}

void keepalive_tighten(uint16_t own_port, uint16_t peer_port) {
    const int on = 1, probe = PROBE_S, silence = SILENCE_MS;
    DIR *descriptors = own_port ? opendir("/proc/self/fd") : NULL;
    if (!descriptors) return;
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        const int fd = (int)strtol(entry->d_name, NULL, 10);
        if (port_of(fd, 0) != own_port || port_of(fd, 1) != peer_port) continue;
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &probe, sizeof probe);
        setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &probe, sizeof probe);
        setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &silence, sizeof silence);
        setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    }
    closedir(descriptors);
}
