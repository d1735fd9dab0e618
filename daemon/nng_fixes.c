/* Faults of nng's that a peer sets off by hanging up at the wrong moment. nng calls this
 * program's definitions below in place of the usual ones. */
#include <dlfcn.h>
#include <errno.h>
#include <netinet/in.h>
#include <nng/nng.h>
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

typedef void transfer(nng_stream *stream, nng_aio *aio);
static transfer *library_send, *library_receive;

__attribute__((constructor)) static void find_library_functions(void) {
    *(void **)&library_send = dlsym(RTLD_NEXT, "nng_stream_send");
    *(void **)&library_receive = dlsym(RTLD_NEXT, "nng_stream_recv");
}

/* When a pipe closes between two pieces of a message, nng drops the next piece without a callback,
 * and its one reaper thread waits for that callback for ever. Only such a piece reads as cancelled
 * here: the caller holds the lock that any real cancellation must pass.
 *
 * An nng that was linked with -Bsymbolic does not call these; server/reaper_watch.c covers that. */
static void transfer_or_fail(transfer *start, nng_stream *stream, nng_aio *aio) {
    start(stream, aio);
    if (nng_aio_result(aio) == NNG_ECANCELED) nng_aio_finish(aio, NNG_ECONNRESET);
}

void nng_stream_send(nng_stream *stream, nng_aio *aio) {
    transfer_or_fail(library_send, stream, aio);
}

void nng_stream_recv(nng_stream *stream, nng_aio *aio) {
    transfer_or_fail(library_receive, stream, aio);
}
