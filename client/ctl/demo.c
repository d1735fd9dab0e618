/* decodectl demo: the three main ops through a daemon, checked and timed, and then a model. */
#include "client/ctl/demo.h"

#include "client/ctl/private_daemon.h"
#include "proto/layout.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { DEMO_BACKEND };
enum { LEAST_RUNS = 5, MOST_RUNS = 501, TIMING_NS = 200000000 };

typedef struct stage {
    dcd_client *client;
    dcd_doorbell *doorbell; /* NULL for a remote daemon */
    bool full_size;
} stage;

static dcd_code upload(dcd_client *client, const op_call *host, dcd_call *call, dcd_buffer *buffers,
                       dcd_error *error) {
    const op_info *op = &op_table[host->op];
    for (int i = 0; i < op->tensor_count; i++) {
        if (!host->tensors[i].data) continue;
        dcd_tensor tensor;
        TRY(scene_upload(client, &host->tensors[i], DCD_MEMORY_DEVICE, &tensor, error));
        dcd_set_tensor(call, op->tensors[i].name, &tensor);
        buffers[i] = tensor.buffer;
    }
    return DCD_OK;
}

static int by_value(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

static dcd_code time_step(const stage *on, dcd_call *call, double *median_us, dcd_error *error) {
    dcd_step step;
    uint64_t times[MOST_RUNS];
    size_t runs = 0;
    TRY(dcd_prepare(on->client, &call, 1, &step, error));
    const uint64_t enough = now_ns() + TIMING_NS;
    while (runs < LEAST_RUNS || (runs < MOST_RUNS && now_ns() < enough)) {
        const uint64_t start = now_ns();
        TRY(on->doorbell ? dcd_doorbell_run(on->doorbell, step, error)
                         : dcd_run(on->client, step, NULL, 0, error));
        times[runs++] = now_ns() - start;
    }
    qsort(times, runs, sizeof *times, by_value);
    const uint64_t median = times[runs / 2];
    *median_us = (double)median / 1000;
    return dcd_release(on->client, step, error);
}

static dcd_code perform(const stage *on, const demo_op *demo, const scene *made, dcd_call *call,
                        dcd_error *error) {
    const char *name = op_table[demo->op].name;
    const op_tensor *out = &made->host.tensors[demo->out];
    dcd_buffer buffers[OP_MAX_TENSORS] = {0};
    double us = 0;
    TRY(upload(on->client, &made->host, call, buffers, error));
    TRY(dcd_execute(on->client, call, error));
    TRY(dcd_read(on->client, buffers[demo->out], 0, out->data, (size_t)layout_bytes(&out->layout),
                 error));
    TRY(time_step(on, call, &us, error));
    for (int i = 0; i < OP_MAX_TENSORS; i++)
        if (buffers[i]) TRY(dcd_free(on->client, buffers[i], error));

    const double worst = demo->error(made->host.tensors);
    const dcd_code verdict = demo_verdict(demo, worst, error);
    printf("%-12s%-40s%9.1e%11.1f%9.1f  %s\n", name, made->shape, worst, us,
           made->bytes / us / 1000, verdict == DCD_OK ? "ok" : "WRONG");
    fflush(stdout);
    return verdict;
}

static dcd_code show_op(const stage *on, const demo_op *demo, dcd_error *error) {
    scene made;
    scene_make(&made, demo, on->full_size ? demo->full : demo->small);
    dcd_call *call = scene_call(&made);
    const dcd_code code = perform(on, demo, &made, call, error);
    dcd_call_free(call);
    scene_free(&made);
    return code;
}

static dcd_code show_all(stage *on, dcd_error *error) {
    const char *backend = dcd_info_text(on->client, "backend");
    const char *device = dcd_info_text(on->client, "device.name");
    if (!backend || !device) return fail(error, DCD_BAD_MESSAGE, "the daemon names no device");
    on->full_size = strcmp(backend, "cpu") != 0;
    if (dcd_has_feature(on->client, "doorbells"))
        TRY(dcd_doorbell_open(on->client, &on->doorbell, error));
    printf("Back end %s, on %s%s\n\n", backend, device,
           on->full_size ? "" : ", so the sizes are small");
    printf("%-12s%-40s%9s%11s%9s\n", "op", "workload", "error", "time (us)", "GB/s");
    for (int i = 0; i < DEMO_OPS; i++) TRY(show_op(on, &demo_ops[i], error));
    printf("\nError: the worst sampled row against float64; the limit is %.0e.\n"
           "Time: the median round trip from this process, by %s, on the same data each time.\n",
           BF16_ERROR_LIMIT, on->doorbell ? "doorbell" : "socket");
    return DCD_OK;
}

static dcd_code show_at(const char *url, const dcd_options *options, dcd_error *error) {
    stage on = {0};
    TRY(dcd_connect(url, options, &on.client, error));
    dcd_code code = show_all(&on, error);
    if (code == DCD_OK) code = demo_model(on.client, url, options, error);
    dcd_doorbell_close(on.doorbell);
    dcd_close(on.client);
    return code;
}

static private_daemon own_daemon;

static void clean_up_and_end(int number) {
    private_daemon_stop(&own_daemon);
    raise(number);
}

static dcd_code run_demo(const invocation *given, dcd_error *error) {
    static const int endings[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
    const char *backend = given->flags[DEMO_BACKEND];
    if (given->url && backend)
        return fail(error, DCD_BAD_ARGUMENT, "--backend is for a private daemon, not one at --url");
    if (given->url) return show_at(given->url, &given->options, error);

    const struct sigaction action = {.sa_handler = clean_up_and_end, .sa_flags = SA_RESETHAND};
    for (size_t i = 0; i < COUNT_OF(endings); i++) sigaction(endings[i], &action, NULL);
    const char *const flags[] = {"--backend", backend ? backend : "auto", NULL};
    TRY(private_daemon_start(&own_daemon, flags, error));
    const dcd_code code = show_at(own_daemon.url.text, &given->options, error);
    if (!private_daemon_stop(&own_daemon) && code == DCD_OK)
        return fail(error, DCD_IO, "the daemon did not shut down cleanly");
    return code;
}

const command demo_command = {
    .name = "demo",
    .usage = "",
    .summary = "Check and time three ops, and generate from a small model",
    .details = "Starts a private daemon, unless --url names one, and removes it afterwards.",
    .flags = {[DEMO_BACKEND] = {"backend", "NAME", "of the private daemon; default auto"}},
    .run = run_demo,
};
