/* What proto/nng/mend.c promises of a stream's transfers. */
#include <nng/nng.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

static nng_stream_listener *listener;
static nng_stream_dialer *dialer;
static nng_stream *ends[2];

static int connect_ends(void **state) {
    (void)state;
    char url[32];
    int port;
    nng_aio *aios[2];
    for (int i = 0; i < 2; i++) {
        assert_int_equal(nng_aio_alloc(&aios[i], NULL, NULL), 0);
        nng_aio_set_timeout(aios[i], 60000);
    }
    assert_int_equal(nng_stream_listener_alloc(&listener, "tcp://127.0.0.1:0"), 0);
    assert_int_equal(nng_stream_listener_listen(listener), 0);
    assert_int_equal(nng_stream_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port), 0);
    snprintf(url, sizeof url, "tcp://127.0.0.1:%d", port);
    assert_int_equal(nng_stream_dialer_alloc(&dialer, url), 0);
    nng_stream_listener_accept(listener, aios[0]);
    nng_stream_dialer_dial(dialer, aios[1]);
    for (int i = 0; i < 2; i++) {
        nng_aio_wait(aios[i]);
        assert_int_equal(nng_aio_result(aios[i]), 0);
        ends[i] = nng_aio_get_output(aios[i], 0);
        nng_aio_free(aios[i]);
    }
    return 0;
}

static int free_ends(void **state) {
    (void)state;
    for (int i = 0; i < 2; i++) nng_stream_free(ends[i]);
    nng_stream_dialer_free(dialer);
    nng_stream_listener_free(listener);
    return 0;
}

static void count_callback(void *count) { ++*(atomic_int *)count; }

static void check_transfer(void (*start)(nng_stream *, nng_aio *), nng_stream *stream) {
    atomic_int callbacks = 0;
    char byte = 0;
    nng_aio *aio;
    assert_int_equal(nng_aio_alloc(&aio, count_callback, &callbacks), 0);
    nng_aio_set_timeout(aio, 60000);
    nng_aio_set_iov(aio, 1, &(nng_iov){&byte, 1});
    start(stream, aio);
    nng_aio_wait(aio);
    assert_int_equal(callbacks, 1);
    assert_int_equal(nng_aio_result(aio), 0);

    nng_aio_stop(aio); /* as a closing pipe does */
    start(stream, aio);
    nng_aio_wait(aio);
    assert_int_equal(callbacks, 2);
    assert_int_equal(nng_aio_result(aio), NNG_ECONNRESET);
    nng_aio_free(aio);
}

static void every_transfer_has_one_callback(void **state) {
    (void)state;
    check_transfer(nng_stream_send, ends[0]);
    check_transfer(nng_stream_recv, ends[1]);
}

static void no_transfer_ends_as_object_closed(void **state) {
    (void)state;
    char byte = 0;
    nng_aio *aio;
    assert_int_equal(nng_aio_alloc(&aio, NULL, NULL), 0);
    nng_aio_set_iov(aio, 1, &(nng_iov){&byte, 1});
    nng_stream_recv(ends[0], aio);
    nng_stream_close(ends[0]);
    nng_aio_wait(aio);
    assert_int_equal(nng_aio_result(aio), NNG_ECONNRESET);
    nng_aio_free(aio);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_transfer_has_one_callback),
                                       cmocka_unit_test(no_transfer_ends_as_object_closed)};
    return cmocka_run_group_tests(tests, connect_ends, free_ends);
}
