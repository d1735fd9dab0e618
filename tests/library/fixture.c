#include "tests/library/fixture.h"

#include <glob.h>
#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { K = 16, F16_ONE = 0x3C00 };

const char *backend_name;
private_daemon server;
dcd_client *client;
counter count;
dcd_error error;

void check_code(dcd_code got, dcd_code wanted, const char *cause, const char *file, int line) {
    if (got == wanted && (got == DCD_OK || strstr(error.message, cause))) return;
    print_error("got %s (%s), wanted %s (%s)\n", dcd_code_name(got), got ? error.message : "",
                dcd_code_name(wanted), cause);
    _fail(file, line);
}

static dcd_tensor new_tensor(dcd_layout layout) {
    dcd_tensor tensor = {.layout = layout};
    OK(dcd_alloc(client, DCD_MEMORY_DEVICE, dcd_layout_span(&layout), &tensor.buffer, &error));
    return tensor;
}

counter counter_new(void) {
    const uint16_t first_is_one[K] = {F16_ONE};
    const dcd_tensor value = new_tensor(DCD_LAYOUT(DCD_F32, 1, 1));
    const dcd_tensor before = new_tensor(value.layout), one = new_tensor(DCD_LAYOUT(DCD_F16, 1, K));
    OK(dcd_write(client, one.buffer, 0, first_is_one, sizeof first_is_one, &error));
    const counter c = {value.buffer, before.buffer, {dcd_call_new("copy"), dcd_call_new("gemv")}};
    dcd_set_tensor(c.calls[0], "src", &value);
    dcd_set_tensor(c.calls[0], "dst", &before);
    dcd_set_tensor(c.calls[1], "w", &one);
    dcd_set_tensor(c.calls[1], "x", &one);
    dcd_set_tensor(c.calls[1], "bias", &before);
    dcd_set_tensor(c.calls[1], "out", &value);
    return c;
}

void counter_free(counter *c) {
    for (int i = 0; i < COUNTER_CALLS; i++) dcd_call_free(c->calls[i]);
}

int counter_read(const counter *c) {
    float value = -1;
    OK(dcd_read(client, c->value, 0, &value, sizeof value, &error));
    return (int)value;
}

pid_t engine_pid(void) {
    char *text = NULL;
    OK(dcd_stats(server.stats_url.text, NULL, &text, &error));
    json_t *stats = json_loads(text, 0, NULL);
    const pid_t pid = (pid_t)json_integer_value(json_object_get(stats, "engine_pid"));
    json_decref(stats);
    dcd_stats_free(text);
    assert_true(pid > 1);
    return pid;
}

static bool has_stopped(const char *stat_path) {
    char state = 'T'; /* a thread that has ended runs no more */
    FILE *stat = fopen(stat_path, "re");
    if (!stat) return true;
    const int found = fscanf(stat, "%*s (%*[^)]) %c", &state);
    fclose(stat);
    return found != 1 || state == 'T';
}

void freeze(pid_t process) {
    char pattern[64];
    glob_t threads;
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", process);
    assert_int_equal(kill(process, SIGSTOP), 0);
    assert_int_equal(glob(pattern, 0, NULL, &threads), 0);
    for (size_t i = 0; i < threads.gl_pathc; i++)
        while (!has_stopped(threads.gl_pathv[i])) usleep(1000);
    globfree(&threads);
}

int start_fixture(void **state) {
    (void)state;
    const char *name = backend_name ? backend_name : getenv("DECODED_TEST_BACKEND");
    const char *const flags[] = {"--backend", name ? name : "cpu", NULL};
    const dcd_options options = DCD_OPTIONS(.timeout_ms = PATIENCE_MS);
    OK(private_daemon_start(&server, flags, &error));
    OK(dcd_connect(server.url.text, &options, &client, &error));
    count = counter_new();
    return 0;
}

/* A test that has stopped the daemon itself leaves no pid. */
int stop_fixture(void **state) {
    (void)state;
    counter_free(&count);
    dcd_close(client);
    return server.pid == 0 || private_daemon_stop(&server) ? 0 : -1;
}
