/* A path of its own: Qwen3-Next's linear-attention layers for one token, one after another, as one
 * step by doorbell. Each layer has its own weights, so that they come from memory. */
#include "client/ctl/bench/bench.h"
#include "proto/layout.h"

#include <stdlib.h>
#include <string.h>

enum { LAYERS = 12, CALLS = 4 * LAYERS, HIDDEN = 2048, KEY_HEADS = 16, CPU_DIVISOR = 16 };
enum {
    BF16_ONE = 0x3f80,
    BF16_16TH = 0x3d80,
    BF16_64TH = 0x3c80,
    BF16_SIGN = 0x8000,
    BF16_INFINITY = 0x7f80
};

typedef struct chain {
    dcd_client *client;
    int64_t hidden, key_heads;
    dcd_tensor x;
    dcd_call *calls[CALLS];
    int count;
    dcd_step step;
    dcd_doorbell *doorbell;
    dcd_error mistake; /* the first, after which nothing more is done */
} chain;

static dcd_tensor zeros(chain *c, dcd_layout layout) {
    dcd_tensor made = {.layout = layout};
    if (c->mistake.code == DCD_OK)
        dcd_alloc(c->client, DCD_MEMORY_DEVICE, (uint64_t)layout_bytes(&layout), &made.buffer,
                  &c->mistake);
    return made;
}

static dcd_tensor filled(chain *c, dcd_layout layout, const void *data) {
    const dcd_tensor made = zeros(c, layout);
    if (c->mistake.code == DCD_OK)
        dcd_write(c->client, made.buffer, 0, data, (size_t)layout_bytes(&layout), &c->mistake);
    return made;
}

/* bf16 values from `least` to twice that, of either sign. */
static dcd_tensor drawn(chain *c, dcd_layout layout, unsigned least) {
    const size_t count = (size_t)layout_count(&layout);
    uint16_t *values = allocate(count, sizeof *values);
    uint32_t state = (uint32_t)count;
    for (size_t i = 0; i < count; i++) {
        state = state * 1664525 + 1013904223;
        values[i] = (uint16_t)(least | (state >> 16 & (BF16_SIGN | 0x7f)));
    }
    const dcd_tensor made = filled(c, layout, values);
    free(values);
    return made;
}

static dcd_tensor twin(chain *c, dcd_tensor of) {
    const dcd_tensor made = zeros(c, of.layout);
    dcd_call *call = dcd_call_new("copy");
    dcd_set_tensor(call, "src", &of);
    dcd_set_tensor(call, "dst", &made);
    if (c->mistake.code == DCD_OK) dcd_execute(c->client, call, &c->mistake);
    dcd_call_free(call);
    return made;
}

static dcd_tensor part(dcd_tensor row, int64_t first, dcd_layout layout) {
    return (dcd_tensor){row.buffer, (uint64_t)first * sizeof(uint16_t), layout};
}

typedef struct named {
    const char *name;
    dcd_tensor tensor;
} named;

static void add_call(chain *c, const char *op, const named *tensors) {
    dcd_call *call = c->calls[c->count++] = dcd_call_new(op);
    for (; tensors->name; tensors++) dcd_set_tensor(call, tensors->name, &tensors->tensor);
}

#define CALL(c, op, ...) add_call((c), (op), (const named[]){__VA_ARGS__, {0}})

static void add_layers(chain *c) {
    const int64_t heads = 2 * c->key_heads, values = heads * GDN_HEAD, channels = 2 * values;
    const int64_t gates_end = channels + values, width = gates_end + 2 * heads;
    /* With no residual, it takes these sizes and a bounded gate to keep x near 1. */
    const unsigned weight = c->hidden == HIDDEN ? BF16_64TH : BF16_16TH;
    const dcd_tensor in = drawn(c, DCD_LAYOUT(DCD_BF16, width, c->hidden), weight);
    const dcd_tensor back = drawn(c, DCD_LAYOUT(DCD_BF16, c->hidden, values), weight);
    const dcd_tensor taps = drawn(c, DCD_LAYOUT(DCD_BF16, channels, CONV_WIDTH), BF16_ONE);
    const dcd_tensor norm = drawn(c, DCD_LAYOUT(DCD_BF16, GDN_HEAD), BF16_ONE);
    const dcd_tensor decay = zeros(c, DCD_LAYOUT(DCD_F32, heads));
    const dcd_tensor projected = zeros(c, DCD_LAYOUT(DCD_BF16, 1, width));
    const dcd_tensor mixed = part(projected, 0, DCD_LAYOUT(DCD_BF16, 1, channels));
    const dcd_tensor normed = zeros(c, DCD_LAYOUT(DCD_BF16, 1, heads, GDN_HEAD));
    const named slots = {"state_indices", filled(c, DCD_LAYOUT(DCD_I32, 1, 1), (int32_t[]){1})};
    const named starts = {"cu_seqlens", filled(c, DCD_LAYOUT(DCD_I32, 2), (int32_t[]){0, 1})};
    const named accepted = {"num_accepted_tokens",
                            filled(c, DCD_LAYOUT(DCD_I32, 1), (int32_t[]){1})};
    dcd_tensor x = drawn(c, DCD_LAYOUT(DCD_BF16, 1, c->hidden), BF16_ONE);
    c->x = zeros(c, x.layout);
    for (int layer = 0; layer < LAYERS; layer++, x = c->x) {
        CALL(c, "gemv", {"w", twin(c, in)}, {"x", x}, {"out", projected});
        CALL(c, "gdn_conv", slots, starts, accepted, {"x", mixed}, {"out", mixed}, {"weight", taps},
             {"conv_state", zeros(c, DCD_LAYOUT(DCD_BF16, 2, CONV_WIDTH - 1, channels))});
        CALL(c, "gdn_decode", slots, starts, accepted, {"mixed_qkv", mixed},
             {"output_gate", part(projected, channels, normed.layout)},
             {"b", part(projected, gates_end, DCD_LAYOUT(DCD_BF16, 1, heads))},
             {"a", part(projected, gates_end + heads, DCD_LAYOUT(DCD_BF16, 1, heads))},
             {"a_log", decay}, {"dt_bias", decay}, {"norm_weight", norm}, {"out", normed},
             {"state", zeros(c, DCD_LAYOUT(DCD_F32, 2, heads, GDN_HEAD, GDN_HEAD))});
        dcd_set_text(c->calls[c->count - 1], "activation", "sigmoid");
        CALL(c, "gemv", {"w", twin(c, back)},
             {"x", part(normed, 0, DCD_LAYOUT(DCD_BF16, 1, values))}, {"out", c->x});
    }
}

/* The ops have their own checks. This one shows that the layers compute on real numbers. */
static dcd_code check_output(const chain *c, dcd_error *error) {
    uint16_t out[HIDDEN];
    unsigned largest = 0;
    TRY(dcd_read(c->client, c->x.buffer, 0, out, (size_t)c->hidden * sizeof *out, error));
    for (int i = 0; i < c->hidden; i++)
        if ((out[i] & ~BF16_SIGN) > (int)largest) largest = out[i] & ~BF16_SIGN;
    if (largest > 0 && largest < BF16_INFINITY) return DCD_OK;
    return fail(error, DCD_DEVICE_ERROR, "the layers' output is all zeros, or is not finite");
}

static dcd_code open_chain(worker *w, dcd_error *error) {
    const int divisor = strcmp(w->target->backend, "cpu") == 0 ? CPU_DIVISOR : 1;
    chain *c = w->state = allocate(1, sizeof *c);
    c->hidden = HIDDEN / divisor;
    c->key_heads = KEY_HEADS / divisor;
    TRY(dcd_connect(w->target->url, &w->target->options, &c->client, error));
    add_layers(c);
    if (c->mistake.code != DCD_OK) return fail(error, c->mistake.code, "%s", c->mistake.message);
    TRY(dcd_prepare(c->client, c->calls, CALLS, &c->step, error));
    TRY(dcd_doorbell_open(c->client, &c->doorbell, error));
    TRY(dcd_doorbell_run(c->doorbell, c->step, error));
    return check_output(c, error);
}

static dcd_code start_chain(worker *w, int slot, dcd_error *error) {
    (void)slot;
    const chain *c = w->state;
    return dcd_doorbell_ring(c->doorbell, c->step, 0, error);
}

static dcd_code finish_chain(worker *w, int slot, account *spent, dcd_error *error) {
    (void)slot;
    const chain *c = w->state;
    TRY(dcd_doorbell_wait(c->doorbell, patience_ms(w), error));
    *spent = account_of(c->doorbell);
    return DCD_OK;
}

static void close_chain(worker *w) {
    chain *c = w->state;
    if (!c) return;
    dcd_doorbell_close(c->doorbell);
    for (int i = 0; i < c->count; i++) dcd_call_free(c->calls[i]);
    dcd_close(c->client);
    free(c);
}

const path chain_path = {"chain", false, open_chain, start_chain, finish_chain, NULL, close_chain};
