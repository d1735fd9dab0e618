/* The watch over nng's reaper thread, with that thread free and held. */
#include "daemon/net/reaper_watch.h"

#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

enum { MOST_TICKS = 10000 };

static uv_sem_t held, released;

/* nng runs this on its reaper thread. */
static void hold_the_reaper(nng_pipe pipe, nng_pipe_ev event, void *unused) {
    (void)pipe, (void)event, (void)unused;
    uv_sem_post(&held);
    uv_sem_wait(&released);
}

static void a_working_reaper_is_never_stuck(void **state) {
    (void)state;
    reaper_watch watch = {0};
    for (int i = 0; i < 2 * REAPER_STUCK_TICKS; i++) {
        assert_false(reaper_watch_tick(&watch, uv_default_loop()));
        uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    }
}

static void a_held_reaper_is_stuck(void **state) {
    (void)state;
    nng_socket near, far;
    nng_dialer dialer;
    assert_int_equal(uv_sem_init(&held, 0) | uv_sem_init(&released, 0), 0);
    assert_int_equal(nng_pair0_open(&near) | nng_pair0_open(&far), 0);
    assert_int_equal(nng_pipe_notify(near, NNG_PIPE_EV_REM_POST, hold_the_reaper, NULL), 0);
    assert_int_equal(nng_listen(far, "inproc://held", NULL, 0), 0);
    assert_int_equal(nng_dial(near, "inproc://held", &dialer, 0), 0);
    nng_dialer_close(dialer);
    uv_sem_wait(&held);

    reaper_watch watch = {0};
    bool stuck = false;
    for (int i = 0; i < MOST_TICKS && !stuck; i++) {
        stuck = reaper_watch_tick(&watch, uv_default_loop());
        uv_sleep(2);
        uv_run(uv_default_loop(), UV_RUN_NOWAIT);
    }
    uv_sem_post(&released);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    assert_true(stuck);
    assert_false(reaper_watch_tick(&watch, uv_default_loop()));
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    nng_close(near);
    nng_close(far);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_working_reaper_is_never_stuck),
                                       cmocka_unit_test(a_held_reaper_is_stuck)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
