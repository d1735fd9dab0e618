/* The engine's parts, and its life: start, the periodic tick, drain and stop. */
#include "daemon/engine.h"

#include "daemon/admin/checks.h"
#include "daemon/admin/metrics.h"
#include "daemon/admin/preload.h"
#include "daemon/admin/stats.h"
#include "daemon/handlers/bells.h"
#include "daemon/handlers/descriptor_requests.h"
#include "daemon/handlers/handlers.h"
#include "daemon/handlers/sequences.h"
#include "daemon/handlers/steps.h"
#include "daemon/keeper/spare.h"
#include "daemon/log.h"
#include "daemon/memory/mappings.h"
#include "daemon/recovery/restart.h"
#include "daemon/recovery/restore.h"
#include "daemon/session/gate.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TICK_MS = 100,
    DRAIN_TICK_MS = 5,
    LINGER_MS = 40, /* for replies that nng holds to reach their sockets */
    STUCK_MS =
        200, /* a restart leaves the replies of a client that takes none to the next engine */
    STATS_MESSAGE_BYTES = 1 << 20,
};

static const int handled_signals[] = {SIGNAL_STOP, SIGNAL_RESTART, SIGINT, SIGTERM};

typedef enum engine_phase { SERVING, DRAINING, CLOSING } engine_phase;

typedef struct engine {
    config settings;
    const backend *api;
    device_info device;
    uv_loop_t loop;

    /* The parts, each of which knows only those above it. */
    journal journal;
    restart_check check;
    transport *requests, *stats;
    descriptor_server descriptors;
    credentials credentials;
    scheduler *scheduler;
    device_stats device_stats;
    heap heap;
    name_table names;
    staging staging;
    model_table models;
    mailroom mailroom;
    dispatcher dispatcher;
    client_table clients;
    gate gate;
    services services;
    overview overview;
    metrics metrics;
    preload preload;

    engine_phase phase;
    bool ready, restarting, failed, may_spin;
    uint64_t hot_until_ns, drain_began_ns, quiet_since_ns, late_ticks;
    exchange *restart_asker; /* while `check` runs; may be NULL */
    uv_async_t jobs_done;
    uv_timer_t tick;
    uv_idle_t spin;
    uv_signal_t signals[COUNT_OF(handled_signals)];
} engine;

static void drain(engine *e, bool restart);

static const char *state_of(void *context) {
    const engine *e = context;
    if (e->phase != SERVING) return "draining";
    const bool late =
        scheduler_overdue_ns(e->scheduler, now_ns()) > e->settings.stall_ms * NS_PER_MS / 4;
    if (late) return "stalled";
    return e->ready ? "serving" : "loading";
}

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

static void close_everything(engine *e) {
    transport_close(e->requests);
    if (e->stats) transport_close(e->stats);
    descriptors_close(&e->descriptors);
    http_close(&e->metrics.http);
    scheduler_stop(e->scheduler);
    uv_close((uv_handle_t *)&e->jobs_done, NULL);
    uv_close((uv_handle_t *)&e->tick, NULL);
    uv_close((uv_handle_t *)&e->spin, NULL);
    for (size_t i = 0; i < COUNT_OF(handled_signals); i++) uv_signal_stop(&e->signals[i]);
    for (size_t i = 0; i < COUNT_OF(handled_signals); i++)
        uv_close((uv_handle_t *)&e->signals[i], NULL);
}

/* The keeper is stopping too, so the records no longer matter. */
static void close_clients(engine *e) {
    e->phase = CLOSING;
    e->journal.closed = e->gate.shut = true;
    for (client *c = e->clients.by_id; c; c = c->hh.next) client_close(c, "the daemon is stopping");
    names_clear(&e->names);
    models_remove_all(&e->services);
}

static bool is_quiet(const engine *e, uint64_t now) {
    const uint64_t stuck_before = e->restarting ? now - STUCK_MS * NS_PER_MS : 0;
    if (!transport_flushed(e->requests, stuck_before)) return false;
    if (e->stats && !transport_flushed(e->stats, stuck_before)) return false;
    if (e->phase == CLOSING)
        return !e->clients.by_id && models_are_gone(&e->models) && e->heap.slabs_releasing == 0;
    return e->dispatcher.active == 0 && scheduler_drained(e->scheduler);
}

/* Everything stays, for the next engine. */
static void exit_for_successor(engine *e) {
    clients_hand_over(&e->clients, e->drain_began_ns);
    e->journal.ledger->drains++;
    _exit(EXIT_RESTART);
}

static void continue_drain(engine *e, uint64_t now) {
    if (now > e->drain_began_ns + e->settings.drain_ms * NS_PER_MS) {
        log_line("work is still in flight after --drain-ms; leaving it");
        if (e->restarting) exit_for_successor(e);
        _exit(e->failed ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    if (!is_quiet(e, now))
        e->quiet_since_ns = 0;
    else if (!e->quiet_since_ns)
        e->quiet_since_ns = now;
    if (!e->quiet_since_ns) return;
    if (e->phase == DRAINING && !e->restarting) {
        e->quiet_since_ns = 0;
        close_clients(e);
    } else if (now - e->quiet_since_ns >= LINGER_MS * NS_PER_MS) {
        if (e->restarting) exit_for_successor(e);
        close_everything(e);
    }
}

static void become_ready(engine *e) {
    dcd_error error;
    if (!preload_done(&e->preload) && preload_continue(&e->preload, &error) != DCD_OK) {
        log_line("%s", error.message);
        e->failed = true;
        drain(e, false);
    }
    if (!preload_done(&e->preload)) return;
    e->ready = true;
    log_line("ready: %s back end on %s, engine %d, epoch %" PRIu64, e->api->name, e->device.name,
             (int)getpid(), e->journal.ledger->epoch);
    journal_send(&e->journal, FRAME_READY, 0);
}

static void answer_restart(const engine *e, exchange *asker, dcd_code code,
                           const dcd_error *error) {
    if (!asker) return;
    wire_writer reply;
    wire_begin(&reply);
    wire_put_uint(&reply, "epoch", e->journal.ledger->epoch);
    exchange_answer(asker, &reply, code, error);
}

static dcd_code begin_restart(void *context, exchange *asker, dcd_error *error) {
    engine *e = context;
    if (e->phase != SERVING) {
        answer_restart(e, asker, DCD_OK, NULL);
        return DCD_OK;
    }
    TRY(restart_check_begin(&e->check, &e->settings, e->api->name, error));
    e->restart_asker = asker;
    return DCD_OK;
}

static void continue_restart(engine *e, uint64_t now) {
    dcd_error error;
    dcd_code code;
    if (!restart_check_ended(&e->check, e->phase == SERVING, now, &code, &error)) return;
    if (code == DCD_OK) drain(e, true);
    answer_restart(e, e->restart_asker, code, &error);
}

static void on_tick(uv_timer_t *tick) {
    engine *e = tick->loop->data;
    const uint64_t now = now_ns();
    const uint64_t overdue_ms = scheduler_overdue_ns(e->scheduler, now) / NS_PER_MS;
    /* Counted in ticks too, so that a machine that was paused is not taken for a stuck device. */
    e->late_ticks = overdue_ms > 0 ? e->late_ticks + 1 : 0;
    if (overdue_ms > e->settings.stall_ms && e->late_ticks * TICK_MS >= e->settings.stall_ms) {
        log_line("the device has made no progress for %" PRIu64 " ms", overdue_ms);
        _exit(EXIT_FAILURE);
    }
    journal_send(&e->journal, FRAME_BEAT, 0);
    clients_tick(&e->clients, now);
    strangers_tick(transport_strangers(e->requests), now);
    if (e->stats) strangers_tick(transport_strangers(e->stats), now);
    descriptors_tick(&e->descriptors, now);
    staging_offer(&e->staging);
    models_tick(&e->models);
    continue_restart(e, now);
    if (e->phase != SERVING) {
        continue_drain(e, now);
    } else if (!e->ready) {
        become_ready(e);
    }
}

/* Finishes what has started, then exits: for a successor, or for good. */
static void drain(engine *e, bool restart) {
    if (e->phase == SERVING) e->drain_began_ns = now_ns();
    /* A restart leaves waiting requests to the next engine. A stop serves those that came first. */
    e->restarting = restart && (e->phase == SERVING || e->restarting);
    e->dispatcher.starts_before_ns = e->restarting ? 0 : e->drain_began_ns;
    if (e->phase != SERVING) return;
    log_line(restart ? "draining, to restart the engine" : "draining, to stop");
    e->phase = DRAINING;
    preload_cancel(&e->preload);
    e->models.paused = true;
    scheduler_drain(e->scheduler);
    uv_timer_start(&e->tick, on_tick, DRAIN_TICK_MS, DRAIN_TICK_MS);
}

/* Only the keeper decides that the daemon stops; any other signal loses nothing. A terminal sends
 * its SIGINT to the keeper as well. */
static void on_signal(uv_signal_t *handle, int number) {
    dcd_error error;
    if (number == SIGNAL_STOP)
        drain(handle->loop->data, false);
    else if (number != SIGINT)
        begin_restart(handle->loop->data, NULL, &error);
}

static void take_signals(engine *e) {
    sigset_t none;
    for (size_t i = 0; i < COUNT_OF(handled_signals); i++) {
        uv_signal_init(&e->loop, &e->signals[i]);
        uv_signal_start(&e->signals[i], on_signal, handled_signals[i]);
    }
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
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
                             .state = state_of,
                             .restart = begin_restart};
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
    uv_timer_init(&e->loop, &e->tick);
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
    take_signals(e);
    uv_timer_start(&e->tick, on_tick, TICK_MS, TICK_MS);
    return DCD_OK;
}

static void announce(engine *e) {
    if (is_cpu_backend(e->api) && strcmp(e->settings.backend, "auto") == 0)
        log_line("no GPU was found, so this daemon runs on the CPU, which is far slower");
    for (int i = 0; i < e->settings.listen.count; i++)
        log_line("listening on %s", e->settings.listen.urls[i].text);
    for (int i = 0; i < e->settings.stats.count; i++)
        log_line("stats on %s", e->settings.stats.urls[i].text);
    if (e->settings.metrics) log_line("metrics on port %d", http_port(&e->metrics.http));
    spare_offer(e->journal.link, e->api);
    journal_send(&e->journal, FRAME_BEAT, 0);
    become_ready(e);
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
    announce(e);
    uv_run(&e->loop, UV_RUN_DEFAULT);

    staging_close(&e->staging);
    uv_loop_close(&e->loop);
    clients_destroy(&e->clients);
    credentials_free(&e->credentials);
    log_line("stopped");
    return e->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
