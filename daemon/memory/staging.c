#include "daemon/memory/staging.h"

#include <inttypes.h>

enum { STAGED_MESSAGES = 4, SMALL_IN_RESERVE = 64 };

/* Without one, kernels use the pinned memory itself. */
static bool has_twin(const engine *e) { return !engine_on_cpu(e) && e->device.device_slabs; }

dcd_code staging_open(engine *e, dcd_error *error) {
    staging *s = &e->staging;
    const uint64_t message = e->settings.max_message, unit = e->device.slab_unit;
    if (!extents_init(&s->space, round_up(STAGED_MESSAGES * message, unit)) ||
        !extents_init(&s->reserve, round_up(message, unit)))
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    const uint64_t size = s->space.size + s->reserve.size;
    TRY(e->api->slab_create(MEMORY_HOST, size, &s->host, error));
    return has_twin(e) ? e->api->slab_create(MEMORY_DEVICE, size, &s->device, error) : DCD_OK;
}

void staging_close(engine *e) {
    staging *s = &e->staging;
    if (s->host.device) e->api->slab_destroy(&s->host);
    if (s->device.device) e->api->slab_destroy(&s->device);
    extents_destroy(&s->space);
    extents_destroy(&s->reserve);
}

void staging_forget_client(client *c) {
    if (c->waits_for_staging) DL_DELETE(c->engine->staging.waiting, c);
    c->waits_for_staging = false;
}

static bool find_room(staging *s, const client *c, uint64_t bytes, uint64_t *at) {
    if (bytes <= s->reserve.size / SMALL_IN_RESERVE && extents_take(&s->reserve, bytes, at)) {
        *at += s->space.size;
        return true;
    }
    return (!s->waiting || s->waiting == c) && extents_take(&s->space, bytes, at);
}

dcd_code staging_take(request *r, uint64_t data, uint64_t padded, dcd_error *error) {
    client *c = r->client;
    staging *s = &c->engine->staging;
    const uint64_t limit = inline_bytes_limit(c->engine);
    if (data > limit || padded > s->space.size)
        return fail(error, DCD_LIMIT,
                    "the request moves %" PRIu64 " bytes inline, and --max-message allows %" PRIu64
                    "; use buffers, and fill them in pieces",
                    data > limit ? data : padded, limit);
    if (padded == 0) return DCD_OK;
    /* One client gets no more than its share, and its own earlier requests will make room. */
    if (c->staged_bytes > 0 && c->staged_bytes + padded > c->engine->settings.max_message)
        return DCD_BUSY;
    if (!find_room(s, c, padded, &r->staged_at)) {
        if (!c->waits_for_staging) DL_APPEND(s->waiting, c);
        c->waits_for_staging = true;
        return DCD_BUSY;
    }
    staging_forget_client(c);
    r->staged_bytes = padded;
    c->staged_bytes += padded;
    return DCD_OK;
}

void staging_release(request *r) {
    if (r->staged_bytes == 0) return;
    staging *s = &r->client->engine->staging;
    if (r->staged_at < s->space.size)
        extents_give_back(&s->space, r->staged_at, r->staged_bytes);
    else
        extents_give_back(&s->reserve, r->staged_at - s->space.size, r->staged_bytes);
    r->client->staged_bytes -= r->staged_bytes;
    r->staged_bytes = 0;
}

void staging_offer(engine *e) {
    for (client *c = e->staging.waiting; c; c = e->staging.waiting) {
        const uint64_t seq = c->next_seq;
        requests_pump(c);
        if (e->staging.waiting != c) continue;
        if (c->next_seq == seq && !c->closing) return; /* it still does not fit */
        /* Its request ended some other way. If the next one waits too, it will queue again. */
        staging_forget_client(c);
        requests_pump(c);
    }
}

staged staging_at(const request *r, uint64_t offset) {
    const engine *e = r->client->engine;
    const staging *s = &e->staging;
    offset += r->staged_at;
    return (staged){s->host.host + offset, s->host.device + offset,
                    (has_twin(e) ? s->device.device : s->host.device) + offset};
}
