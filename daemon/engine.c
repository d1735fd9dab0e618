/* Makes the engine's parts and wires them together. life.c runs them. */
#include "daemon/engine.h"

#include "daemon/admin/checks.h"
#include "daemon/admin/stats.h"
#include "daemon/handlers/bells.h"
#include "daemon/handlers/descriptor_requests.h"
#include "daemon/handlers/handlers.h"
#include "daemon/handlers/sequences.h"
#include "daemon/handlers/steps.h"
#include "daemon/life.h"
#include "daemon/log.h"
#include "daemon/memory/mappings.h"
#include "daemon/recovery/restore.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum { STATS_MESSAGE_BYTES = 1 << 20 };

static void on_spin(uv_idle_t *spin) {
    const engine *e = spin->loop->data;
    if (now_ns() > e->hot_until_ns) uv_idle_stop(spin);
}

/* Keeps the loop polling for a moment, since one request is usually followed by another. */
static void stay_awake(engine *e) {
    if (!e->may_spin) return;
    e->hot_until_ns = now_ns() + e->settings.spin_us * NS_PER_US;
    uv_idle_start(&e->spin, on_spin);
}

static void notify_loop(void *context) { uv_async_send(&((engine *)context)->jobs_done); }

static void on_jobs_done(uv_async_t *handle) {
    engine *e = handle->loop->data;
    job *jobs = scheduler_collect(e->scheduler), *j, *next;
    DL_FOREACH_SAFE (jobs, j, next) {
        if (j->done) j->done(j);
    }
    stay_awake(e);
}

static mps_state find_mps(const engine *e) {
    static nvidia_survey survey;
    if (strcmp(e->api->name, "cuda") != 0 || nvidia_survey_take(&survey, NULL) != DCD_OK)
        return MPS_UNKNOWN;
    const surveyed_gpu *gpu = nvidia_survey_find(&survey, e->device.uuid);
    return gpu ? gpu->mps : MPS_UNKNOWN;
}

static bool on_client_opened(void *context, client *c) {
    const engine *e = context;
    /* The loader of --load works for the daemon. */
    c->account.unlimited = e->preload.loader && c->who.pid == e->preload.loader;
    metrics_add_client(c);
    return holdings_create(c);
}

static void on_client_closing(void *context, client *c) {
    holdings_interrupt(&((engine *)context)->services, c);
}

static void on_client_emptied(void *context, client *c) {
    holdings_release(&((engine *)context)->services, c);
}

static void on_client_gone(void *context, client *c) {
    (void)context;
    metrics_remove_client(c);
    holdings_destroy(c);
}

static void on_request(void *context, exchange *x, nng_msg *bytes) {
    engine *e = context;
    gate_receive(&e->gate, x, bytes);
    stay_awake(e);
}

static dcd_code open_device(engine *e, dcd_error *error) {
    TRY(backend_open(e->settings.backend, (int)e->settings.device, &e->api, &e->device, error));
    config_fit_device(&e->settings, e->device.memory_bytes, is_cpu_backend(e->api));
    const scheduler_setup setup = {.settings = &e->settings,
                                   .api = e->api,
                                   .device = &e->device,
                                   .stats = &e->device_stats,
                                   .errors = e->dispatcher.errors,
                                   .lanes = (int)e->settings.max_clients + MAX_MODELS,
                                   .notify = notify_loop,
                                   .context = e};
    return scheduler_start(&setup, &e->scheduler, error);
}

static dcd_code wire_parts(engine *e, uint64_t started_ns, dcd_error *error) {
    e->heap = (heap){.settings = &e->settings,
                     .api = e->api,
                     .device = &e->device,
                     .loop = &e->loop,
                     .journal = &e->journal};
    e->names.heap = &e->heap;
    e->dispatcher = (dispatcher){.settings = &e->settings,
                                 .loop = &e->loop,
                                 .scheduler = e->scheduler,
                                 .staging = &e->staging,
                                 .types = request_types,
                                 .services = &e->services,
                                 .starts_before_ns = NOT_DRAINING};
    e->clients = (client_table){
        .dispatcher = &e->dispatcher,
        .heap = &e->heap,
        .events = {e, on_client_opened, on_client_closing, on_client_emptied, on_client_gone}};
    e->gate =
        (gate){.clients = &e->clients, .credentials = &e->credentials, .receive = handle_receive};
    e->models = (model_table){.heap = &e->heap,
                              .scheduler = e->scheduler,
                              .events = {&e->mailroom, news_of_sequence, news_deliver}};
    e->services = (services){.settings = &e->settings,
                             .api = e->api,
                             .device = &e->device,
                             .journal = &e->journal,
                             .scheduler = e->scheduler,
                             .device_stats = &e->device_stats,
                             .heap = &e->heap,
                             .names = &e->names,
                             .models = &e->models,
                             .mailroom = &e->mailroom,
                             .clients = &e->clients};
    e->descriptors = (descriptor_server){
        .loop = &e->loop, .handler = handle_descriptor_request, .context = &e->services};
    e->overview = (overview){.services = &e->services,
                             .errors = e->dispatcher.errors,
                             .credentials = &e->credentials,
                             .mps = find_mps(e),
                             .started_ns = started_ns,
                             .context = e,
                             .state = life_state,
                             .restart = life_restart};
    e->metrics = (metrics){.view = &e->overview, .loop = &e->loop};
    TRY(staging_open(&e->staging, &e->heap, error));
    return clients_open(&e->clients, error);
}

static dcd_code restore_credentials(void *held, frame *stored, const wire_value *record,
                                    dcd_error *error) {
    return credentials_restore(held, stored->key, record, error);
}

static dcd_code restore(engine *e, record_list *records, dcd_error *error) {
    const record_kind kinds[] = {
        {"client", client_restore, &e->clients},
        {"progress", progress_restore, &e->clients.progress},
        {"process", client_restore_process, &e->clients},
        {"slab", slab_restore, &e->heap},
        {"buffer", buffer_restore, &e->heap},
        {"name", name_restore, &e->names},
        {"unfinished_change", unfinished_change_restore, &e->names},
        {"mapping", mapping_restore, &e->heap},
        {"step", step_restore, &e->services},
        {"model", model_restore, &e->models},
        {"doorbell", bell_restore, &e->services},
        {"metrics", metrics_restore, &e->metrics},
        {"credentials", restore_credentials, &e->credentials},
        {0},
    };
    if (records->count == 0) return ledger_create(&e->journal, error);
    TRY(records_restore(&e->journal, records, kinds, error));
    names_end_restore(&e->names);
    buffers_end_restore(&e->heap);
    bells_end_restore(&e->services);
    TRY(sequences_restore(&e->services, error));
    log_line("took over %u clients, %u buffers and %u names", HASH_COUNT(e->clients.by_id),
             HASH_COUNT(e->heap.buffers), (unsigned)e->names.count);
    return DCD_OK;
}

static dcd_code open_sockets(engine *e, dcd_error *error) {
    const config *settings = &e->settings;
    umask(S_IRWXG | S_IRWXO); /* a socket is private until it has its --socket-mode */
    TRY(transport_open(&e->loop, settings->max_message, on_request, e, &e->requests, error));
    e->clients.transport = e->requests;
    for (int i = 0; i < settings->listen.count; i++) {
        const char *url = settings->listen.urls[i].text;
        TRY(transport_listen(e->requests, url, settings, &e->credentials, error));
        if (ipc_path(url))
            TRY(descriptors_listen(&e->descriptors, url, (mode_t)settings->socket_mode, error));
    }
    if (settings->stats.count == 0) return DCD_OK;
    TRY(transport_open(&e->loop, STATS_MESSAGE_BYTES, stats_receive, &e->overview, &e->stats,
                       error));
    for (int i = 0; i < settings->stats.count; i++)
        TRY(transport_listen(e->stats, settings->stats.urls[i].text, settings, &e->credentials,
                             error));
    return DCD_OK;
}

static dcd_code start(engine *e, dcd_error *error) {
    record_list records = {0};
    const uint64_t started_ns = now_ns();
    if (uv_loop_init(&e->loop) != 0 || uv_async_init(&e->loop, &e->jobs_done, on_jobs_done) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot set up the event loop");
    e->loop.data = e;
    uv_idle_init(&e->loop, &e->spin);
    e->may_spin = has_cores_to_spin();
    TRY(records_receive(&e->journal, &records, error));
    if (records.count == 0) TRY(check_first_start(&e->settings, error));
    TRY(open_device(e, error));
    TRY(wire_parts(e, started_ns, error));
    TRY(restore(e, &records, error));
    TRY(clients_end_restore(&e->clients, error));
    e->preload = (preload){.settings = &e->settings, .ledger = e->journal.ledger};
    TRY(credentials_renew(&e->credentials, &e->settings, &e->journal, error));
    TRY(metrics_open(&e->metrics, error));
    TRY(open_sockets(e, error));
    clients_forget_handovers(&e->clients);
    return DCD_OK;
}

int engine_run(const config *settings, int keeper_link) {
    static engine the_engine;
    engine *e = &the_engine;
    e->settings = *settings;
    e->journal.link = keeper_link;
    fcntl(keeper_link, F_SETFD, FD_CLOEXEC);
    dcd_error error;
    const dcd_code code = start(e, &error);
    if (code != DCD_OK) {
        log_line("%s", error.message);
        /* Releasing things one by one would delete their records. */
        _exit(code == DCD_BAD_ARGUMENT ? EXIT_USAGE : EXIT_FAILURE);
    }
    life_begin(e);
    uv_run(&e->loop, UV_RUN_DEFAULT);

    staging_close(&e->staging);
    uv_loop_close(&e->loop);
    clients_destroy(&e->clients);
    credentials_free(&e->credentials);
    log_line("stopped");
    return e->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
