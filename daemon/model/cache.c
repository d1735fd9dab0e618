#include "daemon/model/cache.h"

#include <utlist.h>

void cache_rewind(batcher *b, sequence *s, int32_t length) {
    if (s->snapshot_length > length) unit_release(&b->slots, &s->snapshot);
    if (s->fed > length && b->shape.slots > 0) {
        unit_release(&b->slots, &s->slot);
        s->slot = s->snapshot;
        s->snapshot = NONE;
        s->fed = s->slot == NONE ? 0 : s->snapshot_length;
    }
    s->fed = least(s->fed, length);
    while (s->page_count > pages_for(b, s->fed))
        unit_release(&b->pages, &s->pages[--s->page_count]);
    s->admitted = false;
}

/* Only the page that the next token goes into can be both shared and written. */
static bool writes_shared_page(const batcher *b, const sequence *s) {
    const int32_t next = s->fed / b->shape.page_tokens;
    return next < s->page_count && !unit_is_private(&b->pages, s->pages[next]);
}

int32_t cache_pages_needed(const batcher *b, const sequence *s, int32_t end) {
    return most(pages_for(b, end) - s->page_count, 0) + writes_shared_page(b, s);
}

int32_t cache_slots_needed(const batcher *b, const sequence *s) {
    return b->shape.slots > 0 && !unit_is_private(&b->slots, s->slot);
}

static void make_private(unit_pool *units, int32_t *unit, bool of_slot, pass *p) {
    const int32_t copy = unit_take(units);
    p->moves[p->move_count++] = (move){of_slot, *unit, copy};
    unit_release(units, unit);
    *unit = copy;
}

/* Just before the prompt's last token if a piece starts there, and else just after it. */
static void take_snapshot(batcher *b, sequence *s) {
    const int32_t end = s->t.head->turn.prompt_end;
    if (!s->open || s->slot == NONE || s->fed < end - 1 || s->fed > end) return;
    if (s->snapshot != NONE && s->snapshot_length >= end - 1) return;
    unit_release(&b->slots, &s->snapshot);
    if (b->slots.free_count == 0) return;
    s->snapshot = unit_share(&b->slots, s->slot);
    s->snapshot_length = s->fed;
}

void cache_extend(batcher *b, sequence *s, int32_t end, pass *p) {
    if (writes_shared_page(b, s))
        make_private(&b->pages, &s->pages[s->fed / b->shape.page_tokens], false, p);
    while (s->page_count < pages_for(b, end)) s->pages[s->page_count++] = unit_take(&b->pages);
    take_snapshot(b, s);
    if (cache_slots_needed(b, s)) make_private(&b->slots, &s->slot, true, p);
}

void seat_release(batcher *b, sequence *s) {
    if (s->seat != NONE) b->seats[s->seat] = NULL;
    s->seat = NONE;
}

static void cache_share(batcher *b, sequence *heir, const sequence *parent, int32_t length) {
    heir->fed = parent->fed;
    heir->page_count = pages_for(b, parent->fed);
    for (int32_t i = 0; i < heir->page_count; i++)
        heir->pages[i] = unit_share(&b->pages, parent->pages[i]);
    heir->slot = unit_share(&b->slots, parent->slot);
    heir->snapshot = unit_share(&b->slots, parent->snapshot);
    heir->snapshot_length = parent->snapshot_length;
    cache_rewind(b, heir, length);
}

static void follow(sequence *s, sequence *leader, int32_t common) {
    s->leader = leader;
    s->common = common;
    DL_APPEND2(leader->followers, s, follower_prev, follower_next);
}

static void unfollow(sequence *s) {
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a follower has a leader */
    DL_DELETE2(s->leader->followers, s, follower_prev, follower_next);
    s->leader = NULL;
}

void cache_inherit(batcher *b, sequence *heir, sequence *parent, int32_t length) {
    int32_t common = most(length - 1, 0);
    if (parent->leader) {
        length = common = least(common, parent->common);
        parent = parent->leader;
    }
    /* A parent that has results to give before it gets there may have to wait for its client. */
    const bool will_read = !parent->open || parent->asked > common;
    if (parent->fed < common && will_read) {
        follow(heir, parent, common);
        sequence_file(b, parent);
    } else {
        cache_share(b, heir, parent, length);
    }
}

static void hand_down(batcher *b, sequence *follower) {
    cache_share(b, follower, follower->leader, follower->common);
    unfollow(follower);
    sequence_file(b, follower);
}

void followers_serve(batcher *b, sequence *leader) {
    sequence *s, *next;
    DL_FOREACH_SAFE2 (leader->followers, s, next, follower_next)
        if (s->common <= leader->fed) hand_down(b, s);
}

void followers_part(batcher *b, sequence *s, int32_t kept) {
    sequence *leader = s->leader, *heir = NULL, *f, *next;
    if (leader) {
        s->common = least(s->common, kept);
        followers_serve(b, leader);
        sequence_file(b, leader);
    }
    /* Of those that have to leave, the longest leads the others. */
    DL_FOREACH2 (s->followers, f, follower_next)
        if (f->common > (heir ? heir->common : kept)) heir = f;
    if (!heir) return;
    hand_down(b, heir);
    DL_FOREACH_SAFE2 (s->followers, f, next, follower_next) {
        if (f->common <= kept) continue;
        unfollow(f);
        follow(f, heir, f->common);
    }
    sequence_file(b, heir);
}

void sequence_file(batcher *b, sequence *s) {
    s->eager &= s->fed < s->t.head->length - 1;
    const bool busy = s->open || s->eager || s->followers;
    if (!busy) cache_rewind(b, s, s->fed);
    sequence **list = busy ? &b->active : s->page_count > 0 ? &b->idle : &b->cold;
    if (list == s->list) return;
    if (s->list) DL_DELETE(*s->list, s);
    s->list = list;
    s->arrival = b->arrivals++;
    DL_APPEND(*list, s);
}
