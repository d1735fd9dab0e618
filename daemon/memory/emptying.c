#include "daemon/memory/emptying.h"

#include "daemon/memory/mappings.h"

static step_result let_go_of_one(void *context) {
    account *a = context;
    if (a->buffers)
        buffer_disown(a->buffers, NULL);
    else if (!mappings_end_one(a))
        return STEP_LAST;
    return STEP_MORE;
}

static void on_empty(void *context) {
    account *a = context;
    a->is_emptying = false;
    a->released(a->context);
}

bool account_empty(account *a) {
    if (a->is_emptying) return false;
    a->emptying = (sliced){.step = let_go_of_one, .done = on_empty, .context = a};
    a->is_emptying = !slices_start(&a->emptying, a->heap->loop);
    return !a->is_emptying;
}
