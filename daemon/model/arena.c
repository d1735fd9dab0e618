#include "daemon/model/blueprint.h"
#include "proto/layout.h"

#include <inttypes.h>

enum {
    ALIGNMENT = 1024,
    LOGIT_BYTES_OF_A_PASS = 16 << 20,
    /* By default a pool has no more than this, and where memory is short no less. */
    MOST_POOL_TOKENS = 1 << 20,
    LEAST_POOL_TOKENS = 4096,
    LEAST_POOL_SEQUENCES = 8,
};
/* On the CPU the memory is the whole machine's, and passes are too slow to fill a large pool. */
#define CPU_BUDGET (UINT64_C(128) << 20)
#define CPU_MOST (UINT64_C(1) << 30)

/* A pass of 512 tokens takes a GPU a few decoding passes' time. The CPU is bound by arithmetic. */
static const geometry gpu_passes = {
    .rows = MAX_PASS_ROWS, .piece_tokens = 512, .pass_tokens = MAX_PASS_TOKENS};
static const geometry cpu_passes = {.rows = 32, .piece_tokens = 64, .pass_tokens = 256};

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t at_least(uint64_t value, uint64_t least) { return value > least ? value : least; }

static geometry passes_on(const heap *h) {
    return is_cpu_backend(h->api) ? cpu_passes : gpu_passes;
}

/* Saturates, so that a pool which is too large for any memory is refused as that. */
static uint64_t take(arena *a, uint64_t count, uint64_t bytes) {
    const uint64_t at = a->bytes, most = UINT64_C(1) << 60;
    const uint64_t size = count && bytes > most / count ? most : count * bytes;
    a->bytes = smaller(at + round_up(size, ALIGNMENT), most);
    return at;
}

void arena_lay_out(blueprint *plan, const heap *h, int32_t pages, int32_t sequences, arena *a) {
    const dcd_model_spec *spec = &plan->spec;
    const uint64_t row_bytes = (uint64_t)spec->vocabulary * sizeof(float);
    *a = (arena){.shape = passes_on(h),
                 .table_pages = (int32_t)pass_input_layout(spec, DCD_PASS_BLOCK_TABLE).shape[1]};
    geometry *shape = &a->shape;
    shape->vocabulary = spec->vocabulary;
    shape->page_tokens = spec->page_tokens;
    shape->context = pages < a->table_pages ? pages * spec->page_tokens : spec->context;
    shape->pages = pages;
    shape->slots = plan->slot_bytes > 0 ? sequences : 0;
    if (sequences < shape->rows) shape->rows = sequences;
    const uint64_t rows = (uint64_t)shape->rows;
    shape->logit_rows = (int32_t)smaller(at_least(LOGIT_BYTES_OF_A_PASS / row_bytes, 1), rows);

    take(a, 1, sizeof(arena_front));
    a->table = take(a, rows, (uint64_t)a->table_pages * sizeof(int32_t));
    a->logits = take(a, rows, row_bytes);
    a->counts = take(a, rows, row_bytes);
    a->biases = take(a, rows, row_bytes);
    a->masks = take(a, rows, mask_bytes(spec->vocabulary));
    uint64_t in_slot = a->slots = take(a, (uint64_t)shape->slots, plan->slot_bytes);
    for (model_pool *p = plan->pools; p < plan->pools + plan->pool_count; p++) {
        p->at = p->of_slots ? in_slot : take(a, (uint64_t)pages, p->unit_bytes);
        if (p->of_slots) in_slot += slot_part_bytes(p);
    }
}

static uint64_t free_bytes(const heap *h) {
    const uint64_t used = heap_device_bytes(h), most = h->settings->max_memory;
    return used < most ? most - used : 0;
}

/* So that a second model, or other work, still finds room. */
static uint64_t default_budget(const heap *h) {
    return smaller(free_bytes(h) / 2, is_cpu_backend(h->api) ? CPU_BUDGET : UINT64_MAX);
}

static uint64_t pages_of(const blueprint *plan, uint64_t tokens) {
    return round_up(tokens, (uint64_t)plan->spec.page_tokens) / (uint64_t)plan->spec.page_tokens;
}

static int32_t choose_sequences(const blueprint *plan, const heap *h) {
    if (plan->spec.pool_sequences) return plan->spec.pool_sequences;
    if (h->settings->pool_sequences) return (int32_t)h->settings->pool_sequences;
    const uint64_t each = plan->slot_bytes + 3 * sizeof(float) * (uint64_t)plan->spec.vocabulary;
    const uint64_t fewest = smaller(LEAST_POOL_SEQUENCES, at_least(free_bytes(h) / 3 / each, 1));
    return (int32_t)smaller(at_least(default_budget(h) / 3 / each, fewest),
                            2 * (uint64_t)passes_on(h).rows);
}

/* `taken` is the arena's size with no pages. A whole context comes before leaving room. */
static int32_t choose_pages(const blueprint *plan, const heap *h, uint64_t taken) {
    const uint64_t given =
        plan->spec.pool_tokens ? (uint64_t)plan->spec.pool_tokens : h->settings->pool_tokens;
    if (given) /* Clients read the result as a spec, so it must be within a spec's limits. */
        return (int32_t)smaller(pages_of(plan, at_least(given, MIN_CONTEXT)),
                                MAX_POOL_TOKENS / (uint64_t)plan->spec.page_tokens);
    const uint64_t context = pages_of(plan, (uint64_t)plan->spec.context);
    const uint64_t each = at_least(plan->page_bytes, 1);
    const uint64_t budget = default_budget(h);
    const uint64_t all =
        smaller(free_bytes(h) / 10 * 9, is_cpu_backend(h->api) ? CPU_MOST : UINT64_MAX);
    const uint64_t modest =
        smaller((budget - smaller(taken, budget)) / each,
                smaller((uint64_t)passes_on(h).rows * context, pages_of(plan, MOST_POOL_TOKENS)));
    const uint64_t whole = smaller((all - smaller(taken, all)) / each, context);
    return (int32_t)at_least(at_least(modest, whole),
                             smaller(context, pages_of(plan, LEAST_POOL_TOKENS)));
}

dcd_code arena_fit(blueprint *plan, const heap *h, arena *a, dcd_error *error) {
    const int32_t sequences = choose_sequences(plan, h);
    arena_lay_out(plan, h, 0, sequences, a);
    arena_lay_out(plan, h, choose_pages(plan, h, a->bytes), sequences, a);
    if (round_up(a->bytes, h->device->slab_unit) <= free_bytes(h)) return DCD_OK;
    return fail(error, DCD_OUT_OF_MEMORY,
                "model '%s' does not fit: beside %s of weights it needs %s for a pool of %" PRId64
                " tokens and %d sequences, and %s of --max-memory (%s) are left; lower "
                "--pool-tokens or --pool-sequences, or remove a model",
                plan->spec.name, size_to_text(plan->weight_bytes).text, size_to_text(a->bytes).text,
                (int64_t)a->shape.pages * a->shape.page_tokens, sequences,
                size_to_text(free_bytes(h)).text, size_to_text(h->settings->max_memory).text);
}

dcd_code arena_check_weights(const dcd_model_spec *spec, const heap *h, const account *publisher,
                             dcd_error *error) {
    if (spec->weight_bytes <= free_bytes(h))
        return account_check_room(publisher, POOL_WEIGHTS, spec->weight_bytes, error);
    return fail(error, DCD_OUT_OF_MEMORY,
                "model '%s' does not fit: it needs %s for its weights, and more for its pool, and "
                "%s of --max-memory (%s) are free",
                spec->name, size_to_text(spec->weight_bytes).text, size_to_text(free_bytes(h)).text,
                size_to_text(h->settings->max_memory).text);
}
