/* Who gives way when the pool is short. What costs least goes first: snapshots, then the caches of
 * idle sequences, then those of sequences with work to do, which are set aside and computed again.
 *
 * A sequence is *admitted* once it has the pages for all its tokens. One that is not yet waits for
 * room, unless another client holds far more than its share. One that is, and needs a page for its
 * next token, takes from the newest sequence of the client that holds most. */
#include "daemon/model/cache.h"

#include <math.h>
#include <utlist.h>

/* Less would let two clients take the pool from each other by turns. */
#define UNFAIR_RATIO 2.0

static bool is_planned(const batcher *b, const sequence *s) { return s->planned_in > b->planned; }

bool is_stalled(const sequence *s, uint64_t now) {
    const transcript_head *h = s->t.head;
    const bool lacks_mask =
        h->turn.mask_each && h->ready == h->length && h->mask_position < h->length;
    const bool unread = h->turn.logprobs && h->ready - h->received >= UNREAD_SCORES;
    return s->open && !s->followers && (lacks_mask || unread) && now - s->progress_ns > PATIENCE_NS;
}

static double share_of(const batcher *b, const tenant *a, int32_t pages) {
    const double slots = b->shape.slots > 0 && pages > 0 ? 1.0 / b->shape.slots : 0;
    return fmax((double)pages / b->shape.pages, slots) / a->weight;
}

/* Sets each tenant's share of the pool, and counts the admitted sequences that will go on. */
static int32_t survey(batcher *b, uint64_t now) {
    int32_t running = 0;
    for (tenant *a = b->tenants; a; a = a->hh.next) a->held = a->admitted = 0;
    for (const sequence *s = b->active; s; s = s->next) {
        if (!s->admitted) continue;
        s->tenant->held += share_of(b, s->tenant, s->page_count);
        s->tenant->admitted++;
        running += !is_stalled(s, now);
    }
    return running;
}

static bool drop_a_snapshot(batcher *b) {
    sequence *const lists[] = {b->idle, b->active};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        for (sequence *s = lists[i]; s; s = s->next)
            if (s->snapshot != NONE) {
                unit_release(&b->slots, &s->snapshot);
                return true;
            }
    return false;
}

static sequence *idle_victim(const batcher *b, bool any, uint64_t now) {
    for (sequence *s = b->idle; s; s = s->next) {
        const bool frees = unit_is_private(&b->pages, s->pages[s->page_count - 1]) ||
                           unit_is_private(&b->slots, s->slot);
        if (!is_planned(b, s) && (any || frees)) return s;
    }
    for (sequence *s = b->active; s; s = s->next)
        if (s->page_count > 0 && !is_planned(b, s) && is_stalled(s, now)) return s;
    return NULL;
}

/* A client's only sequence counts for nothing, so that the oldest of those always gets to its end.
 */
static double excess(const tenant *t) { return t->admitted > 1 ? t->held : 0; }

static bool gives_way_before(const sequence *a, const sequence *b) {
    if (a->admitted != b->admitted) return b->admitted;
    if (excess(a->tenant) != excess(b->tenant)) return excess(a->tenant) > excess(b->tenant);
    return a->arrival > b->arrival;
}

static sequence *active_victim(const batcher *b, const sequence *s, int32_t end, bool must) {
    const double share = s->tenant->held + share_of(b, s->tenant, pages_for(b, end));
    sequence *victim = NULL;
    for (sequence *other = b->active; other; other = other->next) {
        if (other == s || other->page_count == 0 || is_planned(b, other)) continue;
        const bool may = s->admitted       ? gives_way_before(other, s)
                         : other->admitted ? excess(other->tenant) > UNFAIR_RATIO * share
                                           : must;
        if (may && (!victim || gives_way_before(other, victim))) victim = other;
    }
    return victim;
}

bool make_room(batcher *b, sequence *s, int32_t end, uint64_t now) {
    if (s->admitted && cache_pages_needed(b, s, end) <= b->pages.free_count &&
        cache_slots_needed(b, s) <= b->slots.free_count)
        return true;
    for (;;) {
        /* A newcomer leaves each running sequence a page to grow into. */
        const int32_t running = survey(b, now), spare = s->admitted ? 0 : running;
        const int32_t pages = cache_pages_needed(b, s, end);
        const bool lacks_slot = cache_slots_needed(b, s) > b->slots.free_count;
        if (!lacks_slot && (pages == 0 || pages + spare <= b->pages.free_count)) return true;
        if (lacks_slot && drop_a_snapshot(b)) continue;
        const bool must = s->admitted || running == 0;
        sequence *victim = idle_victim(b, false, now);
        if (!victim && must) victim = idle_victim(b, true, now);
        if (!victim) victim = active_victim(b, s, end, must);
        if (!victim || victim == s) return false;
        b->counts.set_aside += victim->list == &b->active;
        cache_rewind(b, victim, 0);
        sequence_file(b, victim);
    }
}
