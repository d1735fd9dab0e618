/* The batch of each pass: a token from every sequence that is decoding, and pieces of prompts.
 *
 * When not all fit, the client that has had the fewest tokens for its weight goes first, and within
 * a client the oldest sequence. Short prompts have a part of each pass to themselves, so that they
 * do not wait for the end of a long one. */
#include "daemon/model/cache.h"

#include <math.h>
#include <stdlib.h>

typedef struct budget {
    int32_t short_prompt;              /* the most tokens that count as one */
    int32_t short_tokens, long_tokens; /* left for each kind of prompt */
    int32_t tables;
    bool pool_is_full;
    int barred_weight; /* no newcomer of this weight or less is admitted */
} budget;

/* The first result that may not be planned yet. */
static int32_t results_allowed(const sequence *s) {
    const transcript_head *h = s->t.head;
    const turn *t = &h->turn;
    int32_t allowed = t->limit;
    if (h->kind != TURN_GENERATE) return allowed;
    /* A new seat's tables are filled from the tokens, so these must all be known. */
    if (s->seat == NONE && s->asked > h->ready) return s->asked;
    if (t->mask_each) allowed = least(allowed, most(h->mask_position + 1, t->prompt_end));
    if (t->logprobs) allowed = least(allowed, h->received + UNREAD_SCORES);
    return most(allowed, s->asked);
}

static int32_t tokens_wanted(const batcher *b, const sequence *s, uint64_t now) {
    const transcript_head *h = s->t.head;
    if (s->leader || (s->open && s->asked == h->turn.limit)) return 0;
    if (!s->admitted && is_stalled(s, now)) return 0; /* it would only have to give way again */
    int32_t end = s->eager ? h->length - 1 : 0;
    if (s->open) {
        const bool in_seat = s->fed >= h->length && s->seat != NONE && s->asked == s->fed + 1;
        end = least(results_allowed(s) - 1, in_seat ? s->fed + 1 : h->length);
    } else {
        for (const sequence *f = s->followers; f; f = f->follower_next) end = most(end, f->common);
    }
    if (b->shape.slots > 0) { /* a piece ends where a state is to be kept */
        for (const sequence *f = s->followers; f; f = f->follower_next) end = least(end, f->common);
        if (h->kind == TURN_LOGITS && s->fed < h->length - 1) end = least(end, h->length - 1);
    }
    return most(end - s->fed, 0);
}

static int by_rank(const void *left, const void *right) {
    const candidate *a = left, *b = right;
    if (a->rank != b->rank) return a->rank < b->rank ? -1 : 1;
    return a->sequence->arrival < b->sequence->arrival ? -1 : 1;
}

static size_t gather_candidates(batcher *b, uint64_t now) {
    size_t count = 0;
    for (tenant *a = b->tenants; a; a = a->hh.next) {
        a->queued = 0;
        a->refused = a->backlogged = a->in_pass = false;
    }
    for (sequence *s = b->active; s; s = s->next) {
        tenant *a = s->tenant;
        const int32_t tokens = tokens_wanted(b, s, now);
        if (tokens > 0)
            b->candidates[count++] =
                (candidate){s, a->served + (double)++a->queued / a->weight, tokens};
    }
    qsort(b->candidates, count, sizeof *b->candidates, by_rank);
    return count;
}

static budget budget_for(const batcher *b, size_t count) {
    const geometry *shape = &b->shape;
    budget left = {.short_prompt = shape->piece_tokens / 4, .tables = MAX_PASS_TABLES};
    int32_t singles = 0;
    bool decoding = false, any_long = false;
    for (size_t i = 0; i < count; i++) {
        const int32_t tokens = b->candidates[i].tokens;
        singles += tokens == 1;
        any_long |= tokens > left.short_prompt;
        if (tokens > 1 && tokens <= left.short_prompt) left.short_tokens += tokens;
    }
    for (const sequence *s = b->active; s && !decoding; s = s->next)
        decoding = s->open && s->admitted && s->asked > s->t.head->turn.prompt_end;
    const int32_t tokens =
        (decoding ? shape->piece_tokens : shape->pass_tokens) - least(singles, shape->rows);
    left.short_tokens = least(left.short_tokens, any_long ? tokens / 2 : tokens);
    left.long_tokens = tokens - left.short_tokens;
    return left;
}

/* A free one, or else that of the sequence which has been out of the passes longest. */
static void take_seat(batcher *b, sequence *s) {
    int32_t seat = 0;
    for (int32_t i = 1; i < b->shape.rows && b->seats[seat]; i++)
        if (!b->seats[i] || b->seats[i]->planned_in < b->seats[seat]->planned_in) seat = i;
    if (b->seats[seat]) seat_release(b, b->seats[seat]);
    b->seats[seat] = s;
    s->seat = seat;
}

static int32_t rows_left(const batcher *b, const pass *p, const sequence *s, const budget *left) {
    const transcript_head *h = s->t.head;
    const int32_t rows = b->shape.rows - p->rows;
    if (h->kind == TURN_LOGITS) return least(rows, b->shape.logit_rows - p->logit_rows);
    return s->seat == NONE && turn_tables(&h->turn) > left->tables ? 0 : rows;
}

/* Once the pool has refused someone, only a client with nothing in it may overtake. Even that ends
 * when such a client has itself waited long, or a long prompt could wait for ever. */
static bool find_room(batcher *b, sequence *s, int32_t end, budget *left, uint64_t now) {
    tenant *t = s->tenant;
    const bool barred =
        t->refused || (left->pool_is_full && t->held > 0) || t->weight <= left->barred_weight;
    if (barred && !s->admitted) return false;
    if (make_room(b, s, end, now)) return true;
    t->refused = left->pool_is_full = true;
    if (t->held == 0 && now - s->progress_ns > PATIENCE_NS) left->barred_weight = t->weight;
    return false;
}

static void add_piece(batcher *b, pass *p, sequence *s, int32_t count, budget *left) {
    transcript_head *h = s->t.head;
    const int32_t rows = s->open ? most(s->fed + count + 1 - s->asked, 0) : 0;
    const bool new_seat = rows > 0 && h->kind == TURN_GENERATE && s->seat == NONE;
    if (new_seat) {
        take_seat(b, s);
        left->tables -= turn_tables(&h->turn);
    }
    p->pieces[p->piece_count++] = (piece){.sequence = s,
                                          .start = s->fed,
                                          .count = count,
                                          .rows = rows,
                                          .wanted = true,
                                          .of_logits = h->kind == TURN_LOGITS,
                                          .from_seat = s->fed >= h->length,
                                          .new_seat = new_seat};
    p->tokens += count;
    p->rows += rows;
    if (h->kind == TURN_LOGITS) p->logit_rows += rows;
    if (!s->tenant->in_pass) p->weight += s->tenant->weight;
    s->tenant->in_pass = s->admitted = true;
    s->tenant->served += (double)count / s->tenant->weight;
    s->fed += count;
    s->asked += rows;
    s->planned_in = b->planned + 1;
    h->running = s->open;
}

static void consider(batcher *b, pass *p, const candidate *c, budget *left, uint64_t now) {
    sequence *s = c->sequence;
    /* An earlier piece may have taken its cache or its seat. It then waits for the next pass. */
    if (tokens_wanted(b, s, now) != c->tokens) return;
    int32_t single = 1;
    int32_t *tokens = c->tokens == 1                    ? &single
                      : c->tokens <= left->short_prompt ? &left->short_tokens
                                                        : &left->long_tokens;
    int32_t count = p->piece_count < b->shape.rows ? least(c->tokens, *tokens) : 0;
    if (s->open) count = least(count, s->asked - 1 - s->fed + rows_left(b, p, s, left));
    if (count > 0) {
        const int32_t end = most(s->fed + count, s->t.head->length);
        if (!find_room(b, s, end, left, now)) return;
        cache_extend(b, s, end, p);
        add_piece(b, p, s, count, left);
        *tokens -= count;
    }
    s->tenant->backlogged |= count < c->tokens;
}

/* What a client gets while nobody else goes short is not held against it later. While others only
 * wait for room, a little is, so that their turn comes whatever their weight. */
static void level_tenants(batcher *b, bool pool_is_full) {
    double behind = INFINITY;
    for (const tenant *t = b->tenants; t; t = t->hh.next)
        if (t->backlogged) behind = fmin(behind, t->served);
    for (tenant *t = b->tenants; t; t = t->hh.next)
        t->served = pool_is_full && isinf(behind) ? fmin(t->served, b->shape.piece_tokens)
                                                  : fmax(t->served - behind, 0);
}

/* This also keeps a sequence in the same row from pass to pass. */
static int by_seat(const void *left, const void *right) {
    const piece *a = left, *b = right;
    if (a->from_seat != b->from_seat) return a->from_seat ? -1 : 1;
    if (a->sequence->seat != b->sequence->seat)
        return a->sequence->seat > b->sequence->seat ? 1 : -1;
    return a->sequence->arrival > b->sequence->arrival ? 1 : -1;
}

const pass *batcher_plan(batcher *b, uint64_t now) {
    if (!b->active || b->planned - b->landed == PASSES_IN_FLIGHT || b->landed < b->held_until)
        return NULL;
    pass *p = &b->passes[b->planned % PASSES_IN_FLIGHT];
    p->piece_count = p->move_count = p->tokens = p->rows = p->logit_rows = p->weight = 0;
    const size_t count = gather_candidates(b, now);
    budget left = budget_for(b, count);
    const uint64_t set_aside = b->counts.set_aside;
    for (size_t i = 0; i < count && p->piece_count == 0; i++) {
        if (!b->candidates[i].sequence->suspect) continue;
        if (b->landed < b->planned) return NULL;
        consider(b, p, &b->candidates[i], &left, now);
    }
    p->is_trial = p->piece_count > 0;
    if (p->is_trial) b->held_until = b->planned + 1;
    for (size_t i = 0; i < count && !p->is_trial; i++)
        if (!b->candidates[i].sequence->suspect) consider(b, p, &b->candidates[i], &left, now);
    if (p->piece_count == 0) return b->counts.set_aside == set_aside ? NULL : batcher_plan(b, now);
    level_tenants(b, left.pool_is_full);
    qsort(p->pieces, (size_t)p->piece_count, sizeof *p->pieces, by_seat);
    for (int32_t i = 0; i < p->piece_count; i++) {
        followers_serve(b, p->pieces[i].sequence);
        sequence_file(b, p->pieces[i].sequence);
    }
    b->planned++;
    b->counts.passes++;
    b->counts.batched += (uint64_t)p->piece_count;
    b->counts.tokens_read += (uint64_t)p->tokens;
    return p;
}
