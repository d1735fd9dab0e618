/* Keeping a model's lane fed. While one pass runs the next is queued behind it, so the loop thread
 * has a whole pass's time to read the results of the last and to plan another. */
#include "daemon/log.h"
#include "daemon/model/models.h"

#include <stdlib.h>

static void add_size(model *m, int32_t tokens, int32_t sequences) {
    m->sizes[m->step.size_count++] = (dcd_sizes){tokens, sequences};
}

/* A size for each power of two of decoding sequences, and a few for each length of prompt. */
void model_choose_sizes(model *m) {
    static const int32_t lengths[] = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048};
    static const int32_t crowds[] = {1, 16, 64};
    const geometry *shape = &m->arena.shape;
    m->step.sizes = m->sizes;
    for (size_t i = 0; i < COUNT_OF(lengths) && lengths[i] <= shape->pass_tokens; i++) {
        const int32_t tokens = lengths[i], full = tokens < shape->rows ? tokens : shape->rows;
        for (size_t k = 0; k < COUNT_OF(crowds) && crowds[k] < full && tokens >= 16; k++)
            add_size(m, tokens, crowds[k]);
        add_size(m, tokens, full);
    }
}

static dcd_sizes size_for(const model *m, const pass *p) {
    const int32_t rows = p->rows > p->piece_count ? p->rows : p->piece_count;
    const dcd_sizes *size = m->sizes;
    while (size->tokens < p->tokens || size->sequences < rows) size++;
    return *size;
}

dcd_code model_ask_profile(model *m, dcd_error *error) {
    model_profile *p = &m->profile;
    if (!p->calls) p->calls = calloc((size_t)m->step.program->count, sizeof *p->calls);
    if (!p->calls) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a profile");
    if (p->state != PROFILE_RUNNING) p->state = PROFILE_ASKED;
    return DCD_OK;
}

static void profile_if_asked(model *m, job *j) {
    if (m->profile.state != PROFILE_ASKED) return;
    m->profile.state = PROFILE_RUNNING;
    m->profile.sizes = j->sizes;
    j->profile = m->profile.calls;
}

static void on_pass_done(job *j) {
    model *m = ((struct pass_job *)j)->model;
    if (j->profile) m->profile.state = j->error.code == DCD_OK ? PROFILE_MADE : PROFILE_NONE;
    if (j->error.code == DCD_OK) {
        const int part = (int)(m->batcher.landed % PASSES_IN_FLIGHT);
        batcher_land(&m->batcher, &m->traffic.parts[part].results, now_ns());
    } else {
        blueprint_blame(&m->plan, j->failed_call, &j->error);
        error_prefix(&j->error, "a pass of model '%s' failed", m->plan.spec.name);
        if (m->state == MODEL_SERVING) log_line("%s", j->error.message);
        traffic_forget(&m->traffic);
        batcher_fail(&m->batcher, &j->error);
    }
    model_run(m);
    m->table->events.landed(m->table->events.context);
}

void model_run(model *m) {
    while (m->state == MODEL_SERVING && !m->table->paused) {
        const int part = (int)(m->batcher.planned % PASSES_IN_FLIGHT);
        const uint64_t now = now_ns();
        const pass *p = batcher_plan(&m->batcher, now);
        if (!p) return;
        struct pass_job *next = &m->jobs[part];
        next->model = m;
        next->job = (job){.kind = JOB_RUN,
                          .lane = m->lane,
                          .step = &m->step,
                          .sizes = size_for(m, p),
                          .weight = p->weight,
                          .arrived_ns = now,
                          .done = on_pass_done};
        traffic_fill(&m->traffic, part, p, &next->job);
        profile_if_asked(m, &next->job);
        scheduler_submit(m->table->scheduler, &next->job);
    }
}

void models_tick(model_table *t) {
    for (int i = 0; i < MAX_MODELS; i++)
        if (t->slots[i]) model_run(t->slots[i]);
}
