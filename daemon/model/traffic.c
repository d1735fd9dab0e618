#include "daemon/model/traffic.h"

#include <stdlib.h>

enum { ALIGNMENT = 16, SPANS_OF_A_PIECE = 10, OTHER_SPANS = 16 };

/* One pass's copies, as they are being listed. */
typedef struct packing {
    traffic *t;
    arena_front *front; /* on the device */
    uint64_t used;      /* of the pinned memory */
    copy_span *next;
} packing;

static size_t row_bytes(const traffic *t) {
    return (size_t)t->arena->shape.vocabulary * sizeof(float);
}

static size_t table_bytes(const traffic *t) {
    return (size_t)t->arena->shape.rows * (size_t)t->arena->table_pages * sizeof *t->table;
}

dcd_code traffic_create(traffic *t, const backend *api, const device_info *device,
                        dcd_error *error) {
    const geometry *shape = &t->arena->shape;
    const size_t rows = (size_t)shape->rows;
    const size_t spans = rows * (SPANS_OF_A_PIECE + (size_t)t->plan->pool_count) + OTHER_SPANS;
    t->part_bytes =
        round_up(sizeof(arena_front) + table_bytes(t) + rows * mask_bytes(shape->vocabulary) +
                     (MAX_PASS_TABLES + (size_t)shape->logit_rows) * row_bytes(t) +
                     (rows * SPANS_OF_A_PIECE + OTHER_SPANS) * ALIGNMENT,
                 device->slab_unit);
    bool allocated = (t->table = malloc(table_bytes(t))) != NULL;
    for (int i = 0; i < PASSES_IN_FLIGHT; i++) {
        t->parts[i].spans = malloc(spans * sizeof(copy_span));
        allocated &= t->parts[i].spans != NULL;
    }
    if (!allocated) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a model");
    traffic_forget(t);
    slab_mapping made;
    TRY(api->slab_create(MEMORY_HOST, PASSES_IN_FLIGHT * t->part_bytes, &made, error));
    t->pinned = made;
    return DCD_OK;
}

void traffic_destroy(traffic *t, const backend *api) {
    if (t->pinned.host) api->slab_destroy(&t->pinned);
    for (int i = 0; i < PASSES_IN_FLIGHT; i++) free(t->parts[i].spans);
    free(t->table);
}

void traffic_forget(traffic *t) { memset(t->table, -1, table_bytes(t)); }

static void add_span(packing *k, void *dst, const void *src, uint64_t bytes) {
    if (bytes > 0) *k->next++ = (copy_span){dst, src, bytes};
}

static uint64_t take_pinned(packing *k, uint64_t bytes) {
    const uint64_t at = k->used;
    k->used += round_up(bytes, ALIGNMENT);
    return at;
}

/* Memory for the caller to fill, which goes to `dst`. */
static void *upload(packing *k, void *dst, uint64_t bytes) {
    const uint64_t at = take_pinned(k, bytes);
    add_span(k, dst, k->t->pinned.device + at, bytes);
    return k->t->pinned.host + at;
}

/* Where `src` will be once the pass has ended. */
static const void *download(packing *k, const void *src, uint64_t bytes) {
    const uint64_t at = take_pinned(k, bytes);
    add_span(k, k->t->pinned.device + at, src, bytes);
    return k->t->pinned.host + at;
}

static void add_unit_copy(packing *k, uint64_t at, uint64_t bytes, const move *m) {
    char *first = k->t->base + at;
    add_span(k, first + (uint64_t)m->to * bytes,
             m->from == NONE ? NULL : first + (uint64_t)m->from * bytes, bytes);
}

static void add_move(packing *k, const move *m) {
    const blueprint *plan = k->t->plan;
    if (m->of_slot) add_unit_copy(k, k->t->arena->slots, plan->slot_bytes, m);
    for (int i = 0; !m->of_slot && i < plan->pool_count; i++)
        if (!plan->pools[i].of_slots)
            add_unit_copy(k, plan->pools[i].at, plan->pools[i].unit_bytes, m);
}

static void *upload_row(packing *k, uint64_t table, int32_t seat, size_t bytes) {
    return upload(k, k->t->base + table + (size_t)seat * bytes, bytes);
}

static void fill_settings(float *row, const turn *t) {
    const dcd_sampling *s = &t->sampling;
    row[SAMPLE_TEMPERATURE] = s->temperature;
    row[SAMPLE_TOP_K] = (float)s->top_k;
    row[SAMPLE_TOP_P] = s->top_p;
    row[SAMPLE_MIN_P] = s->min_p;
    row[SAMPLE_PRESENCE] = s->presence_penalty;
    row[SAMPLE_FREQUENCY] = s->frequency_penalty;
    row[SAMPLE_REPETITION] = s->repetition_penalty;
    row[SAMPLE_FLAGS] =
        (float)((t->bias_count ? SAMPLE_USES_BIAS : 0) | (t->masked ? SAMPLE_USES_MASK : 0) |
                (t->logprobs ? SAMPLE_WANTS_LOGPROB : 0) |
                (t->top_logprobs ? SAMPLE_WANTS_TOP : 0));
}

static void fill_seat(packing *k, const piece *p) {
    const sequence *s = p->sequence;
    const turn *t = &s->t.head->turn;
    const arena *a = k->t->arena;
    const size_t mask = mask_bytes(a->shape.vocabulary), row = row_bytes(k->t);
    if (t->masked && (p->new_seat || t->mask_each))
        memcpy(upload_row(k, a->masks, s->seat, mask), s->t.mask, mask);
    if (!p->new_seat) return;
    fill_settings(upload(k, k->front->settings[s->seat], sizeof k->front->settings[0]), t);
    *(uint64_t *)upload(k, &k->front->seeds[s->seat], sizeof t->seed) = t->seed;
    if (turn_counts_tokens(t)) {
        int32_t *counts = memset(upload_row(k, a->counts, s->seat, row), 0, row);
        for (int32_t i = 0; i < t->prompt_end; i++) counts[s->t.tokens[i]] = SAMPLE_IN_PROMPT;
        for (int32_t i = t->prompt_end; i < s->t.head->length; i++) counts[s->t.tokens[i]]++;
    }
    if (t->bias_count > 0) {
        float *biases = memset(upload_row(k, a->biases, s->seat, row), 0, row);
        for (int32_t i = 0; i < t->bias_count; i++)
            biases[s->t.biases[i].token] += s->t.biases[i].bias;
    }
}

static void fill_table_row(packing *k, int32_t index, const piece *p) {
    const arena *a = k->t->arena;
    const size_t row = (size_t)index * (size_t)a->table_pages;
    const int32_t *pages = p->sequence->pages,
                  end = (p->start + p->count - 1) / a->shape.page_tokens + 1;
    int32_t *known = k->t->table + row, same = 0;
    while (same < end && known[same] == pages[same]) same++;
    const size_t bytes = (size_t)(end - same) * sizeof *pages;
    memcpy(known + same, pages + same, bytes);
    memcpy(upload(k, (int32_t *)(k->t->base + a->table) + row + same, bytes), pages + same, bytes);
}

/* The pieces whose token is in a seat come first, by seat, so most are one copy. Gives their count.
 */
static int32_t fetch_from_seats(packing *k, const pass *p) {
    int32_t count = 0;
    for (; count < p->piece_count && p->pieces[count].from_seat; count++) {
        const int32_t seat = p->pieces[count].sequence->seat;
        if (count > 0 && p->pieces[count - 1].sequence->seat == seat - 1)
            k->next[-1].bytes += sizeof(int32_t);
        else
            add_span(k, &k->front->by_token.ids[count], &k->front->last_tokens[seat],
                     sizeof(int32_t));
    }
    return count;
}

static void fill_tokens(packing *k, const pass *p, int32_t size) {
    token_inputs *to = &k->front->by_token;
    const int32_t page_tokens = k->t->arena->shape.page_tokens, seated = fetch_from_seats(k, p);
    int32_t *ids = upload(k, to->ids + seated, (size_t)(size - seated) * sizeof *ids);
    int32_t *positions = upload(k, to->positions, (size_t)size * sizeof *ids);
    int32_t *cache_slots = upload(k, to->cache_slots, (size_t)size * sizeof *ids), n = 0;
    for (const piece *e = p->pieces; e < p->pieces + p->piece_count; e++) {
        const sequence *s = e->sequence;
        for (int32_t at = e->start; at < e->start + e->count; at++, n++) {
            if (!e->from_seat) ids[n - seated] = s->t.tokens[at];
            positions[n] = at;
            cache_slots[n] = s->pages[at / page_tokens] * page_tokens + at % page_tokens;
        }
    }
    for (; n < size; n++) {
        ids[n - seated] = cache_slots[n] = -1;
        positions[n] = 0;
    }
}

static void fill_rows(packing *k, const pass *p, int32_t size) {
    row_inputs *in = upload(k, &k->front->by_row, sizeof *in);
    int32_t row = 0;
    in->starts[0] = 0;
    for (int32_t i = 0; i < size; i++) {
        const piece *e = i < p->piece_count ? &p->pieces[i] : NULL;
        in->starts[i + 1] = in->starts[i] + (e ? e->count : 0);
        in->lengths[i] = e ? e->start + e->count : 0;
        in->state_slots[i] = e ? e->sequence->slot : -1;
        for (int32_t back = e ? e->rows : 0; back > 0; back--, row++) {
            const sequence *s = e->sequence;
            const int32_t result = in->lengths[i] - back + 1;
            in->rows[row] = in->starts[i + 1] - back;
            in->seats[row] = e->of_logits ? -1 : s->seat;
            in->positions[row] = result;
            in->given[row] = result < s->t.head->turn.prompt_end ? s->t.tokens[result] : -1;
        }
    }
    for (; row < size; row++) {
        in->rows[row] = in->seats[row] = in->given[row] = -1;
        in->positions[row] = 0;
    }
}

static pass_results fetch_results(packing *k, const pass *p) {
    traffic *t = k->t;
    const row_outputs *out = &k->front->outputs;
    const uint64_t rows = (uint64_t)p->rows;
    uint64_t at = take_pinned(k, (uint64_t)p->logit_rows * row_bytes(t)), row = 0;
    pass_results results = {.logits = (const float *)(t->pinned.host + at),
                            .tokens = download(k, out->tokens, rows * sizeof *out->tokens)};
    bool scored = false;
    for (const piece *e = p->pieces; e < p->pieces + p->piece_count; e++) {
        const uint64_t bytes = e->of_logits ? (uint64_t)e->rows * row_bytes(t) : 0;
        add_span(k, t->pinned.device + at, t->base + t->arena->logits + row * row_bytes(t), bytes);
        at += bytes;
        row += (uint64_t)e->rows;
        scored |= e->rows > 0 && e->sequence->t.head->turn.logprobs;
    }
    if (!scored) return results;
    results.logprobs = download(k, out->logprobs, rows * sizeof *out->logprobs);
    results.top_tokens = download(k, out->top_tokens, rows * sizeof *out->top_tokens);
    results.top_logprobs = download(k, out->top_logprobs, rows * sizeof *out->top_logprobs);
    return results;
}

void traffic_fill(traffic *t, int part, const pass *p, job *j) {
    copy_span *spans = t->parts[part].spans;
    packing k = {t, (arena_front *)t->base, (uint64_t)part * t->part_bytes, spans};
    for (int32_t i = 0; i < p->move_count; i++) add_move(&k, &p->moves[i]);
    for (int32_t i = 0; i < p->piece_count; i++) {
        const piece *e = &p->pieces[i];
        if (e->rows > 0 && !e->of_logits) fill_seat(&k, e);
        if (t->plan->page_bytes > 0) fill_table_row(&k, i, e);
    }
    fill_tokens(&k, p, j->sizes.tokens);
    fill_rows(&k, p, j->sizes.sequences);
    j->before = (copy_list){spans, (int)(k.next - spans)};
    spans = k.next;
    t->parts[part].results = fetch_results(&k, p);
    j->after = (copy_list){spans, (int)(k.next - spans)};
}
