#include "daemon/life.h"

#include "daemon/keeper/spare.h"
#include "daemon/log.h"
#include "daemon/workers.h"
#include "proto/drivers/support.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    TICK_MS = 100,
    DRAIN_TICK_MS = 5,
    LINGER_MS = 40,     /* for replies that nng holds to reach their sockets */
    STUCK_MS = 200,     /* after which a restart leaves a client's replies to the next engine */
    WORKER_STALLS = 10, /* of --stall-ms, for a worker: pinning or zeroing much memory is slow */
};

static const int handled_signals[HANDLED_SIGNALS] = {SIGNAL_STOP, SIGNAL_RESTART, SIGINT, SIGTERM};

static void drain(engine *e, bool restart);

const char *life_state(void *context) {
    const engine *e = context;
    if (e->phase != SERVING) return "draining";
    const bool late =
        scheduler_overdue_ns(e->scheduler, now_ns()) > e->settings.stall_ms * NS_PER_MS / 4;
    if (late) return "stalled";
    return e->ready ? "serving" : "loading";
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

dcd_code life_restart(void *context, exchange *asker, dcd_error *error) {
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
    if (e->phase == SERVING && workers_tick() * TICK_MS > WORKER_STALLS * e->settings.stall_ms) {
        log_line("the driver has not come back from making or releasing memory");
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
        life_restart(handle->loop->data, NULL, &error);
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

void life_begin(engine *e) {
    take_signals(e);
    uv_timer_init(&e->loop, &e->tick);
    uv_timer_start(&e->tick, on_tick, TICK_MS, TICK_MS);
    if (is_cpu_backend(e->api) && strcmp(e->settings.backend, "auto") == 0) {
        dcd_error cause = {.message = "no GPU was found"};
        check_gpu_models((int)e->settings.device, &cause);
        log_line("%s, so this daemon runs on the CPU, which is far slower", cause.message);
    }
    for (int i = 0; i < e->settings.listen.count; i++)
        log_line("listening on %s", e->settings.listen.urls[i].text);
    for (int i = 0; i < e->settings.stats.count; i++)
        log_line("stats on %s", e->settings.stats.urls[i].text);
    if (e->settings.metrics) log_line("metrics on port %d", http_port(&e->metrics.http));
    spare_offer(e->journal.link, e->api);
    journal_send(&e->journal, FRAME_BEAT, 0);
    become_ready(e);
}
