#include "daemon/memory/names.h"

#include <stdio.h>
#include <stdlib.h>

typedef struct unfinished {
    uint64_t id;
    struct unfinished *next;
} unfinished;

static bool is_good_text(wire_bytes text) {
    bool good = text.size >= 1 && text.size <= WIRE_MAX_NAME;
    for (size_t at = 0; good && at < text.size;) {
        const size_t length = utf8_length(text.data + at, text.size - at);
        good = length > 0 && (uint8_t)text.data[at] >= ' ' && text.data[at] != 0x7f;
        at += length;
    }
    return good;
}

/* How much of the text is its family's stem. */
static size_t stem_length(wire_bytes text, part_kind *part) {
    const char *colon = memrchr(text.data, ':', text.size);
    char argument[WIRE_MAX_NAME + 1] = "";
    *part = NO_PART;
    if (!colon || colon == text.data || text.size > WIRE_MAX_NAME) return text.size;
    memcpy(argument, colon + 1, (size_t)(text.data + text.size - colon - 1));
    *part = layer_part_kind(argument);
    return *part ? (size_t)(colon - text.data) : text.size;
}

static dcd_code make_name(name_kind kind, wire_bytes text, wire_bytes cause, name **made,
                          dcd_error *error) {
    if (!is_good_text(text))
        return fail(error, DCD_BAD_ARGUMENT,
                    "a name needs 1 to %d bytes of UTF-8 with no control characters",
                    WIRE_MAX_NAME);
    name *n = *made = calloc(1, sizeof *n + text.size + 1 + cause.size + 1);
    if (!n) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a name");
    n->kind = kind;
    n->length = (uint16_t)text.size;
    n->stem_length = (uint16_t)stem_length(text, &n->part);
    memcpy(n->text, text.data, text.size);
    if (kind == NAME_REFUSAL) n->cause = memcpy(n->text + text.size + 1, cause.data, cause.size);
    return DCD_OK;
}

dcd_code name_for_tensor(wire_bytes text, const wire_value *tensor, name **made, dcd_error *error) {
    wire_tensor parsed;
    TRY(wire_read_tensor(tensor, &parsed, error));
    if (parsed.place != WIRE_BUFFER)
        return fail(error, DCD_BAD_ARGUMENT, "only a tensor in a buffer can be published");
    TRY(make_name(NAME_TENSOR, text, (wire_bytes){0}, made, error));
    (*made)->tensor = parsed;
    return DCD_OK;
}

dcd_code name_for_refusal(wire_bytes text, wire_bytes cause, name **made, dcd_error *error) {
    part_kind part;
    if (stem_length(text, &part) < text.size)
        return fail(error, DCD_BAD_ARGUMENT, "names a part, and only a whole layer can be refused");
    if (cause.size >= DCD_MESSAGE_SIZE) cause.size = DCD_MESSAGE_SIZE - 1;
    return make_name(NAME_REFUSAL, text, cause, made, error);
}

static dcd_code nothing_published(wire_bytes text, dcd_error *error) {
    return fail(error, DCD_NOT_FOUND, "nothing is published as '%.*s'", WIRE_QUOTE(text));
}

dcd_code name_for_removal(wire_bytes text, name **made, dcd_error *error) {
    if (!is_good_text(text)) return nothing_published(text, error);
    return make_name(NAME_REMOVAL, text, (wire_bytes){0}, made, error);
}

static bool is_visible(const name *n) {
    return n->state == NAME_SETTLED || *n->family->changed == (n->state == NAME_COMING);
}

static family *find_family(const name_table *t, const char *stem, size_t length) {
    family *f;
    HASH_FIND(hh, t->families, stem, length, f);
    return f;
}

/* `suffix` is what follows the stem. */
static const name *member(const family *f, name_kind kind, wire_bytes suffix) {
    for (const name *n = f ? f->names : NULL; n; n = n->next)
        if (n->kind == kind && wire_equals(suffix, n->text + n->stem_length) && is_visible(n))
            return n;
    return NULL;
}

static const name *part_named(const family *f, const char *argument) {
    for (const name *n = f->names; n; n = n->next)
        if (n->part && strcmp(n->text + n->stem_length + 1, argument) == 0 && is_visible(n))
            return n;
    return NULL;
}

static dcd_code check_not_refused(const family *f, dcd_error *error) {
    const name *n = member(f, NAME_REFUSAL, (wire_bytes){"", 0});
    if (!n) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "the layer '%s' was refused: %s", n->text, n->cause);
}

/* As "w, w_scale". Empty if it has none. */
static void list_parts(const family *f, char *text, size_t room) {
    size_t used = 0;
    text[0] = '\0';
    for (const name *n = f ? f->names : NULL; n && used < room; n = n->next)
        if (n->part && is_visible(n))
            used += (size_t)snprintf(text + used, room - used, "%s%s", used ? ", " : "",
                                     n->text + n->stem_length + 1);
}

dcd_code name_get(const name_table *t, wire_bytes text, const name **found, dcd_error *error) {
    part_kind part;
    const size_t stem = stem_length(text, &part);
    const family *f = find_family(t, text.data, stem);
    *found = member(f, NAME_TENSOR, (wire_bytes){text.data + stem, text.size - stem});
    if (*found) return DCD_OK;
    TRY(check_not_refused(f, error));
    char parts[DCD_MESSAGE_SIZE];
    list_parts(f, parts, sizeof parts);
    if (part || !parts[0]) return nothing_published(text, error);
    return fail(error, DCD_NOT_FOUND,
                "'%s' is a layer, not a tensor. Its parts are %s: name one as in '%s:%.*s'",
                f->stem, parts, f->stem, (int)strcspn(parts, ","), parts);
}

/* A part that the op would leave out, or that is a stranger's, would change the result unseen.
 * Records of version 1 can hold the second kind. */
static dcd_code check_parts(const family *f, const name *lead, op_id op, dcd_error *error) {
    for (const name *n = f->names; n; n = n->next) {
        if (!n->part || !is_visible(n)) continue;
        const char *argument = n->text + n->stem_length + 1;
        int index;
        if (n->publisher != lead->publisher)
            return fail(error, DCD_DENIED, "'%s' was published by another user than its layer",
                        n->text);
        if (op_find_tensor(op, argument, strlen(argument), &index, NULL) != DCD_OK)
            return fail(error, DCD_BAD_ARGUMENT,
                        "the layer '%s' has a %s, which %s does not take; it is for another op",
                        f->stem, argument, op_table[op].name);
    }
    return DCD_OK;
}

dcd_code names_expand_layer(const name_table *t, wire_call *call, dcd_error *error) {
    const op_info *info = &op_table[call->op];
    const int lead = op_layer_lead(call->op);
    if (lead < 0 || call->tensors[lead].place != WIRE_NAME) return DCD_OK;
    const wire_bytes text = call->tensors[lead].name;
    const family *f = find_family(t, text.data, text.size);
    TRY(check_not_refused(f, error));
    const name *first = f ? part_named(f, info->tensors[lead].name) : NULL;
    if (!first) return DCD_OK;
    TRY(check_parts(f, first, call->op, error));
    for (int i = 0; i < info->tensor_count; i++) {
        const bool left_out = i == lead || call->tensors[i].place == WIRE_ABSENT;
        const name *n = left_out ? part_named(f, info->tensors[i].name) : NULL;
        if (n) call->tensors[i] = n->tensor;
    }
    return DCD_OK;
}

const char *name_refusal(const name *n) {
    const name *refusal = n->part ? NULL : member(n->family, NAME_REFUSAL, (wire_bytes){"", 0});
    return refusal ? refusal->cause : NULL;
}

static int compare_text(const tree_node *node, wire_bytes text) {
    const name *n = (const name *)node;
    const int order = memcmp(n->text, text.data, n->length < text.size ? n->length : text.size);
    return order ? order : (n->length > text.size) - (n->length < text.size);
}

static const name *listed_from(const tree_node *node, wire_bytes prefix) {
    for (; node; node = tree_next(node)) {
        const name *n = (const name *)node;
        if (n->length < prefix.size || memcmp(n->text, prefix.data, prefix.size) != 0) return NULL;
        const bool repeats =
            n->kind == NAME_REFUSAL && member(n->family, NAME_TENSOR, (wire_bytes){"", 0});
        if (is_visible(n) && !repeats) return n;
    }
    return NULL;
}

const name *names_first(const name_table *t, wire_bytes prefix, wire_bytes after) {
    const tree_node *first = NULL;
    for (const tree_node *at = t->in_order; at;) {
        const bool early = compare_text(at, prefix) < 0 || compare_text(at, after) <= 0;
        if (!early) first = at;
        at = at->children[early];
    }
    return listed_from(first, prefix);
}

const name *names_next(const name *n, wire_bytes prefix) {
    return listed_from(tree_next(&n->in_order), prefix);
}

family *family_of(name_table *t, const name *n) {
    family *f = find_family(t, n->text, n->stem_length);
    if (f) return f;
    f = calloc(1, sizeof *f + n->stem_length + 1);
    if (!f) return NULL;
    memcpy(f->stem, n->text, n->stem_length);
    HASH_ADD(hh, t->families, stem, n->stem_length, f);
    return f;
}

void family_let_go(name_table *t, family *f) {
    f->changed = NULL;
    if (f->names) return;
    HASH_DEL(t->families, f); /* NOLINT(clang-analyzer-unix.Malloc): it loses track in uthash */
    free(f);
}

void name_add(name_table *t, family *f, name *n) {
    tree_node *parent = NULL;
    bool after = false;
    for (tree_node *at = t->in_order; at; at = at->children[after]) {
        parent = at;
        after = compare_text(at, (wire_bytes){n->text, n->length}) <= 0;
    }
    tree_attach(&t->in_order, parent, after, &n->in_order);
    n->family = f;
    LL_APPEND(f->names, n);
    if (n->buffer)
        buffer_name(n->buffer, &n->in_buffer, n->tensor.offset,
                    (uint64_t)dcd_layout_span(&n->tensor.layout));
}

void name_record(const name_table *t, const name *n) {
    wire_writer record;
    record_begin(&record, "name");
    wire_put_text(&record, "name", n->text);
    wire_put_uint(&record, "publisher", n->publisher);
    if (n->cause)
        wire_put_text(&record, "refused", n->cause);
    else
        wire_put_tensor(&record, "tensor", &n->tensor);
    if (n->state != NAME_SETTLED)
        wire_put_uint(&record, n->state == NAME_COMING ? "comes_with" : "goes_with", n->change);
    journal_put_later(t->heap->journal, n->id, &record);
}

void name_remove(name_table *t, name *n, account *releaser) {
    journal_delete_later(t->heap->journal, n->id);
    tree_remove(&t->in_order, &n->in_order);
    LL_DELETE(n->family->names, n);
    if (n->buffer) buffer_unname(n->buffer, &n->in_buffer, releaser);
    free(n);
}

void names_clear(name_table *t) {
    while (t->families) {
        while (t->families->names) name_remove(t, t->families->names, NULL);
        family_let_go(t, t->families);
    }
    t->count = 0;
}

static dcd_code read_record(const name_table *t, const wire_value *record, name **made,
                            dcd_error *error) {
    wire_bytes text = {"", 0}, cause = {0};
    const wire_value *tensor = NULL;
    TRY(wire_get_text(record, "name", WIRE_REQUIRED, &text, error));
    TRY(wire_get_text(record, "refused", WIRE_OPTIONAL, &cause, error));
    if (cause.data) return make_name(NAME_REFUSAL, text, cause, made, error);
    TRY(wire_get_map(record, "tensor", WIRE_REQUIRED, &tensor, error));
    TRY(name_for_tensor(text, tensor, made, error));
    return buffer_find(t->heap, NULL, (*made)->tensor.buffer, &(*made)->buffer, error);
}

dcd_code name_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    name_table *t = context;
    uint64_t publisher = 0, comes_with = 0, goes_with = 0;
    TRY(wire_get_uint(record, "publisher", WIRE_REQUIRED, &publisher, error));
    TRY(wire_get_uint(record, "comes_with", WIRE_OPTIONAL, &comes_with, error));
    TRY(wire_get_uint(record, "goes_with", WIRE_OPTIONAL, &goes_with, error));
    name *n = NULL;
    const dcd_code code = read_record(t, record, &n, error);
    family *f = code == DCD_OK ? family_of(t, n) : NULL;
    if (!f) {
        free(n);
        return code ? code : fail(error, DCD_OUT_OF_MEMORY, "no host memory for a name");
    }
    n->id = stored->key;
    n->publisher = (uid_t)publisher;
    n->state = goes_with ? NAME_GOING : NAME_COMING;
    n->change = goes_with ? goes_with : comes_with;
    name_add(t, f, n);
    return DCD_OK;
}

dcd_code unfinished_change_restore(void *context, frame *stored, const wire_value *record,
                                   dcd_error *error) {
    (void)record;
    name_table *t = context;
    unfinished *change = malloc(sizeof *change);
    if (!change) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    change->id = stored->key;
    LL_PREPEND(t->unfinished, change);
    return DCD_OK;
}

static void settle_restored(name_table *t, name *n) {
    const unfinished *undone;
    LL_SEARCH_SCALAR(t->unfinished, undone, id, n->change);
    if (n->state == (undone ? NAME_COMING : NAME_GOING)) {
        name_remove(t, n, NULL);
        return;
    }
    n->state = NAME_SETTLED;
    if (undone) name_record(t, n);
    t->count++;
}

void names_end_restore(name_table *t) {
    family *f, *next_family;
    HASH_ITER (hh, t->families, f, next_family) {
        name *n, *next;
        LL_FOREACH_SAFE(f->names, n, next) settle_restored(t, n);
        family_let_go(t, f);
    }
    unfinished *change, *next;
    LL_FOREACH_SAFE(t->unfinished, change, next) {
        journal_send(t->heap->journal, FRAME_DELETE, change->id);
        free(change);
    }
    t->unfinished = NULL;
}
