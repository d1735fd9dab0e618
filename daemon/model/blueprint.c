/* Reading a model's description, and turning it into a program.
 *
 * Its calls may write only temporaries and pools, which no client can name. So whoever published a
 * model cannot read what others feed it. */
#include "daemon/model/blueprint.h"

#include <inttypes.h>
#include <stdlib.h>

#define MAX_UNIT_BYTES (UINT64_C(1) << 40)
#define fail_no_memory(error) fail(error, DCD_OUT_OF_MEMORY, "no host memory for a model")

static const char *const pool_units[] = {"page", "slot", NULL};

static dcd_code read_pools(const wire_value *map, blueprint *plan, dcd_error *error) {
    msgpack_object_array list = {0};
    TRY(wire_get_list(map, "pools", WIRE_OPTIONAL, &list, error));
    if (list.size > MAX_MODEL_POOLS)
        return fail(error, DCD_LIMIT, "got %u pools, and a model may have %d", list.size,
                    MAX_MODEL_POOLS);
    plan->pools = calloc((size_t)list.size + 1, sizeof *plan->pools);
    if (!plan->pools) return fail_no_memory(error);
    for (; plan->pool_count < (int)list.size; plan->pool_count++) {
        const wire_value *given = &list.ptr[plan->pool_count];
        model_pool *p = &plan->pools[plan->pool_count];
        int unit = 0;
        TRY(wire_only(given, "per bytes", error));
        TRY(wire_get_choice(given, "per", WIRE_REQUIRED, pool_units, &unit, error));
        TRY(wire_get_uint(given, "bytes", WIRE_REQUIRED, &p->unit_bytes, error));
        if (p->unit_bytes == 0 || p->unit_bytes > MAX_UNIT_BYTES)
            return fail(error, DCD_BAD_ARGUMENT,
                        "pool %d: a %s has %" PRIu64 " bytes, and needs 1 to 2^40",
                        plan->pool_count, pool_units[unit], p->unit_bytes);
        p->of_slots = unit == 1;
        if (p->of_slots)
            plan->slot_bytes += slot_part_bytes(p);
        else
            plan->page_bytes += p->unit_bytes;
    }
    return DCD_OK;
}

void blueprint_blame(const blueprint *plan, int call, dcd_error *error) {
    if (call >= 0 && call < plan->call_count)
        error_prefix(error, "call %d (%s)", call, op_table[plan->calls[call].op].name);
}

static dcd_code blame(const blueprint *plan, int call, int tensor, dcd_code code,
                      dcd_error *error) {
    if (code == DCD_OK) return code;
    if (tensor >= 0) error_prefix(error, "%s", op_table[plan->calls[call].op].tensors[tensor].name);
    blueprint_blame(plan, call, error);
    return code;
}

static dcd_code pin_weight(blueprint *plan, const wire_tensor *tensor, const heap *h,
                           const account *publisher, dcd_error *error) {
    if (tensor->place != WIRE_BUFFER)
        return fail(error, DCD_BAD_ARGUMENT, "a model's tensors must be in buffers");
    if (handle_kind(tensor->buffer) != IN_BUFFER) return DCD_OK;
    buffer *b;
    TRY(buffer_find(h, publisher, tensor->buffer, &b, error));
    if (!b->sealed && b->slab->pool != POOL_WEIGHTS)
        return fail(error, DCD_BAD_ARGUMENT,
                    "buffer %" PRIu64 " must be allocated as `weights`, or published", b->id);
    if (publisher && b->owner != publisher) { /* of another's buffer, only what is published */
        TRY(layout_check(&tensor->layout, error));
        TRY(buffer_check_access(b, publisher, tensor->offset,
                                (uint64_t)dcd_layout_span(&tensor->layout), error));
    }
    return pins_add(&plan->weights, b, error);
}

static int by_handle(const void *left, const void *right) {
    const buffer *a = *(buffer *const *)left, *b = *(buffer *const *)right;
    return (a->id > b->id) - (a->id < b->id);
}

static dcd_code keep_one_pin_each(blueprint *plan, dcd_error *error) {
    pin_list *pins = &plan->weights;
    size_t kept = 0;
    if (pins->count > 0) qsort((void *)pins->buffers, pins->count, sizeof(buffer *), by_handle);
    for (size_t i = 0; i < pins->count; i++) {
        if (kept > 0 && pins->buffers[kept - 1] == pins->buffers[i])
            buffer_unpin(pins->buffers[i], NULL);
        else
            pins->buffers[kept++] = pins->buffers[i];
    }
    pins->count = kept;
    for (size_t i = 0; i < kept; i++) {
        const buffer *b = pins->buffers[i];
        plan->weight_bytes += b->size;
        if (!b->sealed && b->pins > 1)
            return fail(error, DCD_IN_USE,
                        "buffer %" PRIu64 " is used by a prepared step; release that first", b->id);
    }
    return DCD_OK;
}

dcd_code blueprint_read(const wire_value *map, const heap *h, const account *publisher,
                        blueprint *plan, dcd_error *error) {
    msgpack_object_array calls = {0};
    TRY(wire_read_spec(map, &plan->spec, error));
    TRY(read_pools(map, plan, error));
    TRY(wire_get_uint(map, "logits", WIRE_REQUIRED, &plan->logits, error));
    if (handle_kind(plan->logits) != IN_TEMPORARY)
        return fail(error, DCD_BAD_ARGUMENT, "logits: must be a temporary");
    TRY(wire_get_list(map, "calls", WIRE_REQUIRED, &calls, error));
    if (calls.size >= PROGRAM_MAX_CALLS)
        return fail(error, DCD_LIMIT, "got %u calls, and a model may have %d", calls.size,
                    PROGRAM_MAX_CALLS - 1);
    plan->calls = calloc((size_t)calls.size + 1, sizeof *plan->calls);
    if (!plan->calls) return fail_no_memory(error);
    for (int i = 0; i < (int)calls.size; i++) {
        dcd_code code = wire_only(&calls.ptr[i], "op tensors options", error);
        if (code == DCD_OK) code = wire_read_open_call(&calls.ptr[i], &plan->calls[i], error);
        if (code != DCD_OK) error_prefix(error, "call %d", i);
        TRY(code);
        plan->call_count++;
        const wire_tensor *tensors = plan->calls[i].tensors;
        for (int t = 0; t < OP_MAX_TENSORS; t++)
            if (tensors[t].place != WIRE_ABSENT)
                TRY(blame(plan, i, t, pin_weight(plan, &tensors[t], h, publisher, error), error));
    }
    return keep_one_pin_each(plan, error);
}

void blueprint_put(const blueprint *plan, wire_writer *writer) {
    wire_put_spec(writer, &plan->spec);
    wire_put_uint(writer, "logits", plan->logits);
    wire_open_list(writer, "pools");
    for (int i = 0; i < plan->pool_count; i++) {
        wire_open_map(writer, NULL);
        wire_put_text(writer, "per", pool_units[plan->pools[i].of_slots]);
        wire_put_uint(writer, "bytes", plan->pools[i].unit_bytes);
        wire_close(writer);
    }
    wire_close(writer);
    wire_open_list(writer, "calls");
    for (int i = 0; i < plan->call_count; i++) {
        wire_open_map(writer, NULL);
        wire_put_call(writer, &plan->calls[i]);
        wire_close(writer);
    }
    wire_close(writer);
}

void blueprint_free(blueprint *plan, account *releaser) {
    pins_release(&plan->weights, releaser);
    free(plan->pools);
    free(plan->calls);
}

/* ---- Calls that would run, and mix up sequences ---- */

static bool is_input(const wire_tensor *tensor, dcd_pass_input input) {
    return tensor->place != WIRE_ABSENT && tensor->buffer == model_handle(IN_INPUT, input);
}

static bool takes_input(const wire_call *call, dcd_pass_input input) {
    for (int t = 0; t < OP_MAX_TENSORS; t++)
        if (is_input(&call->tensors[t], input)) return true;
    return false;
}

static bool is_attention(op_id op) {
    return op == OP_GQA_APPEND || op == OP_GQA_DECODE || op == OP_MLA_APPEND || op == OP_MLA_DECODE;
}

static dcd_code check_pool_use(const blueprint *plan, const wire_call *call,
                               const wire_tensor *tensor, dcd_error *error) {
    const uint64_t number = handle_number(tensor->buffer);
    if (tensor->place == WIRE_ABSENT || handle_kind(tensor->buffer) != IN_POOL ||
        number >= (uint64_t)plan->pool_count)
        return DCD_OK;
    const bool of_slots = plan->pools[number].of_slots;
    const bool by_slot = takes_input(call, DCD_PASS_STATE_SLOTS);
    const bool by_page =
        takes_input(call, DCD_PASS_CACHE_SLOTS) || takes_input(call, DCD_PASS_BLOCK_TABLE);
    if (by_slot != by_page && of_slots != by_slot)
        return fail(error, DCD_BAD_ARGUMENT, "is a pool of %ss, but the call's indices are of %ss",
                    pool_units[of_slots], pool_units[by_slot]);
    const dcd_layout *l = &tensor->layout;
    if (by_page && is_attention(call->op) && l->ndim > 2 && l->shape[1] != plan->spec.page_tokens)
        return fail(error, DCD_BAD_ARGUMENT,
                    "has %" PRId64 " rows in a page, and needs the model's page_tokens, %d",
                    l->shape[1], plan->spec.page_tokens);
    return DCD_OK;
}

static dcd_code check_first_slot(const wire_call *call, dcd_error *error) {
    if ((call->op != OP_GDN_DECODE && call->op != OP_GDN_CONV) ||
        !is_input(&call->tensors[GDN_STATE_INDICES], DCD_PASS_STATE_SLOTS) ||
        call->options[GDN_FIRST_LIVE_SLOT] == 0)
        return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "first_live_slot: got %.0f, needs 0, since a model's slots begin at 0",
                call->options[GDN_FIRST_LIVE_SLOT]);
}

dcd_code blueprint_check_indexing(const blueprint *plan, dcd_error *error) {
    for (int i = 0; i < plan->call_count; i++) {
        const wire_call *call = &plan->calls[i];
        for (int t = 0; t < OP_MAX_TENSORS; t++)
            TRY(blame(plan, i, t, check_pool_use(plan, call, &call->tensors[t], error), error));
        TRY(blame(plan, i, -1, check_first_slot(call, error), error));
    }
    return DCD_OK;
}

/* ---- The program ---- */

typedef struct site {
    const blueprint *plan;
    const arena *arena;
    char *base;
    dcd_sizes most;
} site;

/* The memory that a handle stands for. Of a pool, that of its first page or slot. */
typedef struct region {
    char *start;
    uint64_t bytes;
} region;

static region input_region(const site *s, dcd_pass_input input) {
    arena_front *front = (arena_front *)s->base;
    void *const starts[] = {
        [DCD_PASS_TOKEN_IDS] = front->by_token.ids,
        [DCD_PASS_POSITIONS] = front->by_token.positions,
        [DCD_PASS_CACHE_SLOTS] = front->by_token.cache_slots,
        [DCD_PASS_BLOCK_TABLE] = s->base + s->arena->table,
        [DCD_PASS_LENGTHS] = front->by_row.lengths,
        [DCD_PASS_STARTS] = front->by_row.starts,
        [DCD_PASS_STATE_SLOTS] = front->by_row.state_slots,
        [DCD_PASS_ROWS] = front->by_row.rows,
    };
    const dcd_layout open = pass_input_layout(&s->plan->spec, input);
    const dcd_layout largest = layout_at(&open, s->most);
    return (region){starts[input], (uint64_t)dcd_layout_span(&largest)};
}

static dcd_code find_region(const site *s, uint64_t handle, region *found, dcd_error *error) {
    const blueprint *plan = s->plan;
    const uint64_t kind = handle_kind(handle), number = handle_number(handle);
    if (handle == plan->logits) {
        *found =
            (region){s->base + s->arena->logits,
                     (uint64_t)s->most.sequences * (uint64_t)plan->spec.vocabulary * sizeof(float)};
    } else if (kind == IN_BUFFER) {
        const buffer wanted = {.id = handle}, *key = &wanted;
        buffer *const *b =
            (buffer *const *)bsearch((const void *)&key, (void *)plan->weights.buffers,
                                     plan->weights.count, sizeof(buffer *), by_handle);
        *found = (region){buffer_address(*b), (*b)->size};
    } else if (kind == IN_POOL && number < (uint64_t)plan->pool_count) {
        *found = (region){s->base + plan->pools[number].at, plan->pools[number].unit_bytes};
    } else if (kind == IN_INPUT && number < DCD_PASS_INPUT_COUNT) {
        *found = input_region(s, (dcd_pass_input)number);
    } else if (kind == IN_TEMPORARY && number > 0 && number <= PROGRAM_MAX_TEMPORARIES) {
        *found = (region){NULL, UINT64_C(1) << 56};
    } else {
        return fail(error, DCD_BAD_HANDLE, "%#" PRIx64 " is no temporary, pool or input", handle);
    }
    return DCD_OK;
}

static dcd_code open_pool_axis(const site *s, const model_pool *p, dcd_layout *layout,
                               dcd_error *error) {
    const uint64_t stride = p->of_slots ? s->plan->slot_bytes : p->unit_bytes;
    const uint64_t size = dcd_dtype_size(layout->dtype);
    if (layout->ndim < 2 || layout->shape[0] != 1 || stride % size != 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "a view of a pool needs the pages or slots as its first axis, and another");
    layout->shape[0] = p->of_slots ? s->arena->shape.slots : s->arena->shape.pages;
    layout->strides[0] = (int64_t)(stride / size);
    return DCD_OK;
}

static dcd_code place_tensor(const site *s, const wire_tensor *given, op_tensor *tensor,
                             uint16_t *temporary, dcd_error *error) {
    const uint64_t kind = handle_kind(given->buffer), number = handle_number(given->buffer);
    const dcd_layout largest = layout_at(&given->layout, s->most);
    region memory;
    TRY(layout_check(&largest, error));
    TRY(find_region(s, given->buffer, &memory, error));
    const uint64_t span = (uint64_t)dcd_layout_span(&largest);
    if (given->offset > memory.bytes || span > memory.bytes - given->offset)
        return fail(error, DCD_BAD_ARGUMENT,
                    "%s at offset %" PRIu64 " overruns its %" PRIu64 " bytes",
                    layout_to_text(&largest).text, given->offset, memory.bytes);
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): a temporary's address is an offset */
    *tensor = (op_tensor){(void *)((uintptr_t)memory.start + given->offset), given->layout};
    if (!memory.start) *temporary = (uint16_t)number;
    return kind == IN_POOL ? open_pool_axis(s, &s->plan->pools[number], &tensor->layout, error)
                           : DCD_OK;
}

static void add_sampling(const site *s, op_call *call) {
    const arena *a = s->arena;
    arena_front *front = (arena_front *)s->base;
    const int64_t seats = a->shape.rows, width = a->shape.vocabulary;
    const dcd_layout each = DCD_LAYOUT(DCD_I32, DCD_SEQUENCES);
    op_call_init(call, OP_SAMPLE);
    call->options[SAMPLE_STRICT] = 0;
    op_tensor *t = call->tensors;
    t[SAMPLE_LOGITS] = (op_tensor){s->base + a->logits, DCD_LAYOUT(DCD_F32, DCD_SEQUENCES, width)};
    t[SAMPLE_SLOTS] = (op_tensor){front->by_row.seats, each};
    t[SAMPLE_POSITIONS] = (op_tensor){front->by_row.positions, each};
    t[SAMPLE_GIVEN] = (op_tensor){front->by_row.given, each};
    t[SAMPLE_SETTINGS] =
        (op_tensor){front->settings, DCD_LAYOUT(DCD_F32, seats, SAMPLE_SETTING_COUNT)};
    t[SAMPLE_SEEDS] = (op_tensor){front->seeds, DCD_LAYOUT(DCD_I32, seats, 2)};
    t[SAMPLE_COUNTS] = (op_tensor){s->base + a->counts, DCD_LAYOUT(DCD_I32, seats, width)};
    t[SAMPLE_BIAS] = (op_tensor){s->base + a->biases, DCD_LAYOUT(DCD_F32, seats, width)};
    t[SAMPLE_MASK] = (op_tensor){s->base + a->masks, DCD_LAYOUT(DCD_I32, seats, (width + 31) / 32)};
    t[SAMPLE_LAST_TOKENS] = (op_tensor){front->last_tokens, DCD_LAYOUT(DCD_I32, seats)};
    t[SAMPLE_TOKENS] = (op_tensor){front->outputs.tokens, each};
    t[SAMPLE_LOGPROBS] = (op_tensor){front->outputs.logprobs, DCD_LAYOUT(DCD_F32, DCD_SEQUENCES)};
    t[SAMPLE_TOP_TOKENS] = (op_tensor){front->outputs.top_tokens,
                                       DCD_LAYOUT(DCD_I32, DCD_SEQUENCES, SAMPLE_TOP_COUNT)};
    t[SAMPLE_TOP_LOGPROBS] = (op_tensor){front->outputs.top_logprobs,
                                         DCD_LAYOUT(DCD_F32, DCD_SEQUENCES, SAMPLE_TOP_COUNT)};
}

static dcd_code place_calls(const site *s, program_call *calls, dcd_error *error) {
    const blueprint *plan = s->plan;
    for (int i = 0; i < plan->call_count; i++) {
        const wire_call *given = &plan->calls[i];
        program_call *placed = &calls[i];
        placed->call.op = given->op;
        memcpy(placed->call.options, given->options, sizeof given->options);
        for (int t = 0; t < OP_MAX_TENSORS; t++) {
            if (given->tensors[t].place == WIRE_ABSENT) continue;
            const dcd_code code = place_tensor(s, &given->tensors[t], &placed->call.tensors[t],
                                               &placed->temporary[t], error);
            TRY(blame(plan, i, t, code, error));
        }
    }
    add_sampling(s, &calls[plan->call_count].call);
    return DCD_OK;
}

static dcd_code check_writes(const blueprint *plan, const program *p, dcd_error *error) {
    bool has_logits = false;
    for (int i = 0; i < plan->call_count; i++) {
        for (int t = 0; t < OP_MAX_TENSORS; t++) {
            const uint64_t handle = plan->calls[i].tensors[t].buffer;
            if (!(p->written[i] & 1U << t)) continue;
            has_logits |= handle == plan->logits;
            if (handle_kind(handle) == IN_TEMPORARY || handle_kind(handle) == IN_POOL) continue;
            error_format(error, DCD_DENIED, "a model may write only its temporaries and pools");
            return blame(plan, i, t, DCD_DENIED, error);
        }
    }
    return has_logits ? DCD_OK : fail(error, DCD_BAD_ARGUMENT, "no call writes the logits");
}

dcd_code blueprint_compile(const blueprint *plan, const arena *a, char *base, program **made,
                           dcd_error *error) {
    const site s = {plan, a, base, {a->shape.pass_tokens, a->shape.rows}};
    program_call *calls = calloc((size_t)plan->call_count + 1, sizeof *calls);
    if (!calls) return fail_no_memory(error);
    dcd_code code = place_calls(&s, calls, error);
    if (code != DCD_OK) {
        free(calls);
        return code;
    }
    int failed_call = -1;
    code = program_create(calls, plan->call_count + 1, s.most, made, &failed_call, error);
    TRY(blame(plan, failed_call, -1, code, error));
    return check_writes(plan, *made, error);
}
