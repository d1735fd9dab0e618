/* Mends the faults of nng that a peer sets off by hanging up at the wrong moment.
 *
 * nng calls each __wrap_NAME below in place of NAME, which is __real_NAME here; CMakeLists.txt has
 * the list. Names with nni_ are private to nng, and are the same in its versions 1.5 to 1.11. */
#include "proto/nng/mend.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */

typedef void transfer(nng_stream *stream, nng_aio *aio);
transfer __wrap_nng_stream_send, __real_nng_stream_send;
transfer __wrap_nng_stream_recv, __real_nng_stream_recv;
int __wrap_nni_aio_begin(nng_aio *aio), __real_nni_aio_begin(nng_aio *aio);
void __wrap_nni_aio_finish_error(nng_aio *aio, int result);
void __real_nni_aio_finish_error(nng_aio *aio, int result);
void __wrap_nni_pipe_send(void *pipe, nng_aio *aio), __real_nni_pipe_send(void *pipe, nng_aio *aio);
__typeof__(getsockopt) __wrap_getsockopt, __real_getsockopt;

/* ---- Operations that start just after their pipe has closed ---- */

/* nng drops such an operation without a word. */
static _Thread_local const nng_aio *dropped;

int __wrap_nni_aio_begin(nng_aio *aio) {
    const int result = __real_nni_aio_begin(aio);
    if (result != 0) dropped = aio;
    return result;
}

/* A dropped message would never be freed. */
void __wrap_nni_pipe_send(void *pipe, nng_aio *aio) {
    dropped = NULL;
    __real_nni_pipe_send(pipe, aio);
    if (dropped != aio) return;
    nng_msg_free(nng_aio_get_msg(aio));
    nng_aio_set_msg(aio, NULL);
}

/* Marks an aio as a stream's transfer, in an input that transfers do not use. */
enum { MARK_INPUT = 3 };
static char is_transfer;

/* nng's one reaper thread would wait for ever for the callback of a dropped piece of a message.
 * After that no client reconnects and no socket closes. */
static void transfer_or_fail(transfer *start, nng_stream *stream, nng_aio *aio) {
    nng_aio_set_input(aio, MARK_INPUT, &is_transfer);
    dropped = NULL;
    start(stream, aio);
    if (dropped == aio) nng_aio_finish(aio, NNG_ECONNRESET);
}

void __wrap_nng_stream_send(nng_stream *stream, nng_aio *aio) {
    transfer_or_fail(__real_nng_stream_send, stream, aio);
}

void __wrap_nng_stream_recv(nng_stream *stream, nng_aio *aio) {
    transfer_or_fail(__real_nng_stream_recv, stream, aio);
}

/* ---- Hang-ups during a handshake ---- */

/* When a handshake ends with "object closed", a listener or dialer takes that for its own closing
 * and never works again. EPIPE and most failures under TLS would be reported so. After "connection
 * shutdown", a listener would accept nobody for 100 ms. */
void __wrap_nni_aio_finish_error(nng_aio *aio, int result) {
    const bool hung_up = (result == NNG_ECLOSED || result == NNG_ECONNSHUT) &&
                         nng_aio_get_input(aio, MARK_INPUT) == &is_transfer;
    __real_nni_aio_finish_error(aio, hung_up ? NNG_ECONNRESET : result);
}

/* ---- The peer's process ---- */

#ifndef SO_PEERPIDFD
#define SO_PEERPIDFD 77
#endif

/* nng hides a connection's socket, but asks it for the peer's credentials on the caller's thread.
 */
static _Thread_local struct {
    bool wanted;
    int fd, failure;
} peer_process;

int __wrap_getsockopt(int socket, int level, int option, void *value, socklen_t *size) {
    if (peer_process.wanted && level == SOL_SOCKET && option == SO_PEERCRED) {
        socklen_t fd_size = sizeof peer_process.fd;
        peer_process.wanted = false;
        if (__real_getsockopt(socket, level, SO_PEERPIDFD, &peer_process.fd, &fd_size) != 0)
            peer_process.failure = errno;
    }
    return __real_getsockopt(socket, level, option, value, size);
}

int pipe_peer_process(nng_pipe pipe) {
    uint64_t pid;
    peer_process.wanted = true;
    peer_process.fd = -1;
    peer_process.failure = ENOTCONN;
    nng_pipe_get_uint64(pipe, NNG_OPT_IPC_PEER_PID, &pid);
    peer_process.wanted = false;
    errno = peer_process.failure;
    return peer_process.fd;
}

/* ---- Linking into a shared library ---- */

/* Distributions compile libnng.a for programs, so it can only reach variables that are linked with
 * it. These two, for its last words before an abort, are the only others that it uses. */
extern FILE *__real_stdout, *__real_stderr;
FILE *__wrap_stdout, *__wrap_stderr;

__attribute__((constructor)) static void lend_streams(void) {
    __wrap_stdout = __real_stdout;
    __wrap_stderr = __real_stderr;
}

/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */
