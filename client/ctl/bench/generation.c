/* The clients of one row for a model, each a process. They first have their prompts read, and then
 * start together. Each goes on generating until all have measured, so the batch stays whole. */
#include "client/ctl/bench/models.h"

#include <decoded/models.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_ROW_BATCH = 32,
    WARM_STEPS = 8,
    LEAST_STEPS = 4,
    MOST_STEPS = 128,
    MOST_PROMPTS = 5,
    PATIENCE_MS = 300000,
    PROFILE_BYTES = 4 << 20,
};

/* What the clients share. */
typedef struct meeting {
    atomic_int fed, measured;
    atomic_bool failed, arrived;
    char profile[PROFILE_BYTES];
} meeting;

typedef struct speaker {
    process process;
    double us;
    const served_model *model;
    const model_row *row;
    meeting *meeting;
    int number;

    dcd_client *client;
    int32_t vocabulary;
    unsigned seed;
    dcd_sequence *sequences[MAX_ROW_BATCH];
} speaker;

static int note_vocabulary(const dcd_model_entry *entry, void *context) {
    *(int32_t *)context = entry->spec->vocabulary;
    return 0;
}

static dcd_code next_token(dcd_sequence *sequence, dcd_error *error) {
    dcd_token token;
    return dcd_next(sequence, PATIENCE_MS, &token, error);
}

/* A new sequence, which is to draw one token after a prompt of its own. */
static dcd_code start_prompt(speaker *s, int index, int length, uint64_t *began, dcd_error *error) {
    const size_t count = (size_t)(length / s->model->prompt_divisor);
    dcd_sequence_close(s->sequences[index]);
    s->sequences[index] = NULL;
    TRY(dcd_sequence_open(s->client, s->model->name, &s->sequences[index], error));
    int32_t *prompt = allocate(count, sizeof *prompt);
    for (size_t i = 0; i < count; i++) prompt[i] = rand_r(&s->seed) % s->vocabulary;
    const dcd_generation once =
        DCD_GENERATION(.prompt = prompt, .prompt_count = count, .max_tokens = 1);
    if (began) *began = now_ns();
    const dcd_code code = dcd_generate(s->sequences[index], &once, error);
    free(prompt);
    return code;
}

static dcd_code start_generating(speaker *s, int first, int count, dcd_error *error) {
    static const int32_t no_tokens[1];
    dcd_generation endless = DCD_GENERATION(.stop_tokens = no_tokens, .seeded = 1);
    if (s->row->sampled)
        endless.sampling = (dcd_sampling){
            .temperature = 0.7f, .top_k = 20, .top_p = 0.8f, .presence_penalty = 1.5f};
    for (int i = first; i < first + count; i++) TRY(dcd_generate(s->sequences[i], &endless, error));
    return DCD_OK;
}

static dcd_code take_step(speaker *s, int first, int count, dcd_error *error) {
    for (int i = first; i < first + count; i++) TRY(next_token(s->sequences[i], error));
    return DCD_OK;
}

/* The daemon runs ahead, and tokens that are waiting already must not count as made in no time. */
static dcd_code catch_up(speaker *s, int first, int count, dcd_error *error) {
    dcd_token token;
    for (int i = 0; i < MOST_STEPS; i++) {
        const dcd_code code = dcd_next(s->sequences[first + count - 1], 0, &token, error);
        if (code == DCD_TIMEOUT) break;
        TRY(code);
        TRY(take_step(s, first, count - 1, error));
    }
    return take_step(s, first, count, error);
}

static dcd_code warm_up(speaker *s, int first, int count, dcd_error *error) {
    TRY(start_generating(s, first, count, error));
    for (int i = 0; i < WARM_STEPS; i++) TRY(take_step(s, first, count, error));
    return catch_up(s, first, count, error);
}

static dcd_code time_steps(speaker *s, int first, int count, double seconds, dcd_error *error) {
    TRY(warm_up(s, first, count, error));
    const uint64_t began = now_ns(), enough = began + (uint64_t)(seconds * 1e9);
    int steps = 0;
    for (; steps < LEAST_STEPS || (steps < MOST_STEPS && now_ns() < enough); steps++)
        TRY(take_step(s, first, count, error));
    s->us += (double)(now_ns() - began) / 1e3 / steps;
    return DCD_OK;
}

static dcd_code keep_profile(speaker *s, bool again, bool *kept, dcd_error *error) {
    char *json = NULL;
    TRY(dcd_model_profile(s->client, s->model->name, again, &json, error));
    *kept = json != NULL;
    if (json && strlen(json) < PROFILE_BYTES) memcpy(s->meeting->profile, json, strlen(json) + 1);
    dcd_stats_free(json);
    return DCD_OK;
}

static dcd_code profile_step(speaker *s, dcd_error *error) {
    bool kept;
    TRY(keep_profile(s, true, &kept, error));
    for (kept = false; !kept;) {
        TRY(take_step(s, 0, s->row->batch, error));
        TRY(keep_profile(s, false, &kept, error));
    }
    return DCD_OK;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The profiled one comes first, and warms up. */
static dcd_code time_prompts(speaker *s, dcd_error *error) {
    double us[MOST_PROMPTS];
    bool kept;
    TRY(keep_profile(s, true, &kept, error));
    TRY(start_prompt(s, 0, s->row->prompt, NULL, error));
    TRY(next_token(s->sequences[0], error));
    TRY(keep_profile(s, false, &kept, error));
    const uint64_t enough = now_ns() + (uint64_t)(s->model->seconds * 1e9);
    size_t count = 0;
    for (uint64_t began; count == 0 || (count < MOST_PROMPTS && now_ns() < enough); count++) {
        TRY(start_prompt(s, 0, s->row->prompt, &began, error));
        TRY(next_token(s->sequences[0], error));
        us[count] = (double)(now_ns() - began) / 1e3;
    }
    qsort(us, count, sizeof *us, by_value);
    s->us = us[count / 2];
    return DCD_OK;
}

static dcd_code time_gaps(speaker *s, dcd_error *error) {
    TRY(warm_up(s, 0, s->row->batch, error));
    s->meeting->measured++;
    for (uint64_t last = now_ns(); !s->meeting->failed && (s->us == 0 || !s->meeting->arrived);) {
        TRY(take_step(s, 0, s->row->batch, error));
        const uint64_t now = now_ns();
        s->us = fmax(s->us, (double)(now - last) / 1e3);
        last = now;
    }
    return DCD_OK;
}

static dcd_code arrive(speaker *s, dcd_error *error) {
    while (!s->meeting->measured && !s->meeting->failed) nap();
    TRY(start_prompt(s, 0, s->row->arriving, NULL, error));
    TRY(next_token(s->sequences[0], error));
    s->meeting->arrived = true;
    return DCD_OK;
}

static dcd_code time_in_turn(speaker *s, dcd_error *error) {
    for (int i = 0; i < s->row->batch; i++) {
        TRY(time_steps(s, i, 1, s->model->seconds / s->row->batch / 4, error));
        TRY(dcd_cancel(s->sequences[i], error));
    }
    return DCD_OK;
}

static dcd_code time_together(speaker *s, dcd_error *error) {
    const model_row *row = s->row;
    meeting *all = s->meeting;
    for (all->fed++; all->fed < row->clients && !all->failed;) nap();
    TRY(time_steps(s, 0, row->batch, s->model->seconds, error));
    for (all->measured++; all->measured < row->clients && !all->failed;)
        TRY(take_step(s, 0, row->batch, error));
    if (s->number == 0) TRY(profile_step(s, error));
    if (s->number == 0) all->arrived = true;
    while (!all->arrived && !all->failed) TRY(take_step(s, 0, row->batch, error));
    return DCD_OK;
}

static dcd_code speak(speaker *s, dcd_error *error) {
    const model_row *row = s->row;
    dcd_options options = s->model->daemon->options;
    options.name = "decodectl bench";
    TRY(dcd_connect(s->model->daemon->url, &options, &s->client, error));
    TRY(dcd_model_list(s->client, s->model->name, note_vocabulary, &s->vocabulary, error));
    if (row->measure == FIRST_TOKEN) return time_prompts(s, error);
    if (row->measure == LONGEST_GAP && s->number > 0) return arrive(s, error);
    for (int i = 0; i < row->batch; i++) TRY(start_prompt(s, i, row->prompt, NULL, error));
    TRY(take_step(s, 0, row->batch, error));
    if (row->measure == LONGEST_GAP) return time_gaps(s, error);
    return row->measure == IN_TURN ? time_in_turn(s, error) : time_together(s, error);
}

static dcd_code speaker_body(process *self, void *context, dcd_error *error) {
    (void)context;
    speaker *s = (speaker *)self;
    const dcd_code code = speak(s, error);
    if (code != DCD_OK) s->meeting->failed = true;
    for (int i = 0; i < MAX_ROW_BATCH; i++) dcd_sequence_close(s->sequences[i]);
    dcd_close(s->client);
    return code;
}

dcd_code measure_model(const served_model *m, const model_row *row, double *us, json_t **profile,
                       dcd_error *error) {
    meeting *all = share(sizeof *all);
    speaker *speakers = share((size_t)row->clients * sizeof *speakers);
    dcd_code code = DCD_OK;
    for (int i = 0; i < row->clients && code == DCD_OK; i++) {
        speakers[i] = (speaker){
            .model = m, .row = row, .meeting = all, .number = i, .seed = 1U + (unsigned)i};
        code = process_start(&speakers[i].process, speaker_body, NULL, error);
    }
    *us = 0;
    for (int i = 0; i < row->clients; i++) {
        if (code != DCD_OK) all->failed = true;
        const dcd_code own = process_join(&speakers[i].process, code == DCD_OK ? error : NULL);
        if (code == DCD_OK) code = own;
        *us += speakers[i].us / (row->measure == STEP_TIME ? row->clients : 1);
    }
    *profile = code == DCD_OK ? json_loads(all->profile, 0, NULL) : NULL;
    unshare_memory(speakers, (size_t)row->clients * sizeof *speakers);
    unshare_memory(all, sizeof *all);
    return code;
}
