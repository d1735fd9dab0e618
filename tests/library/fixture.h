/* A private daemon and a client for each test, and calls that count how often they ran. */
#ifndef DECODED_TESTS_LIBRARY_FIXTURE_H
#define DECODED_TESTS_LIBRARY_FIXTURE_H

#include "client/ctl/private_daemon.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { PATIENCE_MS = 60000, COUNTER_CALLS = 2 };

/* The calls copy `value` to `before`, and then set `value` to `before` + 1. Both are one f32. */
typedef struct counter {
    dcd_buffer value, before;
    dcd_call *calls[COUNTER_CALLS];
} counter;

extern const char *backend_name; /* default: DECODED_TEST_BACKEND, or cpu */
extern private_daemon server;
extern dcd_client *client;
extern counter count;
extern dcd_error error;

#define OK(call) assert_code(call, DCD_OK, "")
/* The message must contain `cause`. */
#define assert_code(call, wanted, cause) check_code(call, wanted, cause, __FILE__, __LINE__)
void check_code(dcd_code got, dcd_code wanted, const char *cause, const char *file, int line);

#define DAEMON_TEST(name) cmocka_unit_test_setup_teardown(name, start_fixture, stop_fixture)
int start_fixture(void **state);
int stop_fixture(void **state);

counter counter_new(void);
void counter_free(counter *c);
int counter_read(const counter *c);

pid_t engine_pid(void);
/* Sends SIGSTOP, and returns once every thread has stopped. */
void freeze(pid_t process);

#endif
