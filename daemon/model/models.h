/* The daemon's models. Each has a lane of its own, on which it runs its batcher's passes. */
#ifndef DECODED_DAEMON_MODEL_MODELS_H
#define DECODED_DAEMON_MODEL_MODELS_H

#include "daemon/model/traffic.h"

enum { MAX_MODELS = 64, MAX_PASS_SIZES = 64 };

typedef struct model model;

/* How sequences' users hear of them. */
typedef struct model_events {
    void *context;
    void (*news)(sequence *s);     /* see batcher_hooks */
    void (*landed)(void *context); /* after the news of a pass, once the next is on its way */
} model_events;

/* Set the first three fields. The scheduler has MAX_MODELS lanes beyond --max-clients. */
typedef struct model_table {
    heap *heap;
    scheduler *scheduler;
    model_events events;

    model *slots[MAX_MODELS]; /* also those that are coming or going */
    bool paused;              /* no more passes start */
} model_table;

/* After a failure `m` is NULL. */
typedef void model_callback(void *context, model *m, const dcd_error *error);

typedef enum model_state { MODEL_COMING, MODEL_SERVING, MODEL_GOING } model_state;

typedef struct model_profile {
    enum { PROFILE_NONE, PROFILE_ASKED, PROFILE_RUNNING, PROFILE_MADE } state;
    call_profile *calls;
    dcd_sizes sizes;
} model_profile;

struct model {
    model_table *table;
    model_state state;
    uint64_t id;
    int slot;
    uid_t publisher;
    blueprint plan;
    arena arena;
    buffer *memory; /* of the arena; pinned */
    batcher batcher;

    /* run.c */
    lane *lane;
    step step;
    dcd_sizes sizes[MAX_PASS_SIZES]; /* by tokens, then by sequences */
    traffic traffic;
    struct pass_job {
        job job;
        model *model;
    } jobs[PASSES_IN_FLIGHT];
    model_profile profile;
    usage usage;
    histogram first_token, next_token;

    /* While it comes or goes. */
    job control, restoring;
    uv_work_t work;
    dcd_error outcome;
    account *payer;
    model_callback *done;
    void *context;
};

/* ---- models.c ---- */

/* `not_found` unless it is serving. */
dcd_code model_find(const model_table *t, wire_bytes name, model **found, dcd_error *error);
/* The serving model whose name follows that of `after`, or the first for NULL. */
model *models_next(const model_table *t, const model *after);
/* Whether a model of that name and size could be added now. */
dcd_code models_check(const model_table *t, const dcd_model_spec *spec, const account *publisher,
                      dcd_error *error);
/* From the fields of blueprint_read. After DCD_OK, `done` is called later; until then the account
 * must stay, and must not use the weights. */
dcd_code model_add(model_table *t, const wire_value *map, account *payer, uid_t publisher,
                   model_callback *done, void *context, dcd_error *error);
/* Its sequences must be closed. `done`, unless it is NULL, is called once its memory is let go. */
void model_remove(model *m, account *releaser, model_callback *done, void *context);
/* Its spec, with the context and the pool as they came out. */
dcd_model_spec model_spec(const model *m);

/* Of a model_table. Its transcripts are left for transcripts_next. */
record_reader model_restore;
bool models_are_gone(const model_table *t);

/* ---- run.c ---- */

/* Lists the sizes that passes are padded to, as those of its step. */
void model_choose_sizes(model *m);
/* Starts what passes it can. Call it whenever a sequence has been given work, and now and then. */
void model_run(model *m);
/* Has the next pass profiled, unless one is being. */
dcd_code model_ask_profile(model *m, dcd_error *error);
void models_tick(model_table *t);

#endif
