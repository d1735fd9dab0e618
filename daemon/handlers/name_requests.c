#include "daemon/handlers/name_requests.h"

#include "proto/layout.h"

#include <inttypes.h>
#include <stdlib.h>

enum { NAMES_PER_PAGE = 1000 };

/* A buffer that cannot be sealed where it lies, and its copy, which the request pins. */
typedef struct relocation {
    buffer *source, *copy;
    UT_hash_handle hh;
} relocation;

typedef struct publication {
    pool target;
    bool replace;
    relocation *relocations;
} publication;

void publication_forget_client(client *c) {
    name *n = c->holdings->staged_names;
    HASH_CLEAR(hh, c->holdings->staged_names);
    while (n) {
        name *next = n->hh.next;
        free(n);
        n = next;
    }
}

/* However the request ends, its names are no longer staged. */
static void free_publication(request *r) {
    publication *p = r->state;
    relocation *moved = p->relocations;
    HASH_CLEAR(hh, p->relocations);
    while (moved) {
        relocation *next = moved->hh.next;
        free(moved);
        moved = next;
    }
    free(p);
    publication_forget_client(r->client);
}

static dcd_code stage_name(const services *s, client *c, const msgpack_object_kv *entry,
                           dcd_error *error) {
    const wire_bytes text = wire_key(entry);
    name *n;
    HASH_FIND(hh, c->holdings->staged_names, text.data, text.size, n);
    if (n) return fail(error, DCD_BAD_ARGUMENT, "given twice");
    if (HASH_COUNT(c->holdings->staged_names) >= s->settings->max_names)
        return fail(error, DCD_LIMIT, "more names than --max-names");
    TRY(name_create(text, &entry->val, &n, error));
    HASH_ADD_STR(c->holdings->staged_names, text, n);
    return DCD_OK;
}

static dcd_code stage(request *r, dcd_error *error) {
    client *c = r->client;
    const wire_value *tensors = NULL;
    uint64_t staged = 0;
    TRY(wire_get_map(r->fields, "tensors", WIRE_REQUIRED, &tensors, error));
    TRY(wire_get_uint(r->fields, "staged", WIRE_OPTIONAL, &staged, error));
    if (staged == 0) publication_forget_client(c);
    if (staged != HASH_COUNT(c->holdings->staged_names))
        return fail(error, DCD_BAD_ARGUMENT,
                    "the daemon holds %u staged names, not %" PRIu64
                    "; an earlier piece failed or the engine restarted, so publish from the start",
                    HASH_COUNT(c->holdings->staged_names), staged);
    for (uint32_t i = 0; i < tensors->via.map.size; i++) {
        const dcd_code code = stage_name(r->services, c, &tensors->via.map.ptr[i], error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%.*s", WIRE_QUOTE(wire_key(&tensors->via.map.ptr[i])));
        return code;
    }
    return DCD_OK;
}

/* If `staged` is a layer's weights: the published part of that layer for one of the op's tensors,
 * unless it is staged too. Calls would take it for a part of the new layer. */
static name *leftover_part(const services *s, client *c, const name *staged, int tensor) {
    const char *colon = strrchr(staged->text, ':');
    if (!colon || strcmp(colon, ":w") != 0) return NULL;
    const wire_bytes layer = {staged->text, (size_t)(colon - staged->text)};
    name *part = layer_part(s->names, layer, &op_table[OP_NVFP4_GEMV].tensors[tensor]), *successor;
    if (!part) return NULL;
    HASH_FIND_STR(c->holdings->staged_names, part->text, successor);
    return successor ? NULL : part;
}

static dcd_code check_leftovers(const services *s, client *c, const name *staged, bool replace,
                                uint64_t *total, dcd_error *error) {
    for (int i = 0; i < op_table[OP_NVFP4_GEMV].tensor_count; i++) {
        const name *part = leftover_part(s, c, staged, i);
        if (!part) continue;
        if (!replace)
            return fail(error, DCD_EXISTS,
                        "'%s' is already published, and would become part of the new layer",
                        part->text);
        TRY(name_check_owner(part, c->who.uid, error));
        --*total;
    }
    return DCD_OK;
}

static void remove_leftovers(const services *s, client *c, const name *staged) {
    for (int i = 0; i < op_table[OP_NVFP4_GEMV].tensor_count; i++) {
        name *part = leftover_part(s, c, staged, i);
        if (part) name_remove(s->names, part, &c->account);
    }
}

static dcd_code check_vacancies(const services *s, client *c, bool replace, dcd_error *error) {
    uint64_t total = HASH_COUNT(s->names->all);
    for (const name *n = c->holdings->staged_names; n; n = n->hh.next) {
        const name *old = name_find(s->names, (wire_bytes){n->text, strlen(n->text)});
        if (old && !replace) return fail(error, DCD_EXISTS, "'%s' is already published", n->text);
        if (old)
            TRY(name_check_owner(old, c->who.uid, error));
        else
            total++;
        TRY(check_leftovers(s, c, n, replace, &total, error));
    }
    if (total <= s->settings->max_names) return DCD_OK;
    return fail(error, DCD_LIMIT, "%" PRIu64 " names would pass --max-names", total);
}

static relocation *relocation_of(publication *p, buffer *source) {
    relocation *moved;
    HASH_FIND_PTR(p->relocations, &source, moved);
    return moved;
}

/* Sets the name's buffer to the one that it will be published in. */
static dcd_code place(request *r, name *n, dcd_error *error) {
    publication *p = r->state;
    buffer *b;
    TRY(buffer_find(r->services->heap, &r->client->account, n->tensor.buffer, &b, error));
    if (b->owner != &r->client->account)
        return fail(error, DCD_BAD_HANDLE, "buffer %" PRIu64 " is not this client's own", b->id);
    TRY(buffer_check_range(b, n->tensor.offset, (uint64_t)dcd_layout_span(&n->tensor.layout),
                           error));
    n->buffer = b;
    /* A step that pins the buffer may have been prepared to write it. */
    if (b->slab->pool == p->target && (b->sealed || b->pins == 0)) return DCD_OK;

    relocation *moved = relocation_of(p, b);
    if (!moved) {
        buffer *copy;
        TRY(buffer_reserve(&r->client->account, p->target, b->size, &copy, error));
        TRY(pins_adopt(&r->pins, copy, error));
        moved = calloc(1, sizeof *moved);
        if (!moved) return fail(error, DCD_OUT_OF_MEMORY, "no host memory to publish");
        moved->source = b;
        moved->copy = copy;
        HASH_ADD_PTR(p->relocations, source, moved);
    }
    n->buffer = moved->copy;
    return DCD_OK;
}

static dcd_code make_copies(request *r, dcd_error *error) {
    const publication *p = r->state;
    for (const relocation *moved = p->relocations; moved; moved = moved->hh.next)
        TRY(buffer_realize(moved->copy, moved->source, error));
    return DCD_OK;
}

static dcd_code commit(request *r, dcd_error *error) {
    const publication *p = r->state;
    client *c = r->client;
    const services *s = r->services;
    TRY(request_outcome(r, error));
    if (c->closing)
        return fail(error, DCD_EXPIRED, "the client was closed before it had published");
    TRY(check_vacancies(s, c, p->replace, error)); /* others may have published during the copy */
    journal_send(s->journal, FRAME_BEGIN, 0);
    for (const name *n = c->holdings->staged_names; n; n = n->hh.next) remove_leftovers(s, c, n);
    name *n = c->holdings->staged_names;
    HASH_CLEAR(hh, c->holdings->staged_names);
    while (n) {
        name *next = n->hh.next;
        name_publish(s->names, n, n->buffer, c->who.uid, &c->account);
        n = next;
    }
    journal_send(s->journal, FRAME_COMMIT, 0);
    return DCD_OK;
}

dcd_code handle_publish(request *r, dcd_error *error) {
    publication *p = r->state = calloc(1, sizeof *p);
    if (!p) return fail(error, DCD_OUT_OF_MEMORY, "no host memory to publish");
    r->free_state = free_publication;
    bool more = false, mappable = false;
    TRY(wire_get_bool(r->fields, "more", WIRE_OPTIONAL, &more, error));
    TRY(wire_get_bool(r->fields, "mappable", WIRE_OPTIONAL, &mappable, error));
    TRY(wire_get_bool(r->fields, "replace", WIRE_OPTIONAL, &p->replace, error));
    TRY(stage(r, error));
    if (more) {
        free(p);
        r->state = NULL;
        return DCD_OK;
    }

    p->target = mappable ? POOL_MAPPABLE_WEIGHTS : POOL_WEIGHTS;
    TRY(check_vacancies(r->services, r->client, p->replace, error));
    for (name *n = r->client->holdings->staged_names; n; n = n->hh.next) {
        const dcd_code code = place(r, n, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%s", n->text);
        return code;
    }
    if (!p->relocations) return commit(r, error);
    request_in_background(r, make_copies, commit);
    return DCD_OK;
}

dcd_code handle_lookup(request *r, dcd_error *error) {
    wire_bytes text = {"", 0};
    name *n;
    TRY(wire_get_text(r->fields, "name", WIRE_REQUIRED, &text, error));
    TRY(name_get(r->services->names, text, &n, error));
    wire_put_tensor(&r->reply, "tensor", &n->tensor);
    return DCD_OK;
}

static int compare_names(const void *a, const void *b) {
    return strcmp((*(const name *const *)a)->text, (*(const name *const *)b)->text);
}

static bool comes_after(const name *n, wire_bytes text) {
    const int order = strncmp(n->text, text.data, text.size);
    return order > 0 || (order == 0 && strlen(n->text) > text.size);
}

dcd_code handle_list(request *r, dcd_error *error) {
    wire_bytes prefix = {"", 0}, after = {"", 0};
    TRY(wire_get_text(r->fields, "prefix", WIRE_OPTIONAL, &prefix, error));
    TRY(wire_get_text(r->fields, "after", WIRE_OPTIONAL, &after, error));

    /* The first page and one name more, without sorting all: whenever the array fills, its later
     * half is dropped, and so is everything after that from then on. */
    const name *found[2 * (NAMES_PER_PAGE + 1)], *last = NULL;
    size_t count = 0;
    for (const name *n = r->services->names->all; n; n = n->hh.next) {
        if (strncmp(n->text, prefix.data, prefix.size) != 0 || !comes_after(n, after)) continue;
        if (last && compare_names(&n, &last) > 0) continue;
        found[count++] = n;
        if (count < COUNT_OF(found)) continue;
        qsort(found, count, sizeof(const name *), compare_names);
        count /= 2;
        last = found[count - 1];
    }
    qsort(found, count, sizeof(const name *), compare_names);

    wire_open_list(&r->reply, "names");
    for (size_t i = 0; i < count && i < NAMES_PER_PAGE; i++) {
        const name *n = found[i];
        wire_open_map(&r->reply, NULL);
        wire_put_text(&r->reply, "name", n->text);
        wire_put_layout(&r->reply, &n->tensor.layout);
        wire_put_int(&r->reply, "bytes", layout_bytes(&n->tensor.layout));
        wire_put_uint(&r->reply, "uid", n->publisher);
        wire_close(&r->reply);
    }
    wire_close(&r->reply);
    wire_put_bool(&r->reply, "more", count > NAMES_PER_PAGE);
    return DCD_OK;
}

static wire_bytes text_of(const wire_value *value) {
    return (wire_bytes){value->via.str.size ? value->via.str.ptr : "", value->via.str.size};
}

dcd_code handle_remove(request *r, dcd_error *error) {
    const services *s = r->services;
    msgpack_object_array names = {0};
    name *n;
    TRY(wire_get_list(r->fields, "names", WIRE_REQUIRED, &names, error));
    for (uint32_t i = 0; i < names.size; i++) {
        if (names.ptr[i].type != MSGPACK_OBJECT_STR)
            return fail(error, DCD_BAD_MESSAGE, "field 'names' needs a list of strings");
        TRY(name_get(s->names, text_of(&names.ptr[i]), &n, error));
        TRY(name_check_owner(n, r->client->who.uid, error));
    }
    journal_send(s->journal, FRAME_BEGIN, 0);
    for (uint32_t i = 0; i < names.size; i++) {
        n = name_find(s->names, text_of(&names.ptr[i]));
        if (n) name_remove(s->names, n, &r->client->account);
    }
    journal_send(s->journal, FRAME_COMMIT, 0);
    return DCD_OK;
}
