/* When a pipe closes between two pieces of a message, nng drops the next piece without a callback,
 * and its one reaper thread waits for that callback for ever. After that no client reconnects and
 * no socket closes. So nng is made to call the definitions below in place of its own.
 *
 * That takes coming before nng in the order of symbol lookup. Our programs that link nng have this
 * file in them. libdecoded exports its API alone, so it loads this as libdecoded_nng.
 *
 * An nng that was linked with -Bsymbolic does not call these. The daemon's reaper_watch.c covers
 * that; a client has no cover. */
#include <dlfcn.h>
#include <nng/nng.h>

typedef void transfer(nng_stream *stream, nng_aio *aio);
static transfer *library_send, *library_receive;

__attribute__((constructor)) static void find_library_functions(void) {
    *(void **)&library_send = dlsym(RTLD_NEXT, "nng_stream_send");
    *(void **)&library_receive = dlsym(RTLD_NEXT, "nng_stream_recv");
}

/* Only a dropped piece reads as cancelled here: the caller holds the lock that any real
 * cancellation must pass. */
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
