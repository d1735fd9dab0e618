/* The engine's life once its parts are there: the periodic tick, signals, draining and stopping. */
#ifndef DECODED_DAEMON_LIFE_H
#define DECODED_DAEMON_LIFE_H

#include "daemon/admin/metrics.h"
#include "daemon/admin/preload.h"
#include "daemon/handlers/sequences.h"
#include "daemon/net/descriptors.h"
#include "daemon/recovery/restart.h"
#include "daemon/session/gate.h"

enum { HANDLED_SIGNALS = 4 };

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
    uv_signal_t signals[HANDLED_SIGNALS];
} engine;

/* Just before the loop runs, which ends once the engine has stopped. */
void life_begin(engine *e);

/* An overview's `state` and `restart`, of an engine. */
const char *life_state(void *context);
dcd_code life_restart(void *context, exchange *asker, dcd_error *error);

#endif
