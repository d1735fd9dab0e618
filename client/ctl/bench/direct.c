/* The baselines, which use no daemon: the kernel in this process, and a bare nng round trip. The
 * process ends right after them, which releases what they hold. */
#include "client/ctl/bench/bench.h"
#include "proto/layout.h"

#include <nng/nng.h>
#include <nng/protocol/reqrep0/req.h>
#include <stdlib.h>
#include <string.h>

enum { ECHO_BYTES = 200 };

typedef struct launcher {
    const backend *api;
    op_call call;
    op_checked checked;
    op_plan plan;
    op_context context;
    backend_graph *graph; /* for several calls in a run */
} launcher;

dcd_code open_same_device(const target *daemon, const backend **api, device_info *device,
                          dcd_error *error) {
    const bool is_cuda = strcmp(daemon->backend, "cuda") == 0;
    if (daemon->uuid[0])
        setenv(is_cuda ? "CUDA_VISIBLE_DEVICES" : "ROCR_VISIBLE_DEVICES", daemon->uuid, 1);
    return backend_open(daemon->backend, 0, api, device, error);
}

static dcd_code upload(launcher *l, const op_call *host, dcd_error *error) {
    l->call = *host;
    for (int i = 0; i < OP_MAX_TENSORS; i++) {
        op_tensor *tensor = &l->call.tensors[i];
        if (!tensor->data) continue;
        const uint64_t size = (uint64_t)layout_bytes(&tensor->layout);
        TRY(l->api->scratch_alloc(l->context.stream, size, &tensor->data, error));
        TRY(l->api->copy(l->context.stream, tensor->data, host->tensors[i].data, size, error));
    }
    return op_check(&l->call, &l->checked, error);
}

static dcd_code launch(const launcher *l, dcd_error *error) {
    return l->api->kernels[l->call.op]->launch(&l->plan, &l->checked.args, &l->context, error);
}

static dcd_code open_direct(worker *w, dcd_error *error) {
    launcher *l = w->state = allocate(1, sizeof *l);
    op_context *context = &l->context;
    device_info device;
    void *fault;
    TRY(open_same_device(w->target, &l->api, &device, error));
    TRY(l->api->stream_create(&context->stream, error));
    TRY(upload(l, &w->scene->host, error));
    const op_kernel *kernel = l->api->kernels[l->call.op];
    if (!kernel) return fail(error, DCD_UNSUPPORTED, "the back end has no such kernel");
    TRY(kernel->plan(&device, &l->checked.shape, &l->plan, error));
    TRY(l->api->scratch_alloc(context->stream, l->plan.workspace_bytes, &context->workspace,
                              error));
    TRY(l->api->scratch_alloc(context->stream, sizeof *context->fault, &fault, error));
    context->fault = fault;
    if (w->load->calls == 1) return DCD_OK;
    TRY(l->api->capture_begin(context->stream, error));
    for (int i = 0; i < w->load->calls; i++) TRY(launch(l, error));
    return l->api->capture_end(context->stream, &l->graph, error);
}

static dcd_code start_direct(worker *w, int slot, dcd_error *error) {
    (void)slot;
    const launcher *l = w->state;
    return l->graph ? l->api->graph_launch(l->context.stream, l->graph, error) : launch(l, error);
}

static dcd_code finish_direct(worker *w, int slot, account *spent, dcd_error *error) {
    (void)slot, (void)spent;
    const launcher *l = w->state;
    return l->api->stream_wait(l->context.stream, error);
}

static dcd_code fetch_direct(worker *w, dcd_error *error) {
    const launcher *l = w->state;
    const op_tensor *out = &w->scene->host.tensors[w->load->op->out];
    TRY(l->api->copy(l->context.stream, out->data, l->call.tensors[w->load->op->out].data,
                     (uint64_t)layout_bytes(&out->layout), error));
    return l->api->stream_wait(l->context.stream, error);
}

static void free_state(worker *w) { free(w->state); }

static dcd_code check_nng(int status, dcd_error *error) {
    return status == 0 ? DCD_OK : fail(error, DCD_IO, "the echo: %s", nng_strerror(status));
}

static dcd_code open_echo(worker *w, dcd_error *error) {
    nng_socket *socket = w->state = allocate(1, sizeof *socket);
    TRY(check_nng(nng_req0_open(socket), error));
    return check_nng(nng_dial(*socket, w->address, NULL, 0), error);
}

static dcd_code start_echo(worker *w, int slot, dcd_error *error) {
    (void)slot;
    char bytes[ECHO_BYTES] = {0};
    return check_nng(nng_send(*(nng_socket *)w->state, bytes, sizeof bytes, 0), error);
}

static dcd_code finish_echo(worker *w, int slot, account *spent, dcd_error *error) {
    (void)slot, (void)spent;
    nng_msg *reply;
    TRY(check_nng(nng_recvmsg(*(nng_socket *)w->state, &reply, 0), error));
    nng_msg_free(reply);
    return DCD_OK;
}

/* clang-format off */
const path direct_path =
    {"direct", false, open_direct, start_direct, finish_direct, fetch_direct, free_state};
const path echo_path = {"echo", false, open_echo, start_echo, finish_echo, NULL, free_state};
/* clang-format on */
