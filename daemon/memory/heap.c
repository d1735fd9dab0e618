#include "daemon/memory/heap.h"

#include <inttypes.h>

#define MOST_TRANSFER_BYTES (UINT64_C(64) << 20)

void account_open(account *a, heap *h, uint64_t id, void (*released)(void *), void *context) {
    *a = (account){.heap = h, .id = id, .released = released, .context = context};
    HASH_ADD(hh, h->accounts, id, sizeof a->id, a);
}

void account_close(account *a) { HASH_DEL(a->heap->accounts, a); }

account *account_with_id(const heap *h, uint64_t id) {
    account *a;
    HASH_FIND(hh, h->accounts, &id, sizeof id, a);
    return a && !a->closing ? a : NULL;
}

static dcd_code check_limit(const char *flag, uint64_t held, uint64_t more, uint64_t limit,
                            dcd_error *error) {
    if (more <= limit && held <= limit - more) return DCD_OK;
    return fail(error, DCD_LIMIT,
                "%" PRIu64 " more bytes, with %" PRIu64 " in use, would pass %s (%" PRIu64 ")",
                more, held, flag, limit);
}

dcd_code account_check_room(const account *a, pool from, uint64_t bytes, dcd_error *error) {
    const heap *h = a->heap;
    const config *settings = h->settings;
    if (from == POOL_TRANSFER)
        TRY(check_limit("a client's transfer memory", a->transfer_bytes, bytes, MOST_TRANSFER_BYTES,
                        error));
    if (from == POOL_HOST || from == POOL_TRANSFER)
        TRY(check_limit("--max-host-memory", h->pool_bytes[from], bytes, settings->max_host_memory,
                        error));
    else if (from != POOL_IMPORT)
        TRY(check_limit("--max-memory", heap_device_bytes(h), bytes, settings->max_memory, error));
    if (a->unlimited || from == POOL_TRANSFER) return DCD_OK;
    return check_limit("--max-client-memory", a->bytes, bytes, settings->max_client_memory, error);
}
