#include "daemon/admin/model_figures.h"

model_figures figures_of_model(const model *m) {
    const batcher *b = &m->batcher;
    const batcher_counts *counts = &b->counts;
    uint64_t running = 0, waiting = 0;
    for (const sequence *s = b->active; s; s = s->next) ++*(s->admitted ? &running : &waiting);
    return (model_figures){{
        {"weight_bytes", "Memory of its weights.", m->plan.weight_bytes, false},
        {"pool_bytes", "Memory of its pool.", m->arena.bytes, false},
        {"context", "The most tokens of a sequence.", (uint64_t)b->shape.context, false},
        {"page_tokens", "Tokens in a page.", (uint64_t)b->shape.page_tokens, false},
        {"pages", "Pages in its pool.", (uint64_t)b->pages.count, false},
        {"pages_used", "Those that sequences hold, idle ones too.",
         (uint64_t)(b->pages.count - b->pages.free_count), false},
        {"slots", "Recurrent states in its pool.", (uint64_t)b->slots.count, false},
        {"slots_used", "Those that sequences hold, idle ones too.",
         (uint64_t)(b->slots.count - b->slots.free_count), false},
        {"sequences", "Open sequences.", (uint64_t)b->sequence_count, false},
        {"running", "Sequences with work to do and room in the pool.", running, false},
        {"waiting", "Sequences with work to do and no room yet.", waiting, false},
        {"passes", "Passes of the model.", counts->passes, true},
        {"batched", "The sequences of each pass, summed.", counts->batched, true},
        {"tokens_read", "The tokens of each pass, summed.", counts->tokens_read, true},
        {"tokens_generated", "Tokens drawn.", counts->tokens_generated, true},
        {"set_aside", "Times that a sequence at work lost its cache to another.", counts->set_aside,
         true},
        {"failures", "Generations and feeds that ended in an error.", counts->failures, true},
    }};
}
