#include "daemon/memory/name_change.h"

#include "daemon/host.h"

#include <inttypes.h>
#include <stdlib.h>

dcd_code name_list_add(name_list *list, name *n, dcd_error *error) {
    if (list->count == list->room) {
        const size_t room = 2 * list->room + 8;
        name **grown = reallocarray(list->names, room, sizeof(name *));
        if (!grown) {
            free(n);
            return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a name");
        }
        list->names = grown;
        list->room = room;
    }
    list->names[list->count++] = n;
    return DCD_OK;
}

static int compare_stems(const name *a, const name *b) {
    const int order =
        memcmp(a->text, b->text, a->stem_length < b->stem_length ? a->stem_length : b->stem_length);
    return order ? order : a->stem_length - b->stem_length;
}

static int compare_names(const void *first, const void *second) {
    const name *a = *(name *const *)first, *b = *(name *const *)second;
    int order = compare_stems(a, b);
    if (order == 0) order = strcmp(a->text, b->text);
    return order ? order : (int)a->kind - (int)b->kind;
}

dcd_code name_list_sort(name_list *list, dcd_error *error) {
    if (list->count < 2) return DCD_OK;
    qsort(list->names, list->count, sizeof(name *), compare_names);
    dcd_code code = DCD_OK;
    size_t kept = 1;
    for (size_t i = 1; i < list->count; i++) {
        name *n = list->names[i];
        if (compare_names(&n, &list->names[kept - 1]) != 0) {
            list->names[kept++] = n;
            continue;
        }
        if (n->kind != NAME_REMOVAL)
            code = fail(error, DCD_BAD_ARGUMENT, "%s: given twice", n->text);
        free(n);
    }
    list->count = kept;
    return code;
}

void name_list_clear(name_list *list) {
    for (size_t i = 0; i < list->count; i++) free(list->names[i]);
    free(list->names);
    *list = (name_list){0};
}

/* The change's names that have one stem. */
typedef struct kin {
    family *family;
    name **begin, **end;
} kin;

/* What makes the layer a layer, and so tells its owner: its lead or its refusal. NULL if there is
 * none. */
static const name *head_of(const family *f) {
    for (const name *n = f->names; n; n = n->next)
        if (n->part == PART_LEAD || n->kind == NAME_REFUSAL) return n;
    return NULL;
}

static dcd_code mark_going(name_change *change, name *old) {
    const name *head = name_is_of_layer(old) ? head_of(old->family) : NULL;
    if ((head ? head : old)->publisher != change->uid && !is_administrator(change->uid))
        return fail(change->error, DCD_DENIED,
                    "'%s' was published by another user; only they or the administrator can "
                    "remove it",
                    old->text);
    change->growth -= old->state != NAME_GOING;
    old->state = NAME_GOING;
    old->change = change->id;
    return DCD_OK;
}

static dcd_code check_removal(name_change *change, const family *f, const name *n) {
    bool found = false;
    for (int whole_layer = 0; whole_layer < (n->part ? 1 : 2) && !found; whole_layer++) {
        for (name *old = f->names; old; old = old->next) {
            if (!whole_layer && strcmp(old->text, n->text) != 0) continue;
            TRY(mark_going(change, old));
            found = true;
        }
    }
    if (found) return DCD_OK;
    return fail(change->error, DCD_NOT_FOUND, "nothing is published as '%s'", n->text);
}

static dcd_code check_removals(name_change *change, kin k) {
    for (name **n = k.begin; n < k.end; n++) TRY(check_removal(change, k.family, *n));
    const name *going = NULL, *staying = NULL;
    for (const name *old = k.family->names; old; old = old->next)
        if (old->part) *(old->state == NAME_GOING ? &going : &staying) = old;
    if (!going || !staying || !head_of(k.family)) return DCD_OK;
    return fail(change->error, DCD_BAD_ARGUMENT,
                "'%s' is a part of a layer, which goes whole: remove '%s', or publish it anew",
                going->text, k.family->stem);
}

/* A part that comes without its lead joins the layer that is there, and so gets its owner. */
static dcd_code check_joining(name_change *change, const family *f, name *n) {
    const name *head = head_of(f);
    for (const name *old = f->names; old && !head; old = old->next)
        if (old->part) head = old;
    if (!head) return DCD_OK;
    if (head->publisher != change->uid && !(change->replace && is_administrator(change->uid)))
        return fail(change->error, DCD_DENIED, "'%s' would be a part of another user's layer",
                    n->text);
    if (head->kind == NAME_REFUSAL)
        return fail(change->error, DCD_EXISTS,
                    "'%s' would be a part of a refused layer; replace that whole", n->text);
    n->publisher = head->publisher;
    return DCD_OK;
}

static dcd_code check_addition(name_change *change, const family *f, name *n, bool is_afresh) {
    n->publisher = change->uid;
    if (n->part && !is_afresh) TRY(check_joining(change, f, n));
    for (name *old = f->names; old; old = old->next) {
        if (name_is_of_layer(old) != name_is_of_layer(n)) continue;
        const bool same = strcmp(old->text, n->text) == 0;
        if (!same && !(is_afresh && name_is_of_layer(n))) continue;
        if (!change->replace)
            return fail(change->error, DCD_EXISTS, "'%s' is already published%s", old->text,
                        same || !old->part ? "" : ", and would become part of the new layer");
        TRY(mark_going(change, old));
    }
    change->growth++;
    return DCD_OK;
}

static dcd_code check_additions(name_change *change, kin k) {
    bool has_lead = false, has_parts = false, is_refused = false;
    for (name **n = k.begin; n < k.end; n++) {
        has_lead |= (*n)->part == PART_LEAD;
        has_parts |= (*n)->part != NO_PART;
        is_refused |= (*n)->kind == NAME_REFUSAL;
    }
    if (is_refused && has_parts)
        return fail(change->error, DCD_BAD_ARGUMENT, "the layer '%s' is both given and refused",
                    k.family->stem);
    for (name **n = k.begin; n < k.end; n++)
        TRY(check_addition(change, k.family, *n, has_lead || is_refused));
    return DCD_OK;
}

static void begin_phase(name_change *change, change_phase phase) {
    change->phase = phase;
    change->next = 0;
}

static step_result hold_next(name_change *change) {
    name **names = change->list->names, *first = names[change->held];
    family *f = family_of(change->table, first);
    if (f && f->changed) return STEP_BLOCKED;
    dcd_code code = DCD_OK;
    if (f) {
        kin k = {f, names + change->held, names + change->held};
        while (k.end < names + change->list->count && compare_stems(*k.end, first) == 0)
            (*k.end++)->family = f;
        change->held = (size_t)(k.end - names);
        f->changed = &change->in_effect;
        code = first->kind == NAME_REMOVAL ? check_removals(change, k) : check_additions(change, k);
    } else {
        code = fail(change->error, DCD_OUT_OF_MEMORY, "no host memory for a name");
    }
    if (code != DCD_OK) begin_phase(change, UNDOING);
    return STEP_MORE;
}

/* From here on the change cannot fail. */
static void begin_adding(name_change *change) {
    name_table *t = change->table;
    const uint64_t total = t->count + (uint64_t)change->growth;
    if (change->growth > 0 && total > t->heap->settings->max_names) {
        error_format(change->error, DCD_LIMIT, "%" PRIu64 " names would pass --max-names", total);
        begin_phase(change, UNDOING);
        return;
    }
    t->count = total;
    wire_writer record;
    record_begin(&record, "unfinished_change");
    journal_put(t->heap->journal, change->id, &record, -1, -1);
    begin_phase(change, ADDING);
}

static kin next_kin(name_change *change) {
    name **names = change->list->names;
    kin k = {names[change->next]->family, names + change->next, names + change->next};
    while (k.end < names + change->held && (*k.end)->family == k.family) k.end++;
    change->next = (size_t)(k.end - names);
    return k;
}

static void add_kin(name_change *change, kin k) {
    name_table *t = change->table;
    for (const name *old = k.family->names; old; old = old->next)
        if (old->state == NAME_GOING) name_record(t, old);
    for (name **each = k.begin; each < k.end && (*each)->kind != NAME_REMOVAL; each++) {
        name *n = *each;
        n->id = journal_new_id(t->heap->journal);
        n->state = NAME_COMING;
        n->change = change->id;
        if (n->buffer) buffer_seal(n->buffer, change->uid);
        name_add(t, k.family, n);
        name_record(t, n);
    }
}

static void let_go_of_kin(name_change *change, kin k) {
    name *n, *next;
    LL_FOREACH_SAFE(k.family->names, n, next) {
        if (n->state == NAME_GOING && change->in_effect)
            name_remove(change->table, n, change->releaser);
        else
            n->state = NAME_SETTLED;
    }
    family_let_go(change->table, k.family);
    for (name **each = k.begin; each < k.end; each++) {
        if (!change->in_effect || (*each)->kind == NAME_REMOVAL) free(*each);
        *each = NULL;
    }
}

step_result name_change_step(name_change *change) {
    journal *j = change->table->heap->journal;
    if (!change->id) change->id = journal_new_id(j);
    if (change->phase == HOLDING) {
        if (change->held < change->list->count) return hold_next(change);
        begin_adding(change);
    } else if (change->next < change->held) {
        (change->phase == ADDING ? add_kin : let_go_of_kin)(change, next_kin(change));
    } else if (change->phase == ADDING) {
        journal_send(j, FRAME_DELETE, change->id);
        change->in_effect = true;
        begin_phase(change, CLEARING);
    } else {
        return STEP_LAST;
    }
    return STEP_MORE;
}
