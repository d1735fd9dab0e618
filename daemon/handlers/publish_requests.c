/* Either may bring hundreds of thousands of names. What needs only the request is done on a worker,
 * and the rest in slices, so each function here hands on to the one above it. */
#include "daemon/handlers/publish_requests.h"

#include "daemon/memory/placement.h"

#include <inttypes.h>
#include <stdlib.h>

enum { FEW_NAMES = 256 };

typedef struct naming {
    wire_message message; /* taken from the request, so that it outlasts the handler */
    name_list *list;      /* the client's staged names, or `removals` */
    name_list removals;
    bool more, keeps_staged;
    const wire_value *tensors, *refused;
    msgpack_object_array names, prefixes;
    bool has_matched; /* the first of `prefixes` */
    placement placement;
    name_change change;
    sliced work;
} naming;

static void free_naming(request *r) {
    naming *n = r->state;
    if (!n->keeps_staged) name_list_clear(n->list);
    placement_destroy(&n->placement);
    wire_release(&n->message);
    free(n);
}

static dcd_code begin_naming(request *r, name_list *staged, dcd_error *error) {
    naming *n = r->state = calloc(1, sizeof *n);
    if (!n) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a request");
    r->free_state = free_naming;
    n->message = r->message;
    r->message = (wire_message){0};
    r->fields = &n->message.root;
    n->list = staged ? staged : &n->removals;
    n->change = (name_change){.table = r->services->names,
                              .list = n->list,
                              .uid = r->client->who.uid,
                              .releaser = &r->client->account,
                              .error = &r->job.error};
    return DCD_OK;
}

static void on_work_done(void *context) { request_resume(context); }

/* The steps leave their outcome in the request's job, as a worker does. */
static dcd_code in_slices(request *r, step_result (*run_step)(void *), request_handler *then,
                          dcd_error *error) {
    naming *n = r->state;
    n->work = (sliced){.step = run_step, .done = on_work_done, .context = r};
    r->then = then;
    if (slices_start(&n->work, r->services->heap->loop)) return then(r, error);
    r->deferred = true;
    return DCD_OK;
}

static dcd_code off_the_loop(request *r, size_t names, request_handler *work, request_handler *then,
                             dcd_error *error) {
    if (names > FEW_NAMES) {
        request_in_background(r, work, then);
        return DCD_OK;
    }
    TRY(work(r, error));
    return then(r, error);
}

static step_result change_step(void *context) {
    return name_change_step(&((naming *)((request *)context)->state)->change);
}

static dcd_code start_change(request *r, dcd_error *error) {
    TRY(request_outcome(r, error));
    if (r->client->closing)
        return fail(error, DCD_EXPIRED, "the client was closed before it had changed a name");
    return in_slices(r, change_step, request_outcome, error);
}

/* ---- publish ---- */

static dcd_code make_copies(request *r, dcd_error *error) {
    return placement_copy(&((naming *)r->state)->placement, error);
}

static dcd_code on_placed(request *r, dcd_error *error) {
    TRY(request_outcome(r, error));
    if (!((naming *)r->state)->placement.has_copies) return start_change(r, error);
    request_in_background(r, make_copies, start_change);
    return DCD_OK;
}

static step_result place_step(void *context) {
    return placement_step(&((naming *)((request *)context)->state)->placement);
}

static dcd_code on_staged(request *r, dcd_error *error) {
    naming *n = r->state;
    TRY(request_outcome(r, error));
    n->keeps_staged = n->more;
    return n->more ? DCD_OK : in_slices(r, place_step, on_placed, error);
}

static wire_bytes text_of(const wire_value *value) {
    return (wire_bytes){value->via.str.size ? value->via.str.ptr : "", value->via.str.size};
}

static dcd_code stage_name(name_list *list, const msgpack_object_kv *entry, bool is_refusal,
                           dcd_error *error) {
    name *made;
    if (is_refusal && entry->val.type != MSGPACK_OBJECT_STR)
        return fail(error, DCD_BAD_MESSAGE, "needs its cause, as a string");
    TRY(is_refusal ? name_for_refusal(wire_key(entry), text_of(&entry->val), &made, error)
                   : name_for_tensor(wire_key(entry), &entry->val, &made, error));
    return name_list_add(list, made, error);
}

static uint32_t size_of(const wire_value *map) { return map ? map->via.map.size : 0; }

static dcd_code stage_all(name_list *list, const wire_value *map, bool are_refusals,
                          dcd_error *error) {
    for (uint32_t i = 0; i < size_of(map); i++) {
        const dcd_code code = stage_name(list, &map->via.map.ptr[i], are_refusals, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "%.*s", WIRE_QUOTE(wire_key(&map->via.map.ptr[i])));
        return code;
    }
    return DCD_OK;
}

static dcd_code stage(request *r, dcd_error *error) {
    naming *n = r->state;
    TRY(stage_all(n->list, n->tensors, false, error));
    TRY(stage_all(n->list, n->refused, true, error));
    if (n->more) return DCD_OK;
    TRY(name_list_sort(n->list, error));
    return placement_survey(&n->placement, n->list, error);
}

dcd_code handle_publish(request *r, dcd_error *error) {
    TRY(begin_naming(r, &r->client->holdings->staged_names, error));
    naming *n = r->state;
    bool mappable = false;
    uint64_t staged = 0;
    TRY(wire_get_bool(r->fields, "more", WIRE_OPTIONAL, &n->more, error));
    TRY(wire_get_bool(r->fields, "mappable", WIRE_OPTIONAL, &mappable, error));
    TRY(wire_get_bool(r->fields, "replace", WIRE_OPTIONAL, &n->change.replace, error));
    TRY(wire_get_map(r->fields, "refused", WIRE_OPTIONAL, &n->refused, error));
    TRY(wire_get_map(r->fields, "tensors", n->refused ? WIRE_OPTIONAL : WIRE_REQUIRED, &n->tensors,
                     error));
    TRY(wire_get_uint(r->fields, "staged", WIRE_OPTIONAL, &staged, error));
    if (staged == 0) name_list_clear(n->list);
    if (staged != n->list->count)
        return fail(error, DCD_BAD_ARGUMENT,
                    "the daemon holds %zu staged names, not %" PRIu64
                    "; an earlier piece failed or the engine restarted, so publish from the start",
                    n->list->count, staged);
    const size_t total = staged + size_of(n->tensors) + size_of(n->refused);
    if (total > r->services->settings->max_names)
        return fail(error, DCD_LIMIT, "%zu names would pass --max-names", total);
    n->placement = (placement){.publisher = &r->client->account,
                               .target = mappable ? POOL_MAPPABLE_WEIGHTS : POOL_WEIGHTS,
                               .pins = &r->pins,
                               .error = &r->job.error};
    return off_the_loop(r, total, stage, on_staged, error);
}

/* ---- remove ---- */

static dcd_code add_removal(name_list *list, wire_bytes text, dcd_error *error) {
    name *made;
    TRY(name_for_removal(text, &made, error));
    return name_list_add(list, made, error);
}

static dcd_code sort_removals(request *r, dcd_error *error) {
    naming *n = r->state;
    for (uint32_t i = 0; i < n->names.size; i++)
        TRY(add_removal(n->list, text_of(&n->names.ptr[i]), error));
    return name_list_sort(n->list, error);
}

static dcd_code on_matched(request *r, dcd_error *error) {
    const naming *n = r->state;
    TRY(request_outcome(r, error));
    return off_the_loop(r, n->list->count + n->names.size, sort_removals, start_change, error);
}

static dcd_code match_next(const request *r, naming *n, dcd_error *error) {
    const wire_bytes prefix = text_of(n->prefixes.ptr);
    const name *last = n->has_matched ? n->list->names[n->list->count - 1] : NULL;
    const name *found = names_first(r->services->names, prefix,
                                    (wire_bytes){last ? last->text : "", last ? last->length : 0});
    n->has_matched = found != NULL;
    if (!found && !last)
        return fail(error, DCD_NOT_FOUND, "nothing is published under '%.*s'", WIRE_QUOTE(prefix));
    if (!found) {
        n->prefixes = (msgpack_object_array){n->prefixes.size - 1, n->prefixes.ptr + 1};
        return DCD_OK;
    }
    if (n->list->count >= 2 * r->services->settings->max_names)
        return fail(error, DCD_LIMIT, "the prefixes overlap, and match over twice --max-names");
    return add_removal(n->list, (wire_bytes){found->text, found->length}, error);
}

static step_result match_step(void *context) {
    request *r = context;
    naming *n = r->state;
    return n->prefixes.size && match_next(r, n, &r->job.error) == DCD_OK ? STEP_MORE : STEP_LAST;
}

static dcd_code get_texts(const request *r, const char *key, wire_need need,
                          msgpack_object_array *texts, dcd_error *error) {
    TRY(wire_get_list(r->fields, key, need, texts, error));
    for (uint32_t i = 0; i < texts->size; i++)
        if (texts->ptr[i].type != MSGPACK_OBJECT_STR)
            return fail(error, DCD_BAD_MESSAGE, "field '%s' needs a list of strings", key);
    return DCD_OK;
}

dcd_code handle_remove(request *r, dcd_error *error) {
    TRY(begin_naming(r, NULL, error));
    naming *n = r->state;
    const wire_need need = wire_find(r->fields, "prefixes") ? WIRE_OPTIONAL : WIRE_REQUIRED;
    TRY(get_texts(r, "prefixes", WIRE_OPTIONAL, &n->prefixes, error));
    TRY(get_texts(r, "names", need, &n->names, error));
    return in_slices(r, match_step, on_matched, error);
}
