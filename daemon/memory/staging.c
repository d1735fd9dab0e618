#include "daemon/memory/staging.h"

#include <inttypes.h>

enum { STAGED_MESSAGES = 4, SMALL_IN_RESERVE = 64 };

dcd_code staging_open(staging *s, const heap *h, dcd_error *error) {
    const uint64_t message = h->settings->max_message, unit = h->device->slab_unit;
    *s = (staging){.api = h->api, .share = message};
    if (!extents_init(&s->space, round_up(STAGED_MESSAGES * message, unit)) ||
        !extents_init(&s->reserve, round_up(message, unit)))
        return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    const uint64_t size = s->space.size + s->reserve.size;
    TRY(s->api->slab_create(MEMORY_HOST, size, &s->host, error));
    /* Without a twin, kernels use the pinned memory itself. */
    if (is_cpu_backend(s->api) || !h->device->device_slabs) return DCD_OK;
    return s->api->slab_create(MEMORY_DEVICE, size, &s->device, error);
}

void staging_close(staging *s) {
    if (s->host.device) s->api->slab_destroy(&s->host);
    if (s->device.device) s->api->slab_destroy(&s->device);
    extents_destroy(&s->space);
    extents_destroy(&s->reserve);
}

void staging_stop_waiting(staging_user *user) {
    if (user->waits) DL_DELETE(user->staging->waiting, user);
    user->waits = false;
}

static bool find_room(const staging_user *user, uint64_t bytes, uint64_t *at) {
    staging *s = user->staging;
    if (bytes <= s->reserve.size / SMALL_IN_RESERVE && extents_take(&s->reserve, bytes, at)) {
        *at += s->space.size;
        return true;
    }
    return (!s->waiting || s->waiting == user) && extents_take(&s->space, bytes, at);
}

dcd_code staging_take(staging_room *room, uint64_t data, uint64_t padded, dcd_error *error) {
    staging_user *user = room->user;
    staging *s = user->staging;
    const uint64_t limit = inline_bytes_limit(s->share);
    if (data > limit || padded > s->space.size)
        return fail(error, DCD_LIMIT,
                    "the request moves %" PRIu64 " bytes inline, and --max-message allows %" PRIu64
                    "; use buffers, and fill them in pieces",
                    data > limit ? data : padded, limit);
    if (padded == 0) return DCD_OK;
    /* One user gets no more than its share, and its own earlier requests will make room. */
    if (user->bytes > 0 && user->bytes + padded > s->share) return DCD_BUSY;
    if (!find_room(user, padded, &room->at)) {
        if (!user->waits) DL_APPEND(s->waiting, user);
        user->waits = true;
        return DCD_BUSY;
    }
    staging_stop_waiting(user);
    room->bytes = padded;
    user->bytes += padded;
    return DCD_OK;
}

void staging_release(staging_room *room) {
    if (room->bytes == 0) return;
    staging *s = room->user->staging;
    if (room->at < s->space.size)
        extents_give_back(&s->space, room->at, room->bytes);
    else
        extents_give_back(&s->reserve, room->at - s->space.size, room->bytes);
    room->user->bytes -= room->bytes;
    room->bytes = 0;
}

void staging_offer(staging *s) {
    for (staging_user *user = s->waiting; user; user = s->waiting) {
        const bool moved_on = user->retry(user->context);
        if (s->waiting != user) continue;
        if (!moved_on) return; /* it still does not fit */
        /* What waited ended some other way. If the next one waits too, it will queue again. */
        staging_stop_waiting(user);
        user->retry(user->context);
    }
}

staging_place staging_at(const staging_room *room, uint64_t offset) {
    const staging *s = room->user->staging;
    offset += room->at;
    return (staging_place){s->host.host + offset, s->host.device + offset,
                           (s->device.device ? s->device.device : s->host.device) + offset};
}
