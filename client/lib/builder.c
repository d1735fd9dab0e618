/* Building a model. Its temporaries, pools and inputs are tensors with handles of their own kinds,
 * so the same views and calls serve for them and for weights. */
#include "client/lib/call.h"
#include "client/lib/request.h"
#include "proto/layout.h"
#include "proto/wire/wire_model.h"

#include <decoded/models.h>
#include <stdlib.h>

/* Appended to by `grown`. */
typedef struct list {
    void *items;
    size_t count, room;
} list;

struct dcd_model_builder {
    dcd_client *client;
    dcd_model_spec spec;
    list calls, weights, pools; /* of wire_call, dcd_buffer and dcd_layout */
    uint64_t temporaries, weight_bytes;
    bool lacks_room; /* that is the mistake */
    dcd_error mistake;
};

static bool is_sound(const dcd_model_builder *b) { return b && b->mistake.code == DCD_OK; }

/* A new last item, or NULL. */
static void *grown(dcd_model_builder *b, list *l, size_t size) {
    if (l->count == l->room) {
        const size_t room = l->room ? 2 * l->room : 64;
        void *items = reallocarray(l->items, room, size);
        if (!items) b->mistake.code = fail_no_memory(&b->mistake);
        if (!items) return NULL;
        *l = (list){items, l->count, room};
    }
    return (char *)l->items + l->count++ * size;
}

static dcd_code check_with_daemon(const dcd_model_builder *b, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(b->client, "check_model", &request, error));
    wire_put_spec(&request->message, &b->spec);
    return request_complete(request, error);
}

static dcd_code start(dcd_model_builder *b, const dcd_model_spec *spec, dcd_error *error) {
    dcd_model_spec *own = &b->spec;
    REQUIRE(spec);
    TRY(copy_sized(own, sizeof *own, SIZE_UP_TO(dcd_model_spec, weight_bytes), spec, "spec",
                   "DCD_MODEL_SPEC()", error));
    if (!memchr(own->name, 0, sizeof own->name) || !memchr(own->family, 0, sizeof own->family) ||
        !memchr(own->source, 0, sizeof own->source))
        return fail(error, DCD_BAD_ARGUMENT, "the model's name, family or source is too long");
    TRY(check_published_name(own->name, error));
    if (own->end_token_count < 0 || own->end_token_count > DCD_MAX_STOP_TOKENS)
        return fail(error, DCD_BAD_ARGUMENT, "got %d end tokens, and the limit is %d",
                    own->end_token_count, DCD_MAX_STOP_TOKENS);
    if (own->page_tokens == 0) own->page_tokens = DEFAULT_PAGE_TOKENS;
    return check_with_daemon(b, error);
}

dcd_model_builder *dcd_model_builder_new(dcd_client *client, const dcd_model_spec *spec) {
    dcd_model_builder *b = calloc(1, sizeof *b);
    if (!b) return NULL;
    b->client = client;
    b->mistake.code = start(b, spec, &b->mistake);
    return b;
}

static void free_weights(dcd_model_builder *b) {
    const dcd_buffer *buffers = b->weights.items;
    for (size_t i = 0; i < b->weights.count; i++)
        if (dcd_free(b->client, buffers[i], NULL) == DCD_TIMEOUT) break;
    b->weights.count = 0;
}

void dcd_model_builder_free(dcd_model_builder *builder) {
    if (!builder) return;
    free_weights(builder);
    free(builder->calls.items);
    free(builder->weights.items);
    free(builder->pools.items);
    free(builder);
}

dcd_code dcd_model_builder_error(const dcd_model_builder *builder, dcd_error *error) {
    if (!builder) return fail_no_memory(error);
    if (error && builder->mistake.code != DCD_OK) *error = builder->mistake;
    return builder->mistake.code;
}

/* A dense layout of the same shape. `first` stands in for its first extent, unless that is 0. */
static bool check_dense(dcd_model_builder *b, const char *what, dcd_layout *layout, int64_t first) {
    *layout = dcd_dense(layout->dtype, layout->ndim, layout->shape);
    dcd_layout closed = *layout;
    if (first) closed.shape[0] = first;
    dcd_error error;
    if (layout_check(&closed, &error) == DCD_OK) return true;
    error_prefix(&error, "%s", what);
    if (is_sound(b)) b->mistake = error;
    return false;
}

dcd_tensor dcd_model_weight(dcd_model_builder *builder, dcd_layout layout) {
    if (!check_dense(builder, "a weight", &layout, 0) || !builder)
        return (dcd_tensor){.layout = layout};
    const uint64_t bytes = (uint64_t)layout_bytes(&layout);
    dcd_error *mistake = &builder->mistake;
    dcd_buffer buffer = 0;
    builder->weight_bytes += bytes;
    if (is_sound(builder)) {
        mistake->code = dcd_alloc(builder->client, DCD_MEMORY_WEIGHTS, bytes, &buffer, mistake);
        builder->lacks_room = mistake->code == DCD_LIMIT || mistake->code == DCD_OUT_OF_MEMORY;
    }
    dcd_buffer *kept = is_sound(builder) ? grown(builder, &builder->weights, sizeof buffer) : NULL;
    if (kept) *kept = buffer;
    return (dcd_tensor){kept ? buffer : 0, 0, layout};
}

dcd_tensor dcd_model_constant(dcd_model_builder *builder, dcd_layout layout, const void *data) {
    const dcd_tensor t = dcd_model_weight(builder, layout);
    if (t.buffer)
        builder->mistake.code = dcd_write(builder->client, t.buffer, 0, data,
                                          (size_t)layout_bytes(&t.layout), &builder->mistake);
    return t;
}

dcd_tensor dcd_model_temporary(dcd_model_builder *builder, dcd_layout layout) {
    check_dense(builder, "a temporary", &layout, layout.shape[0] < 0);
    return (dcd_tensor){model_handle(IN_TEMPORARY, builder ? ++builder->temporaries : 0), 0,
                        layout};
}

dcd_tensor dcd_model_pool(dcd_model_builder *builder, dcd_layout layout) {
    const bool open = layout.shape[0] == DCD_PAGES || layout.shape[0] == DCD_SLOTS;
    if (is_sound(builder) && !open)
        error_format(&builder->mistake, DCD_BAD_ARGUMENT,
                     "a pool's first extent must be DCD_PAGES or DCD_SLOTS");
    check_dense(builder, "a pool", &layout, 1);
    dcd_layout *kept = is_sound(builder) ? grown(builder, &builder->pools, sizeof layout) : NULL;
    if (kept) *kept = layout;
    return (dcd_tensor){model_handle(IN_POOL, kept ? builder->pools.count - 1 : 0), 0, layout};
}

dcd_tensor dcd_model_input(dcd_model_builder *builder, dcd_pass_input input) {
    static const dcd_model_spec any = {.context = 1, .page_tokens = 1};
    const bool usable = builder && builder->spec.page_tokens > 0;
    return (dcd_tensor){model_handle(IN_INPUT, (uint32_t)input), 0,
                        pass_input_layout(usable ? &builder->spec : &any, input)};
}

/* On the wire, a pool's first extent is 1. */
static dcd_code set_tensor(dcd_call *call, const char *name, dcd_tensor tensor, dcd_error *error) {
    dcd_layout *l = &tensor.layout;
    if (l->ndim < 0)
        return fail(error, DCD_BAD_ARGUMENT, "%s: it is a view that its tensor does not have",
                    name);
    if (handle_kind(tensor.buffer) == IN_POOL) {
        if (l->shape[0] != DCD_PAGES && l->shape[0] != DCD_SLOTS)
            return fail(error, DCD_BAD_ARGUMENT, "%s: a view of a pool must keep its first axis",
                        name);
        l->shape[0] = 1;
    }
    dcd_set_tensor(call, name, &tensor);
    return DCD_OK;
}

static dcd_code fill_call(dcd_call *call, const dcd_model_argument *arguments, size_t count,
                          dcd_error *error) {
    if (count > 0) REQUIRE(arguments);
    for (size_t i = 0; i < count; i++) {
        const dcd_model_argument *a = &arguments[i];
        if (!a->name ||
            (a->tensor && a->tensor->layout.dtype == DCD_NO_DTYPE && !a->tensor->buffer))
            continue;
        if (a->tensor)
            TRY(set_tensor(call, a->name, *a->tensor, error));
        else if (a->text)
            dcd_set_text(call, a->name, a->text);
        else
            dcd_set_number(call, a->name, a->number);
    }
    return dcd_call_error(call, error);
}

void dcd_model_call(dcd_model_builder *builder, const char *op, const dcd_model_argument *arguments,
                    size_t count) {
    if (!is_sound(builder)) return;
    dcd_call *call = dcd_call_new(op);
    builder->mistake.code = fill_call(call, arguments, count, &builder->mistake);
    if (!is_sound(builder))
        error_prefix(&builder->mistake, "call %zu (%s)", builder->calls.count, op ? op : "");
    wire_call *kept = is_sound(builder) ? grown(builder, &builder->calls, sizeof *kept) : NULL;
    if (kept) *kept = call->wire;
    dcd_call_free(call);
}

static void put_model(wire_writer *m, const dcd_model_builder *b, uint64_t logits) {
    const dcd_layout *pools = b->pools.items;
    const wire_call *calls = b->calls.items;
    wire_put_spec(m, &b->spec);
    wire_put_uint(m, "logits", logits);
    wire_open_list(m, "pools");
    for (size_t i = 0; i < b->pools.count; i++) {
        dcd_layout unit = pools[i];
        unit.shape[0] = 1;
        wire_open_map(m, NULL);
        wire_put_text(m, "per", pools[i].shape[0] == DCD_SLOTS ? "slot" : "page");
        wire_put_int(m, "bytes", layout_bytes(&unit));
        wire_close(m);
    }
    wire_close(m);
    wire_open_list(m, "calls");
    for (size_t i = 0; i < b->calls.count; i++) {
        wire_open_map(m, NULL);
        wire_put_call(m, &calls[i]);
        wire_close(m);
    }
    wire_close(m);
}

/* Now that the whole size is known, the daemon can say what is needed and what there is. */
static void explain_lack_of_room(dcd_model_builder *b) {
    dcd_error whole;
    free_weights(b);
    b->lacks_room = false;
    b->spec.weight_bytes = b->weight_bytes;
    if (check_with_daemon(b, &whole) == DCD_OUT_OF_MEMORY)
        b->mistake = whole;
    else
        error_prefix(&b->mistake, "model '%s' does not fit: it needs %s for its weights",
                     b->spec.name, size_to_text(b->weight_bytes).text);
}

dcd_code dcd_model_publish(dcd_model_builder *builder, dcd_tensor logits, dcd_error *error) {
    if (builder && builder->lacks_room) explain_lack_of_room(builder);
    TRY(dcd_model_builder_error(builder, error));
    const dcd_layout *l = &logits.layout;
    const int32_t width = builder->spec.vocabulary;
    if (handle_kind(logits.buffer) != IN_TEMPORARY || logits.offset != 0 || l->dtype != DCD_F32 ||
        l->ndim != 2 || l->shape[0] != DCD_SEQUENCES || l->shape[1] != width ||
        l->strides[0] != width)
        return fail(error, DCD_BAD_ARGUMENT,
                    "logits: needs a whole temporary, f32 [DCD_SEQUENCES, %d]", width);
    dcd_request *request;
    TRY(request_begin(builder->client, "add_model", &request, error));
    put_model(&request->message, builder, logits.buffer);
    return request_complete(request, error);
}
