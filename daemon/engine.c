/* The engine's life: start, the periodic tick, drain and stop. */
#include "daemon/engine.h"

#include "daemon/admin/checks.h"
#include "daemon/admin/metrics.h"
#include "daemon/admin/preload.h"
#include "daemon/admin/stats.h"
#include "daemon/log.h"
#include "daemon/memory/names.h"
#include "daemon/memory/staging.h"
#include "daemon/net/descriptors.h"
#include "daemon/recovery/restart.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    TICK_MS = 100,
    DRAIN_TICK_MS = 5,
    LINGER_MS = 40, /* for replies that nng holds to reach their sockets */
    STATS_MESSAGE_BYTES = 1 << 20,
    FDS_FOR_CONNECTIONS = 4096,
};

static const int handled_signals[] = {SIGNAL_STOP, SIGNAL_RESTART, SIGINT, SIGTERM};

bool is_administrator(uid_t uid) { return uid == 0 || uid == geteuid(); }

dcd_code engine_admit_fd(const engine *e, int fd, dcd_error *error) {
    /* A new descriptor gets the lowest free number, so its number says how many are in use. */
    if (fd < e->max_fd) return DCD_OK;
    return fail(error, DCD_OUT_OF_MEMORY,
                "the daemon is out of file descriptors, with %d in use; raise its RLIMIT_NOFILE",
                fd);
}

const char *engine_state(const engine *e, uint64_t now) {
    if (e->phase != SERVING) return "draining";
    const bool late =
        scheduler_overdue_ns(e->scheduler, now) > e->settings.stall_ms * NS_PER_MS / 4;
    if (late) return "stalled";
    return e->ready ? "serving" : "loading";
}

static void on_spin(uv_idle_t *spin) {
    const engine *e = spin->loop->data;
    if (now_ns() > e->hot_until_ns) uv_idle_stop(spin);
}

void engine_stay_awake(engine *e) {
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
    engine_stay_awake(e);
}

static void close_everything(engine *e) {
    transport_close(e->requests);
    if (e->stats) transport_close(e->stats);
    descriptors_close(e);
    http_close(&e->metrics);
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
    e->journal.closed = true;
    for (client *c = e->clients; c; c = c->hh.next) client_close(c, "the daemon is stopping");
    names_clear(e);
}

static bool is_quiet(const engine *e) {
    if (!transport_flushed(e->requests) || (e->stats && !transport_flushed(e->stats))) return false;
    if (e->phase == CLOSING) return !e->clients && e->slabs_releasing == 0;
    return e->active_requests == 0 && scheduler_drained(e->scheduler);
}

/* Everything stays, for the next engine. */
static void exit_for_successor(engine *e) {
    clients_hand_over(e);
    e->journal.ledger->drains++;
    _exit(EXIT_RESTART);
}

static void continue_drain(engine *e, uint64_t now) {
    if (now > e->drain_began_ns + e->settings.drain_ms * NS_PER_MS) {
        log_line("work is still in flight after --drain-ms; leaving it");
        if (e->restarting) exit_for_successor(e);
        _exit(e->failed ? EXIT_FAILURE : EXIT_SUCCESS);
    }
    if (!is_quiet(e))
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
    if (!preload_done(e) && preload_continue(e, &error) != DCD_OK) {
        log_line("%s", error.message);
        e->failed = true;
        engine_drain(e, false);
    }
    if (!preload_done(e)) return;
    e->ready = true;
    log_line("ready: %s back end on %s, engine %d, epoch %" PRIu64, e->api->name, e->device.name,
             (int)getpid(), e->journal.ledger->epoch);
    journal_send(&e->journal, FRAME_READY, 0);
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
    clients_tick(e, now);
    descriptors_tick(e, now);
    staging_offer(e);
    restart_tick(e, now);
    if (e->phase != SERVING) {
        continue_drain(e, now);
    } else if (reaper_watch_tick(&e->reaper, &e->loop)) {
        log_line("nng has stopped freeing closed connections");
        engine_drain(e, true);
    } else if (!e->ready) {
        become_ready(e);
    }
}

void engine_drain(engine *e, bool restart) {
    if (!restart) e->restarting = false;
    if (e->phase != SERVING) return;
    log_line(restart ? "draining, to restart the engine" : "draining, to stop");
    e->phase = DRAINING;
    e->restarting = restart;
    e->drain_began_ns = now_ns();
    preload_cancel(e);
    scheduler_drain(e->scheduler);
    uv_timer_start(&e->tick, on_tick, DRAIN_TICK_MS, DRAIN_TICK_MS);
}

/* Only the keeper decides that the daemon stops; any other signal loses nothing. A terminal sends
 * its SIGINT to the keeper as well. */
static void on_signal(uv_signal_t *handle, int number) {
    dcd_error error;
    if (number == SIGNAL_STOP)
        engine_drain(handle->loop->data, false);
    else if (number != SIGINT)
        restart_begin(handle->loop->data, NULL, &error);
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

static dcd_code open_device(engine *e, dcd_error *error) {
    TRY(backend_open(e->settings.backend, (int)e->settings.device, &e->api, &e->device, error));
    config_fit_device(&e->settings, e->device.memory_bytes, engine_on_cpu(e));
    e->mps = find_mps(e);
    TRY(staging_open(e, error));
    const scheduler_setup setup = {.settings = &e->settings,
                                   .api = e->api,
                                   .device = &e->device,
                                   .stats = &e->device_stats,
                                   .errors = e->errors,
                                   .lanes = (int)e->settings.max_clients,
                                   .notify = notify_loop,
                                   .context = e};
    return scheduler_start(&setup, &e->scheduler, error);
}

static dcd_code open_sockets(engine *e, dcd_error *error) {
    const config *settings = &e->settings;
    umask(S_IRWXG | S_IRWXO); /* a socket is private until it has its --socket-mode */
    TRY(transport_open(&e->loop, settings->max_message, requests_receive, e, &e->requests, error));
    for (int i = 0; i < settings->listen.count; i++) {
        const char *url = settings->listen.urls[i].text;
        TRY(transport_listen(e->requests, url, settings, &e->credentials, error));
        if (ipc_path(url)) TRY(descriptors_listen(e, url, error));
    }
    if (settings->stats.count == 0) return DCD_OK;
    TRY(transport_open(&e->loop, STATS_MESSAGE_BYTES, stats_receive, e, &e->stats, error));
    for (int i = 0; i < settings->stats.count; i++)
        TRY(transport_listen(e->stats, settings->stats.urls[i].text, settings, &e->credentials,
                             error));
    return DCD_OK;
}

static void measure_host(engine *e) {
    e->may_spin = has_cores_to_spin();
    struct rlimit limit = {.rlim_cur = FD_SETSIZE};
    getrlimit(RLIMIT_NOFILE, &limit);
    const int most = limit.rlim_cur < INT32_MAX ? (int)limit.rlim_cur : INT32_MAX;
    e->max_fd = most - (most / 4 < FDS_FOR_CONNECTIONS ? most / 4 : FDS_FOR_CONNECTIONS);
}

static dcd_code start(engine *e, dcd_error *error) {
    record_list records = {0};
    e->started_ns = now_ns();
    e->slots = calloc(e->settings.max_clients, sizeof(client *));
    if (!e->slots || uv_loop_init(&e->loop) != 0 ||
        uv_async_init(&e->loop, &e->jobs_done, on_jobs_done) != 0)
        return fail(error, DCD_OUT_OF_MEMORY, "cannot set up the event loop");
    e->loop.data = e;
    uv_timer_init(&e->loop, &e->tick);
    uv_idle_init(&e->loop, &e->spin);
    measure_host(e);
    TRY(engine_read_records(e, &records, error));
    if (records.count == 0) TRY(check_first_start(&e->settings, error));
    TRY(open_device(e, error));
    TRY(engine_restore(e, &records, error));
    TRY(credentials_renew(&e->credentials, &e->settings, &e->journal, error));
    TRY(metrics_open(e, error));
    TRY(open_sockets(e, error));
    take_signals(e);
    uv_timer_start(&e->tick, on_tick, TICK_MS, TICK_MS);
    return DCD_OK;
}

static void announce(engine *e) {
    if (engine_on_cpu(e) && strcmp(e->settings.backend, "auto") == 0)
        log_line("no GPU was found, so this daemon runs on the CPU, which is far slower");
    for (int i = 0; i < e->settings.listen.count; i++)
        log_line("listening on %s", e->settings.listen.urls[i].text);
    for (int i = 0; i < e->settings.stats.count; i++)
        log_line("stats on %s", e->settings.stats.urls[i].text);
    if (e->settings.metrics) log_line("metrics on port %d", http_port(&e->metrics));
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

    staging_close(e);
    uv_loop_close(&e->loop);
    free(e->slots);
    credentials_free(&e->credentials);
    log_line("stopped");
    return e->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
