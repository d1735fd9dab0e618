/* A model's life. It comes in three stages: its description is read on the loop, its memory and
 * program are made on a worker, and its lane compiles it. It goes the same way back. */
#include "daemon/model/models.h"

#include "daemon/log.h"
#include "daemon/workers.h"

#include <stdlib.h>

#define model_of(pointer, member) ((model *)((char *)(pointer)-offsetof(model, member)))

static model *model_named(const model_table *t, wire_bytes name) {
    for (int i = 0; i < MAX_MODELS; i++) {
        model *m = t->slots[i];
        if (m && m->state != MODEL_GOING && wire_equals(name, m->plan.spec.name)) return m;
    }
    return NULL;
}

dcd_code model_find(const model_table *t, wire_bytes name, model **found, dcd_error *error) {
    *found = model_named(t, name);
    if (*found && (*found)->state == MODEL_SERVING) return DCD_OK;
    return fail(error, DCD_NOT_FOUND, "there is no model '%.*s'; `decodectl model ls` lists them",
                WIRE_QUOTE(name));
}

model *models_next(const model_table *t, const model *after) {
    model *next = NULL;
    for (int i = 0; i < MAX_MODELS; i++) {
        model *m = t->slots[i];
        if (!m || m->state != MODEL_SERVING) continue;
        if (after && strcmp(m->plan.spec.name, after->plan.spec.name) <= 0) continue;
        if (!next || strcmp(m->plan.spec.name, next->plan.spec.name) < 0) next = m;
    }
    return next;
}

static dcd_code find_free_slot(const model_table *t, const char *name, int *slot,
                               dcd_error *error) {
    if (model_named(t, (wire_bytes){name, strlen(name)}))
        return fail(error, DCD_EXISTS,
                    "there is a model '%s' already; remove it, or choose another name", name);
    for (*slot = 0; *slot < MAX_MODELS; ++*slot)
        if (!t->slots[*slot]) return DCD_OK;
    return fail(error, DCD_LIMIT, "the daemon has %d models, which is the limit", MAX_MODELS);
}

dcd_code models_check(const model_table *t, const dcd_model_spec *spec, const account *publisher,
                      dcd_error *error) {
    int slot;
    TRY(find_free_slot(t, spec->name, &slot, error));
    return arena_check_weights(spec, t->heap, publisher, error);
}

bool models_are_gone(const model_table *t) {
    for (int i = 0; i < MAX_MODELS; i++)
        if (t->slots[i]) return false;
    return true;
}

static int32_t pool_sequences(const model *m) {
    return m->arena.shape.slots ? m->arena.shape.slots : m->arena.shape.rows;
}

dcd_model_spec model_spec(const model *m) {
    dcd_model_spec spec = m->plan.spec;
    spec.context = m->arena.shape.context;
    spec.pool_tokens = (int64_t)m->arena.shape.pages * spec.page_tokens;
    spec.pool_sequences = pool_sequences(m);
    spec.weight_bytes = m->plan.weight_bytes;
    return spec;
}

/* ---- Going ---- */

static void model_free(model *m) {
    batcher_destroy(&m->batcher);
    program_free((program *)m->step.program);
    free(m->profile.calls);
    blueprint_free(&m->plan, m->payer);
    if (m->memory) buffer_unpin(m->memory, m->payer);
    if (m->slot >= 0) m->table->slots[m->slot] = NULL;
    free(m);
}

static void tear_down(uv_work_t *work) {
    model *m = model_of(work, work);
    worker_begin();
    traffic_destroy(&m->traffic, m->table->heap->api);
    worker_end();
}

static void on_torn_down(uv_work_t *work, int status) {
    (void)status;
    model *m = model_of(work, work);
    model_callback *done = m->done;
    void *context = m->context;
    const dcd_error outcome = m->outcome;
    model_free(m);
    if (done) done(context, NULL, &outcome);
}

static void on_lane_closed(job *j) {
    model *m = model_of(j, control);
    uv_queue_work(m->table->heap->loop, &m->work, tear_down, on_torn_down);
}

static void control(model *m, job_kind kind, void (*done)(job *)) {
    m->control = (job){.kind = kind, .lane = m->lane, .step = &m->step, .done = done};
    scheduler_submit(m->table->scheduler, &m->control);
}

static void leave(model *m) {
    m->state = MODEL_GOING;
    if (m->lane)
        control(m, JOB_CLOSE_LANE, on_lane_closed);
    else
        on_lane_closed(&m->control);
}

void model_remove(model *m, account *releaser, model_callback *done, void *context) {
    journal_send(m->table->heap->journal, FRAME_DELETE, m->id);
    m->payer = releaser;
    m->done = done;
    m->context = context;
    leave(m);
}

/* ---- Coming ---- */

static void on_drawn(void *context, bool first, uint64_t ns) {
    model *m = context;
    observe(first ? &m->first_token : &m->next_token, ns);
}

/* Blocks. Attention over a very long context may be more work than one call is allowed, and then
 * passes are made shorter. */
static dcd_code build(model *m, int transcripts_fd, dcd_error *error) {
    const heap *h = m->table->heap;
    geometry *shape = &m->arena.shape;
    char *base = buffer_address(m->memory);
    program *made = NULL;
    dcd_code code = blueprint_compile(&m->plan, &m->arena, base, &made, error);
    while (code == DCD_LIMIT && shape->pass_tokens > shape->piece_tokens) {
        shape->pass_tokens /= 2;
        code = blueprint_compile(&m->plan, &m->arena, base, &made, error);
    }
    m->step = (step){.number = 1, .program = made, .overlaps = true};
    TRY(code);
    model_choose_sizes(m);
    const batcher_hooks hooks = {m->table->events.news, on_drawn, m};
    TRY(batcher_create(&m->batcher, shape, &hooks, transcripts_fd, error));
    m->traffic = (traffic){.plan = &m->plan, .arena = &m->arena, .base = base};
    return traffic_create(&m->traffic, h->api, h->device, error);
}

static dcd_code open_lane(model *m, dcd_error *error) {
    const int slot = (int)m->table->heap->settings->max_clients + m->slot;
    m->lane = lane_create(m->table->scheduler, slot, 1, &m->usage);
    return m->lane ? DCD_OK : fail(error, DCD_OUT_OF_MEMORY, "no host memory for a model's lane");
}

static void record_model(model *m) {
    journal *j = m->table->heap->journal;
    buffer_commit(m->memory, NULL);
    for (size_t i = 0; i < m->plan.weights.count; i++)
        buffer_seal(m->plan.weights.buffers[i], m->publisher);
    wire_writer record;
    record_begin(&record, "model");
    wire_put_uint(&record, "format", TRANSCRIPT_FORMAT);
    wire_put_uint(&record, "publisher", m->publisher);
    wire_put_uint(&record, "arena", m->memory->id);
    wire_put_int(&record, "pages", m->arena.shape.pages);
    wire_put_int(&record, "sequences", pool_sequences(m));
    blueprint_put(&m->plan, &record);
    m->id = journal_new_id(j);
    journal_put(j, m->id, &record, m->batcher.file.fd, -1);
}

static void on_compiled(job *j) {
    model *m = model_of(j, control);
    m->outcome = j->error;
    if (j->error.code != DCD_OK) {
        blueprint_blame(&m->plan, j->failed_call, &m->outcome);
        leave(m);
        return;
    }
    record_model(m);
    m->state = MODEL_SERVING;
    m->payer = NULL;
    m->done(m->context, m, &m->outcome);
}

static void make(uv_work_t *work) {
    model *m = model_of(work, work);
    worker_begin();
    dcd_error *error = &m->outcome;
    error->code = buffer_realize(m->memory, error);
    exit_if_device_lost(error->code, error);
    if (error->code == DCD_OK)
        error->code = build(m, -1, error);
    else
        error_prefix(error, "the device has no room for a pool of %s; lower --pool-tokens",
                     size_to_text(m->arena.bytes).text);
    worker_end();
}

static void on_made(uv_work_t *work, int status) {
    (void)status;
    model *m = model_of(work, work);
    if (m->outcome.code == DCD_OK && open_lane(m, &m->outcome) == DCD_OK)
        control(m, JOB_ADD_STEP, on_compiled);
    else
        leave(m);
}

/* Free it after a failure too, unless it is NULL. */
static dcd_code model_read(model_table *t, const wire_value *map, account *payer, model **read,
                           dcd_error *error) {
    model *m = *read = calloc(1, sizeof *m);
    if (!m) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a model");
    m->table = t;
    m->slot = m->batcher.file.fd = -1;
    int slot;
    TRY(blueprint_read(map, t->heap, payer, &m->plan, error));
    TRY(find_free_slot(t, m->plan.spec.name, &slot, error));
    t->slots[m->slot = slot] = m;
    return DCD_OK;
}

dcd_code model_add(model_table *t, const wire_value *map, account *payer, uid_t publisher,
                   model_callback *done, void *context, dcd_error *error) {
    model *m;
    dcd_code code = model_read(t, map, payer, &m, error);
    if (code == DCD_OK) code = blueprint_check_indexing(&m->plan, error);
    if (code == DCD_OK) code = arena_fit(&m->plan, t->heap, &m->arena, error);
    if (code == DCD_OK)
        code = buffer_reserve(payer, POOL_WEIGHTS, m->arena.bytes, &m->memory, error);
    if (code != DCD_OK) {
        if (m) model_free(m);
        return code;
    }
    m->publisher = publisher;
    m->payer = payer;
    m->done = done;
    m->context = context;
    uv_queue_work(t->heap->loop, &m->work, make, on_made);
    return DCD_OK;
}

static dcd_code restore_arena(model *m, const wire_value *record, dcd_error *error) {
    const heap *h = m->table->heap;
    uint64_t handle = 0;
    int32_t pages = 0, sequences = 0;
    TRY(wire_get_uint(record, "arena", WIRE_REQUIRED, &handle, error));
    TRY(wire_get_within(record, "pages", WIRE_REQUIRED, 1, INT32_MAX, &pages, error));
    TRY(wire_get_within(record, "sequences", WIRE_REQUIRED, 1, INT32_MAX, &sequences, error));
    TRY(buffer_find(h, NULL, handle, &m->memory, error));
    m->memory->pins++;
    arena_lay_out(&m->plan, h, pages, sequences, &m->arena);
    return buffer_check_access(m->memory, NULL, 0, m->arena.bytes, error);
}

/* A failure ends the engine, which leaves every record as it is. */
dcd_code model_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    model *m;
    uint64_t publisher = 0;
    int32_t format = 0;
    TRY(wire_get_within(record, "format", WIRE_REQUIRED, 1, TRANSCRIPT_FORMAT, &format, error));
    TRY(wire_get_uint(record, "publisher", WIRE_REQUIRED, &publisher, error));
    dcd_code code = model_read(context, record, NULL, &m, error);
    if (code == DCD_OK) code = restore_arena(m, record, error);
    if (code != DCD_OK && m) model_free(m);
    TRY(code);
    const int fd = stored->fds[0];
    stored->fds[0] = -1;
    TRY(build(m, fd, error));
    TRY(open_lane(m, error));
    m->id = stored->key;
    m->publisher = (uid_t)publisher;
    m->state = MODEL_SERVING;
    m->restoring = (job){.kind = JOB_RESTORE_STEP, .lane = m->lane, .step = &m->step};
    scheduler_submit(m->table->scheduler, &m->restoring);
    return DCD_OK;
}
