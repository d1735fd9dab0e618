/* A fault of nng's listeners that a peer sets off by hanging up at the wrong moment. nng calls this
 * program's sendmsg in place of the usual one. */
#include <errno.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static bool is_tcp(int socket) {
    int protocol = 0;
    socklen_t size = sizeof protocol;
    return getsockopt(socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 &&
           protocol == IPPROTO_TCP;
}

/* When a handshake ends with "object closed", a listener of nng before 1.6 takes that for its own
 * closing and never accepts again, which would lock out every new client. So no hang-up may be
 * reported as that. EPIPE would be; ECONNRESET is not.
 *
 * Under TLS any failed send would be too, since it aborts the receive that waits beside it. So on
 * TCP the bytes count as sent, and the receive finds the connection gone. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): those are reserved */
ssize_t sendmsg(int socket, const struct msghdr *message, int flags) {
    ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
    if (sent >= 0 || (errno != EPIPE && errno != ECONNRESET)) return sent;
    if (!is_tcp(socket)) {
        errno = ECONNRESET;
        return sent;
    }
    sent = 0;
    for (size_t i = 0; i < message->msg_iovlen; i++) sent += (ssize_t)message->msg_iov[i].iov_len;
    return sent;
}
