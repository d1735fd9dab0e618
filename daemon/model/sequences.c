/* A sequence's life: what requests do to it, and what the results of passes do. */
#include "daemon/model/cache.h"
#include "proto/ops/ops.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

/* A sequence that stops the engine whenever it runs must not do so for ever, or take others along.
 */
enum { CRASHES_BEFORE_TRIAL = 4, MAX_CRASHES = 16 };

#define fail_no_memory(error) fail(error, DCD_OUT_OF_MEMORY, "no host memory for a sequence")

dcd_code batcher_create(batcher *b, const geometry *shape, const batcher_hooks *hooks, int fd,
                        dcd_error *error) {
    memset(b, 0, sizeof *b);
    b->shape = *shape;
    b->hooks = *hooks;
    TRY(transcripts_open(&b->file, fd, shape->context, shape->vocabulary, error));
    TRY(units_create(&b->pages, shape->pages, error));
    TRY(units_create(&b->slots, shape->slots, error));
    b->candidates = malloc(MAX_TRANSCRIPTS * sizeof *b->candidates);
    return b->candidates ? DCD_OK : fail_no_memory(error);
}

static void sequence_free(batcher *b, sequence *s) {
    if (s->list) DL_DELETE(*s->list, s);
    if (--s->tenant->sequences == 0) {
        HASH_DEL(b->tenants, s->tenant); /* NOLINT(clang-analyzer-core.NullDereference): in it */
        free(s->tenant);
    }
    b->sequence_count--;
    free(s->failure);
    free(s->logits);
    free(s);
}

void batcher_destroy(batcher *b) {
    sequence *const lists[] = {b->active, b->idle, b->cold}, *s, *next;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        DL_FOREACH_SAFE (lists[i], s, next) sequence_free(b, s);
    free(b->candidates);
    units_destroy(&b->pages);
    units_destroy(&b->slots);
    transcripts_close(&b->file);
}

static sequence *sequence_new(batcher *b, uint64_t owner, int weight) {
    sequence *s = malloc(sizeof *s + (size_t)pages_for(b, b->shape.context) * sizeof *s->pages);
    tenant *a;
    HASH_FIND(hh, b->tenants, &owner, sizeof owner, a);
    if (s && !a) {
        a = calloc(1, sizeof *a);
        if (a) *a = (tenant){.owner = owner, .weight = weight};
        if (a) HASH_ADD(hh, b->tenants, owner, sizeof owner, a);
    }
    if (!s || !a) {
        free(s);
        return NULL;
    }
    *s = (sequence){
        .tenant = a, .pages = (int32_t *)(s + 1), .slot = NONE, .snapshot = NONE, .seat = NONE};
    a->sequences++;
    b->sequence_count++;
    return s;
}

dcd_code sequence_open(batcher *b, uint64_t owner, int weight, uint64_t id, sequence *parent,
                       int32_t length, sequence **opened, dcd_error *error) {
    sequence *s = sequence_new(b, owner, weight);
    if (!s) return fail_no_memory(error);
    const dcd_code code = transcript_create(&b->file, owner, id, parent ? parent->t.tokens : NULL,
                                            parent ? length : 0, &s->t, error);
    if (code != DCD_OK) {
        sequence_free(b, s);
        return code;
    }
    if (parent) cache_inherit(b, s, parent, length);
    sequence_file(b, s);
    *opened = s;
    return DCD_OK;
}

/* Results of passes in flight are dropped, and so is the cache of tokens that they were to draw. */
static void drop_pieces(batcher *b, sequence *s) {
    for (uint64_t n = b->landed; n < b->planned && s->planned_in > b->landed; n++) {
        pass *p = &b->passes[n % PASSES_IN_FLIGHT];
        for (int32_t i = 0; i < p->piece_count; i++)
            if (p->pieces[i].sequence == s) p->pieces[i].wanted = false;
    }
    seat_release(b, s);
    cache_rewind(b, s, s->t.head->length);
}

static void end_turn(batcher *b, sequence *s) {
    drop_pieces(b, s);
    s->open = s->eager = s->suspect = false;
    s->t.head->running = 0;
}

static void fail_turn(batcher *b, sequence *s, const dcd_error *error) {
    end_turn(b, s);
    s->failure = malloc(sizeof *s->failure);
    if (!s->failure) abort(); /* the next engine takes the turn up again */
    *s->failure = *error;
    b->counts.failures++;
    sequence_file(b, s);
    b->hooks.news(s);
}

static void open_turn(batcher *b, sequence *s, uint64_t now) {
    const transcript_head *h = s->t.head;
    s->open = h->kind != TURN_FEED && transcript_end(&s->t) == DCD_END_NONE;
    s->asked = h->ready;
    s->begun_ns = s->progress_ns = now;
    if (s->open) cache_rewind(b, s, s->asked - 1);
    if (s->list) DL_DELETE(*s->list, s);
    s->list = NULL;
    sequence_file(b, s);
}

static dcd_code allocate_logits(const batcher *b, const turn *t, float **logits, dcd_error *error) {
    *logits = malloc((size_t)(t->limit - t->first) * (size_t)b->shape.vocabulary * sizeof(float));
    return *logits ? DCD_OK : fail(error, DCD_OUT_OF_MEMORY, "no host memory for the logits");
}

dcd_code sequence_restore(batcher *b, const transcript *t, int weight, uint64_t now,
                          sequence **restored, dcd_error *error) {
    const transcript_head *h = t->head;
    sequence *s = *restored = sequence_new(b, h->owner, weight);
    if (!s) return fail_no_memory(error);
    s->t = *t;
    open_turn(b, s, now);
    s->suspect = s->open && h->crashes >= CRASHES_BEFORE_TRIAL;
    dcd_error failure = {DCD_OK, ""};
    if (s->open && h->crashes >= MAX_CRASHES)
        error_format(&failure, DCD_DEVICE_ERROR,
                     "the engine stopped %d times in a row while it ran this sequence", h->crashes);
    else if (s->open && h->kind == TURN_LOGITS)
        allocate_logits(b, &h->turn, &s->logits, &failure);
    if (failure.code != DCD_OK) fail_turn(b, s, &failure);
    return DCD_OK;
}

void sequence_close(batcher *b, sequence *s) {
    end_turn(b, s);
    followers_part(b, s, 0);
    cache_rewind(b, s, 0);
    transcript_delete(&b->file, &s->t);
    sequence_free(b, s);
}

dcd_code sequence_begin_turn(batcher *b, sequence *s, const turn_request *r, uint64_t now,
                             dcd_error *error) {
    float *logits = NULL;
    if (r->kind == TURN_LOGITS) TRY(allocate_logits(b, &r->turn, &logits, error));
    const bool was_eager = s->eager;
    const int32_t kept = r->kind == TURN_FEED ? r->at : least(r->at, most(r->turn.first - 1, 0));
    end_turn(b, s);
    followers_part(b, s, kept);
    cache_rewind(b, s, kept);
    free(s->failure);
    free(s->logits);
    s->failure = NULL;
    s->logits = logits;
    transcript_begin_turn(&b->file, &s->t, r);
    s->eager = r->kind == TURN_FEED && (was_eager || r->count > 0);
    open_turn(b, s, now);
    return DCD_OK;
}

void sequence_received(sequence *s, int32_t position) {
    transcript_head *h = s->t.head;
    h->received = position;
    if (position < h->turn.limit) return;
    free(s->logits);
    s->logits = NULL;
}

static dcd_code land_token(batcher *b, sequence *s, const pass_results *results, size_t row,
                           uint64_t now, dcd_error *error) {
    const transcript_head *h = s->t.head;
    const int32_t token = results->tokens[row];
    if (token == SAMPLE_NOTHING_ALLOWED)
        return fail(error, DCD_BAD_ARGUMENT, "the mask and the bias allow no token at position %d",
                    h->ready);
    if (token < 0 || token >= b->shape.vocabulary)
        return fail(error, DCD_BAD_INDEX, "the model's logits for position %d are not finite",
                    h->ready);
    score scored;
    if (h->turn.logprobs) {
        const size_t top = row * DCD_MAX_TOP_LOGPROBS;
        scored.logprob = results->logprobs[row];
        memcpy(scored.top_tokens, results->top_tokens + top, sizeof scored.top_tokens);
        memcpy(scored.top_logprobs, results->top_logprobs + top, sizeof scored.top_logprobs);
    }
    if (h->ready >= h->turn.prompt_end) {
        const bool first = h->ready == h->turn.prompt_end;
        b->hooks.drawn(b->hooks.context, first, now - (first ? s->begun_ns : s->progress_ns));
        b->counts.tokens_generated++;
    }
    transcript_add(&s->t, token, &scored);
    return DCD_OK;
}

static void land_piece(batcher *b, const piece *p, const pass_results *results, size_t row,
                       const float *logits, uint64_t now) {
    sequence *s = p->sequence;
    transcript_head *h = s->t.head;
    const size_t width = (size_t)b->shape.vocabulary;
    if (p->of_logits) {
        memcpy(s->logits + (size_t)(h->ready - h->turn.first) * width, logits,
               (size_t)p->rows * width * sizeof *logits);
        h->ready += p->rows;
        h->running = h->crashes = 0;
    }
    dcd_error error;
    for (int32_t i = 0; !p->of_logits && i < p->rows; i++) {
        if (land_token(b, s, results, row + (size_t)i, now, &error) == DCD_OK) continue;
        fail_turn(b, s, &error);
        return;
    }
    s->progress_ns = now;
    s->suspect = false;
    if (transcript_end(&s->t) != DCD_END_NONE) {
        end_turn(b, s);
        sequence_file(b, s);
    }
    b->hooks.news(s);
}

void batcher_land(batcher *b, const pass_results *results, uint64_t now) {
    const pass *landed = &b->passes[b->landed % PASSES_IN_FLIGHT];
    const float *logits = results->logits;
    size_t row = 0;
    for (int32_t i = 0; i < landed->piece_count; i++) {
        const piece *p = &landed->pieces[i];
        if (p->wanted && p->sequence->planned_in == b->landed + 1) p->sequence->t.head->running = 0;
        if (p->wanted && p->rows > 0) land_piece(b, p, results, row, logits, now);
        row += (size_t)p->rows;
        if (p->of_logits) logits += (size_t)p->rows * (size_t)b->shape.vocabulary;
    }
    b->landed++;
}

/* The fault may be another sequence's, so it counts against this one only if that was alone. */
static void suspect(batcher *b, sequence *s, bool alone, const dcd_error *error) {
    s->eager = false;
    followers_part(b, s, 0);
    if (!s->open) return;
    if (alone) {
        fail_turn(b, s, error);
        return;
    }
    drop_pieces(b, s);
    s->asked = s->t.head->ready;
    s->suspect = true;
}

/* What the pass wrote cannot be trusted, and forks may share it, so every cache goes. */
void batcher_fail(batcher *b, const dcd_error *error) {
    for (uint64_t n = b->landed; n < b->planned; n++) {
        const pass *failed = &b->passes[n % PASSES_IN_FLIGHT];
        for (int32_t i = 0; i < failed->piece_count; i++)
            if (failed->pieces[i].wanted)
                suspect(b, failed->pieces[i].sequence, failed->is_trial, error);
    }
    b->held_until = b->planned;
    b->landed++;
    sequence *s, *next;
    DL_FOREACH_SAFE (b->active, s, next) {
        cache_rewind(b, s, 0);
        sequence_file(b, s);
    }
    while (b->idle) {
        cache_rewind(b, b->idle, 0);
        sequence_file(b, b->idle);
    }
}
