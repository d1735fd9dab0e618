/* What libdecoded's header promises of order, threads, timeouts, forks and a daemon that goes. */
#include "tests/library/fixture.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static dcd_request *submit(dcd_call *const *calls, size_t call_count) {
    dcd_request *request = NULL;
    OK(dcd_submit(client, calls, call_count, 0, &request, &error));
    return request;
}

static void finish(dcd_request *request) {
    OK(dcd_wait(request, PATIENCE_MS, &error));
    dcd_request_free(request);
}

static dcd_step counter_step(void) {
    dcd_step step = 0;
    OK(dcd_prepare(client, count.calls, COUNTER_CALLS, &step, &error));
    return step;
}

static void a_call_remembers_its_first_mistake(void **state) {
    (void)state;
    dcd_call *call = dcd_call_new("gemv");
    dcd_set_text(call, "out_dtype", "f64");
    dcd_set_number(call, "speed", 1);
    assert_code(dcd_execute(client, call, &error), DCD_BAD_ARGUMENT, "out_dtype");
    dcd_call_free(call);
    call = dcd_call_new("matmul");
    assert_code(dcd_execute(client, call, &error), DCD_BAD_ARGUMENT, "matmul");
    dcd_call_free(call);
    assert_code(dcd_execute(NULL, count.calls[0], &error), DCD_BAD_ARGUMENT, "client");
}

static void a_refused_list_names_its_call(void **state) {
    (void)state;
    OK(dcd_free(client, count.before, &error));
    assert_code(dcd_free(client, count.before, &error), DCD_BAD_HANDLE, "");
    dcd_set_tensor(count.calls[1], "bias", NULL);
    dcd_request *request = submit((dcd_call *[]){count.calls[1], count.calls[0]}, 2);
    assert_code(dcd_wait(request, PATIENCE_MS, &error), DCD_BAD_HANDLE, "dst");
    assert_int_equal(dcd_request_detail(request, DCD_FAILED_CALL), 1);
    dcd_request_free(request);
    assert_int_equal(counter_read(&count), 0);
}

static void more_requests_than_the_queue_holds_run_in_order(void **state) {
    (void)state;
    enum { REQUESTS = 600 };
    assert_true(dcd_info_number(client, "limits.queue_depth") < REQUESTS);
    const dcd_step step = counter_step();
    dcd_request *requests[REQUESTS];
    float seen[REQUESTS];
    for (int i = 0; i < REQUESTS; i++) {
        const dcd_transfer read = {count.value, .size = sizeof(float), .read = &seen[i]};
        OK(dcd_submit_run(client, step, &read, 1, 0, &requests[i], &error));
    }
    for (int i = REQUESTS - 1; i >= 0; i--) {
        finish(requests[i]);
        assert_int_equal((int)seen[i], i + 1);
    }
}

enum { THREADS = 4, ROUNDS = 100 };

static void *count_up_in_thread(void *argument) {
    const counter *own = argument;
    for (int i = 0; i < ROUNDS * COUNTER_CALLS; i++)
        if (dcd_execute(client, own->calls[i % COUNTER_CALLS], NULL) != DCD_OK) break;
    return NULL;
}

static void threads_share_a_client(void **state) {
    (void)state;
    counter counters[THREADS];
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        counters[i] = counter_new();
        assert_int_equal(pthread_create(&threads[i], NULL, count_up_in_thread, &counters[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        assert_int_equal(counter_read(&counters[i]), ROUNDS);
        counter_free(&counters[i]);
    }
}

static void work_that_timed_out_can_be_awaited_again(void **state) {
    (void)state;
    dcd_doorbell *doorbell = NULL;
    const dcd_step step = counter_step();
    OK(dcd_doorbell_open(client, &doorbell, &error));
    const pid_t engine = engine_pid();
    freeze(engine);
    OK(dcd_doorbell_ring(doorbell, step, 0, &error));
    assert_code(dcd_doorbell_wait(doorbell, 20, &error), DCD_TIMEOUT, "");
    assert_code(dcd_doorbell_ring(doorbell, step, 0, &error), DCD_BUSY, "");
    dcd_request *request = submit(count.calls, 1);
    assert_code(dcd_wait(request, 0, &error), DCD_TIMEOUT, "");
    assert_code(dcd_wait(request, 20, &error), DCD_TIMEOUT, "");
    kill(engine, SIGCONT);
    OK(dcd_doorbell_wait(doorbell, PATIENCE_MS, &error));
    finish(request);
    assert_int_equal(counter_read(&count), 1);
    dcd_doorbell_close(doorbell);
}

static void a_transfer_larger_than_a_message_goes_in_pieces(void **state) {
    (void)state;
    const size_t words = (size_t)dcd_info_number(client, "limits.message_bytes") / 2 + 3;
    uint32_t *sent = calloc(2 * words, sizeof *sent), *back = sent + words;
    assert_non_null(sent);
    for (size_t i = 0; i < words; i++) sent[i] = (uint32_t)i;
    const size_t size = words * sizeof *sent;
    dcd_buffer buffer = 0;
    OK(dcd_alloc(client, DCD_MEMORY_DEVICE, size + 1, &buffer, &error));
    OK(dcd_write(client, buffer, 1, sent, size, &error));
    OK(dcd_read(client, buffer, 1, back, size, &error));
    assert_memory_equal(sent, back, size);
    assert_code(dcd_read(client, buffer, 2, back, size, &error), DCD_BAD_ARGUMENT, "");
    free(sent);
}

enum { FILLED_BYTES = (9 << 20) + 5 };

static dcd_code fill_until(void *limit, uint64_t at, void *piece, size_t size, dcd_error *cause) {
    *cause = (dcd_error){DCD_IO, "the file ends"};
    if (at + size > *(uint64_t *)limit) return DCD_IO;
    for (size_t i = 0; i < size; i++) ((uint8_t *)piece)[i] = (uint8_t)((at + i) % 251);
    return DCD_OK;
}

static void a_filled_write_is_whole_or_gives_the_cause(void **state) {
    (void)state;
    uint64_t limit = FILLED_BYTES / 2;
    dcd_buffer buffer = 0;
    uint8_t *back = malloc(FILLED_BYTES);
    OK(dcd_alloc(client, DCD_MEMORY_WEIGHTS, FILLED_BYTES, &buffer, &error));
    assert_code(dcd_write_with(client, buffer, 1, FILLED_BYTES, fill_until, &limit, &error),
                DCD_BAD_ARGUMENT, "overrun");
    OK(dcd_read(client, buffer, 0, back, 8, &error));
    assert_memory_equal(back, (uint8_t[8]){0}, 8);
    assert_code(dcd_write_with(client, buffer, 0, FILLED_BYTES, fill_until, &limit, &error), DCD_IO,
                "the file ends");
    limit = FILLED_BYTES;
    OK(dcd_write_with(client, buffer, 0, FILLED_BYTES, fill_until, &limit, &error));
    OK(dcd_read(client, buffer, 0, back, FILLED_BYTES, &error));
    size_t right = 0;
    while (right < FILLED_BYTES && back[right] == right % 251) right++;
    assert_int_equal(right, FILLED_BYTES);
    free(back);
}

static void a_forked_child_gets_an_error(void **state) {
    (void)state;
    const pid_t child = fork();
    if (child == 0) {
        dcd_client *another;
        _exit(dcd_execute(client, count.calls[0], NULL) != DCD_FORKED ||
              dcd_connect(server.url.text, NULL, &another, NULL) != DCD_FORKED);
    }
    int status = -1;
    waitpid(child, &status, 0);
    assert_int_equal(status, 0);
    finish(submit(count.calls, COUNTER_CALLS));
    assert_int_equal(counter_read(&count), 1);
}

static void handles_steps_and_doorbells_outlive_the_engine(void **state) {
    (void)state;
    dcd_doorbell *doorbell = NULL;
    const dcd_step step = counter_step();
    OK(dcd_doorbell_open(client, &doorbell, &error));
    OK(dcd_doorbell_run(doorbell, step, &error));
    const pid_t engine = engine_pid();
    kill(engine, SIGKILL);
    while (kill(engine, 0) == 0) usleep(1000);
    OK(dcd_doorbell_run(doorbell, step, &error));
    OK(dcd_run(client, step, NULL, 0, &error));
    assert_int_equal(counter_read(&count), 3);
    dcd_doorbell_close(doorbell);
}

static void a_publish_in_pieces_outlasts_a_restart(void **state) {
    (void)state;
    enum { NAMES = 70000 }; /* three messages */
    static char texts[NAMES][8];
    static const char *names[NAMES];
    static dcd_tensor tensors[NAMES];
    for (int i = 0; i < NAMES; i++) {
        snprintf(texts[i], sizeof texts[i], "%d", i);
        names[i] = texts[i];
        tensors[i] = (dcd_tensor){count.value, 0, dcd_dense(DCD_F32, 1, (int64_t[]){1})};
    }
    const pid_t engine = engine_pid();
    kill(engine, SIGHUP);
    for (const time_t end = time(NULL) + PATIENCE_MS / 1000; engine_pid() == engine;) {
        OK(dcd_publish(client, names, tensors, NAMES, DCD_PUBLISH_REPLACE, &error));
        assert_true(time(NULL) < end);
    }
    names[NAMES - 1] = names[0];
    assert_code(dcd_publish(client, names, tensors, NAMES, 0, &error), DCD_BAD_ARGUMENT, "twice");
}

static void a_daemon_that_stops_is_reported(void **state) {
    (void)state;
    dcd_doorbell *doorbell = NULL;
    dcd_client *impatient = NULL;
    const dcd_options options = DCD_OPTIONS(.reconnect_ms = 100);
    OK(dcd_connect(server.url.text, &options, &impatient, &error));
    OK(dcd_doorbell_open(impatient, &doorbell, &error));
    dcd_close(client);
    client = impatient;
    assert_true(private_daemon_stop(&server));
    assert_code(dcd_doorbell_run(doorbell, 1, &error), DCD_DISCONNECTED, server.url.text);
    assert_code(dcd_sync(client, &error), DCD_DISCONNECTED, server.url.text);
    dcd_doorbell_close(doorbell);
}

static dcd_request *submit_wrong(void) {
    dcd_call *wrong = dcd_call_new("copy");
    const dcd_tensor unknown = {.buffer = UINT32_MAX, .layout = DCD_LAYOUT(DCD_F32, 1, 1)};
    dcd_set_tensor(wrong, "src", &unknown);
    dcd_set_tensor(wrong, "dst", &unknown);
    dcd_request *request = submit(&wrong, 1);
    dcd_call_free(wrong);
    return request;
}

static void a_failure_that_nobody_collected_comes_out_of_sync_once(void **state) {
    (void)state;
    dcd_request_free(submit_wrong());
    OK(dcd_drain(client, &error));
    assert_code(dcd_sync(client, &error), DCD_BAD_HANDLE, "an earlier request failed");
    OK(dcd_sync(client, &error));

    dcd_request *held = submit_wrong();
    assert_code(dcd_sync(client, &error), DCD_BAD_HANDLE, "an earlier request failed");
    assert_code(dcd_wait(held, 0, &error), DCD_BAD_HANDLE, "");
    dcd_request_free(held);

    held = submit_wrong();
    assert_code(dcd_wait(held, PATIENCE_MS, &error), DCD_BAD_HANDLE, "");
    dcd_request_free(held);
    OK(dcd_sync(client, &error));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        DAEMON_TEST(a_call_remembers_its_first_mistake),
        DAEMON_TEST(a_refused_list_names_its_call),
        DAEMON_TEST(more_requests_than_the_queue_holds_run_in_order),
        DAEMON_TEST(threads_share_a_client),
        DAEMON_TEST(work_that_timed_out_can_be_awaited_again),
        DAEMON_TEST(a_transfer_larger_than_a_message_goes_in_pieces),
        DAEMON_TEST(a_failure_that_nobody_collected_comes_out_of_sync_once),
        DAEMON_TEST(a_filled_write_is_whole_or_gives_the_cause),
        DAEMON_TEST(a_forked_child_gets_an_error),
        DAEMON_TEST(handles_steps_and_doorbells_outlive_the_engine),
        DAEMON_TEST(a_publish_in_pieces_outlasts_a_restart),
        DAEMON_TEST(a_daemon_that_stops_is_reported),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
