/* A model as its publisher describes it, and where everything but its weights goes. */
#ifndef DECODED_DAEMON_MODEL_BLUEPRINT_H
#define DECODED_DAEMON_MODEL_BLUEPRINT_H

#include "daemon/memory/buffers.h"
#include "daemon/model/batcher.h"
#include "kernels/program/program.h"
#include "proto/layout.h"
#include "proto/wire/wire_call.h"
#include "proto/wire/wire_model.h"

enum { MAX_PASS_TOKENS = 2048 };

typedef struct model_pool {
    bool of_slots;
    uint64_t unit_bytes; /* of one page or slot */
    uint64_t at;         /* in the arena */
} model_pool;

static inline uint64_t slot_part_bytes(const model_pool *p) { return round_up(p->unit_bytes, 256); }

typedef struct blueprint {
    dcd_model_spec spec; /* as given */
    model_pool *pools;
    int pool_count;
    /* Of all pools together. A slot's parts lie side by side, so that one copy moves it. */
    uint64_t page_bytes, slot_bytes;
    wire_call *calls;
    int call_count;
    uint64_t logits;  /* the handle of that temporary */
    pin_list weights; /* in the order of their handles */
    uint64_t weight_bytes;
} blueprint;

/* What the device is told of each sequence and each result, and what it tells. */
typedef struct row_inputs {
    int32_t lengths[MAX_PASS_ROWS], state_slots[MAX_PASS_ROWS], rows[MAX_PASS_ROWS];
    int32_t seats[MAX_PASS_ROWS], positions[MAX_PASS_ROWS], given[MAX_PASS_ROWS];
    int32_t starts[MAX_PASS_ROWS + 4];
} row_inputs;

typedef struct token_inputs {
    int32_t ids[MAX_PASS_TOKENS], positions[MAX_PASS_TOKENS], cache_slots[MAX_PASS_TOKENS];
} token_inputs;

typedef struct row_outputs {
    int32_t tokens[MAX_PASS_ROWS];
    float logprobs[MAX_PASS_ROWS];
    int32_t top_tokens[MAX_PASS_ROWS][DCD_MAX_TOP_LOGPROBS];
    float top_logprobs[MAX_PASS_ROWS][DCD_MAX_TOP_LOGPROBS];
} row_outputs;

/* The start of the arena. */
typedef struct arena_front {
    row_inputs by_row;
    token_inputs by_token;
    row_outputs outputs;
    int32_t last_tokens[MAX_PASS_ROWS]; /* these three by seat */
    uint64_t seeds[MAX_PASS_ROWS];
    float settings[MAX_PASS_ROWS][SAMPLE_SETTING_COUNT];
} arena_front;

/* One buffer on the device, with the pools and all that passes read and write. */
typedef struct arena {
    geometry shape;
    int32_t table_pages;                                         /* a row of the block table */
    uint64_t table, logits, counts, biases, masks, slots, bytes; /* offsets, and the size */
} arena;

/* ---- blueprint.c ---- */

/* From the fields `spec`, `pools`, `calls` and `logits`. It pins the weights, which must be the
 * publisher's own or published; with no publisher, any will do. Free it after a failure too. */
dcd_code blueprint_read(const wire_value *map, const heap *h, const account *publisher,
                        blueprint *plan, dcd_error *error);
/* Refuses a call that would take the daemon's page or slot numbers in another sense. */
dcd_code blueprint_check_indexing(const blueprint *plan, dcd_error *error);
/* Those fields. */
void blueprint_put(const blueprint *plan, wire_writer *writer);
void blueprint_free(blueprint *plan, account *releaser);
/* Names the call in the message, unless it is -1. */
void blueprint_blame(const blueprint *plan, int call, dcd_error *error);
/* The calls and the sampling, for the arena at `base`. Any thread. */
dcd_code blueprint_compile(const blueprint *plan, const arena *a, char *base, program **made,
                           dcd_error *error);

/* ---- arena.c ---- */

/* Chooses the pool's size for the memory that is left. */
dcd_code arena_fit(blueprint *plan, const heap *h, arena *a, dcd_error *error);
/* For a pool of the size that was once chosen. */
void arena_lay_out(blueprint *plan, const heap *h, int32_t pages, int32_t sequences, arena *a);
/* Whether weights of that size leave room for a model at all. */
dcd_code arena_check_weights(const dcd_model_spec *spec, const heap *h, const account *publisher,
                             dcd_error *error);

#endif
