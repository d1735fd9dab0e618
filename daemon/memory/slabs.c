#include "daemon/memory/slabs.h"

#include "daemon/host.h"
#include "daemon/workers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* Small buffers share slabs, which grow with the client's use, so that descriptors stay few. */
#define SMALLEST_SLAB (UINT64_C(2) << 20)
#define LARGEST_SHARED_SLAB (UINT64_C(64) << 20)
#define LARGEST_SHARED_BUFFER (UINT64_C(16) << 20)
enum { SMALL_TENSOR_BYTES = 256 << 10, SLABS_SEARCHED = 16, KEEPER_LAG_US = 20000 };

static uint64_t *bytes_of(account *a, pool from) {
    return from == POOL_TRANSFER ? &a->transfer_bytes : &a->bytes;
}

static slab **shelf_for(account *a, pool from, bool exposed, bool for_small) {
    return &a->slabs[from == POOL_MAPPABLE_WEIGHTS ? POOL_COUNT + 2U * exposed + for_small : from];
}

static slab **shelf_of(const slab *s) {
    return shelf_for(s->owner, s->pool, s->exposed, s->for_small);
}

/* `model` has the fields `id`, `owner`, `pool` and `mapping`, and the flags. */
static slab *slab_create(heap *h, const slab *model) {
    account *owner = model->owner;
    const pool from = model->pool;
    slab *s = malloc(sizeof *s);
    if (s) *s = *model;
    if (!s || !extents_init(&s->space, s->mapping.size)) {
        free(s);
        return NULL;
    }
    s->heap = h;
    /* An imported memfd can be sparse, and then it is the daemon that makes its pages. */
    const bool counts = from != POOL_IMPORT || s->mapping.kind == MEMORY_HOST;
    s->charged = counts ? s->mapping.size : 0;
    h->pool_bytes[from] += s->charged;
    h->slab_count += from != POOL_TRANSFER;
    HASH_ADD(hh, h->slabs, id, sizeof s->id, s);
    if (!owner) return s;
    s->owner_id = owner->id;
    DL_PREPEND(*shelf_of(s), s);
    *bytes_of(owner, from) += s->charged;
    owner->import_count += from == POOL_IMPORT;
    return s;
}

static dcd_code no_memory(dcd_error *error) {
    return fail(error, DCD_OUT_OF_MEMORY, "no host memory for a slab's record");
}

static uint64_t roomy_size(const slab *shelf, pool from, uint64_t size) {
    uint64_t roomy = SMALLEST_SLAB;
    const slab *s;
    DL_FOREACH (shelf, s) {
        if (roomy == LARGEST_SHARED_SLAB) break;
        roomy *= 2;
    }
    return from == POOL_TRANSFER || size > LARGEST_SHARED_BUFFER || size > roomy ? size : roomy;
}

dcd_code slab_find_room(account *a, pool from, bool exposed, uint64_t size, slab **found,
                        uint64_t *offset, dcd_error *error) {
    /* A slab moves to the front when it is used or gets room, so the first few are the likely ones;
     * all are searched only when a new slab is not allowed. */
    heap *h = a->heap;
    const uint64_t least = round_up(size ? size : 1, h->device->slab_unit);
    const dcd_code allowed = account_check_room(a, from, least, error);
    const bool for_small = size < SMALL_TENSOR_BYTES;
    slab *shelf = *shelf_for(a, from, exposed, for_small), *s;
    int searched = 0;
    DL_FOREACH (shelf, s) {
        if (allowed == DCD_OK && ++searched > SLABS_SEARCHED) break;
        if (!extents_take(&s->space, size, offset)) continue;
        slab_prefer(s);
        *found = s;
        return DCD_OK;
    }
    TRY(allowed);
    const uint64_t roomy = round_up(roomy_size(shelf, from, least), h->device->slab_unit);
    const slab_mapping mapping = {
        .fd = -1,
        .kind = from == POOL_HOST || from == POOL_TRANSFER ? MEMORY_HOST : MEMORY_DEVICE,
        .size = account_check_room(a, from, roomy, NULL) == DCD_OK ? roomy : least,
    };
    *found = slab_create(h, &(slab){.id = journal_new_id(h->journal),
                                    .owner = a,
                                    .pool = from,
                                    .mapping = mapping,
                                    .exposed = exposed,
                                    .for_small = for_small});
    if (!*found) return no_memory(error);
    extents_take(&(*found)->space, size, offset);
    return DCD_OK;
}

void slab_prefer(slab *s) {
    if (!s->owner) return;
    DL_DELETE(*shelf_of(s), s);
    DL_PREPEND(*shelf_of(s), s);
}

bool slabs_have_exposed_room(account *a, uint64_t size) {
    const slab *other = *shelf_for(a, POOL_MAPPABLE_WEIGHTS, true, size < SMALL_TENSOR_BYTES);
    for (int i = 0; other && i < SLABS_SEARCHED; i++, other = other->next)
        if (tree_first_worth(other->space.free, extent_bytes(size))) return true;
    return false;
}

static dcd_code check_import(const account *a, const slab_mapping *mapping, dcd_error *error) {
    const uint64_t most = a->heap->settings->max_imports;
    if (a->import_count >= most)
        return fail(error, DCD_LIMIT, "the client has %" PRIu64 " imports, which is --max-imports",
                    most);
    return mapping->kind == MEMORY_HOST ? account_check_room(a, POOL_IMPORT, mapping->size, error)
                                        : DCD_OK;
}

dcd_code slab_for_import(account *a, const uint8_t *ipc_handle, const slab_mapping *descriptor,
                         slab **made, dcd_error *error) {
    slab_mapping mapping = descriptor ? *descriptor : (slab_mapping){.fd = -1};
    dcd_code code = check_import(a, &mapping, error);
    if (code == DCD_OK) {
        *made = slab_create(a->heap, &(slab){.id = journal_new_id(a->heap->journal),
                                             .owner = a,
                                             .pool = POOL_IMPORT,
                                             .mapping = mapping});
        if (!*made) code = no_memory(error);
    }
    if (code != DCD_OK) {
        close_fd(&mapping.fd);
        return code;
    }
    (*made)->by_ipc = ipc_handle != NULL;
    if (ipc_handle) memcpy((*made)->ipc_handle, ipc_handle, IPC_HANDLE_BYTES);
    return DCD_OK;
}

dcd_code zero_and_wait(const backend *api, char *target, uint64_t bytes, dcd_error *error) {
    if (bytes == 0) return DCD_OK;
    backend_stream *stream;
    TRY(api->stream_create(&stream, error));
    dcd_code code = api->zero(stream, target, bytes, error);
    if (code == DCD_OK) code = api->stream_wait(stream, error);
    api->stream_destroy(stream);
    return code;
}

static dcd_code make_memory(slab *s, dcd_error *error) {
    const backend *api = s->heap->api;
    const slab_mapping wanted = s->mapping;
    slab_mapping made;
    dcd_code code = api->slab_create(wanted.kind, wanted.size, &made, error);
    if (code == DCD_OUT_OF_MEMORY) {
        /* Memory that was just freed is back only once the keeper has closed its descriptor too. */
        usleep(KEEPER_LAG_US);
        code = api->slab_create(wanted.kind, wanted.size, &made, error);
    }
    TRY(code);
    s->mapping = made;
    s->mapped = true;
    TRY(admit_fd(made.fd, error));
    /* All of it can be mapped, and the driver may hand out what another client's slab held. */
    return made.host ? DCD_OK : zero_and_wait(api, made.device, made.size, error);
}

dcd_code slab_map(slab *s, dcd_error *error) {
    const backend *api = s->heap->api;
    slab_mapping made = s->mapping;
    if (s->by_ipc)
        TRY(api->ipc_open(s->ipc_handle, &made.device, &made.size, error));
    else if (made.fd < 0)
        return make_memory(s, error);
    else
        TRY(api->slab_adopt(made.kind, made.fd, made.size, &made, error));
    s->mapping = made;
    s->mapped = true;
    return DCD_OK;
}

static void put_record(slab *s) {
    wire_writer record;
    record_begin(&record, "slab");
    wire_put_uint(&record, "pool", s->pool);
    wire_put_uint(&record, "size", s->mapping.size);
    wire_put_bool(&record, "host", s->mapping.kind == MEMORY_HOST);
    wire_put_uint(&record, "owner", s->owner_id);
    if (s->by_ipc) wire_put_bytes(&record, "ipc_handle", s->ipc_handle, IPC_HANDLE_BYTES);
    if (s->pool == POOL_MAPPABLE_WEIGHTS) {
        wire_put_bool(&record, "exposed", s->exposed);
        wire_put_bool(&record, "for_small", s->for_small);
        wire_put_bool(&record, "soiled", s->soiled);
        wire_put_bool(&record, "has_readers", s->has_readers);
    }
    journal_put(s->heap->journal, s->id, &record, s->recorded ? -1 : s->mapping.fd, -1);
    s->recorded = true;
}

void slab_record(slab *s) {
    if (!s->recorded) put_record(s);
}

static void raise_flag(slab *s, bool *flag) {
    if (*flag || s->pool != POOL_MAPPABLE_WEIGHTS) return;
    if (s->owner) DL_DELETE(*shelf_of(s), s);
    *flag = true;
    if (s->owner) DL_PREPEND(*shelf_of(s), s);
    if (s->recorded) put_record(s);
}

void slab_expose(slab *s) { raise_flag(s, &s->exposed); }
void slab_soil(slab *s) { raise_flag(s, &s->soiled); }
void slab_gain_readers(slab *s) { raise_flag(s, &s->has_readers); }

static void unmap(uv_work_t *work) {
    slab *s = work->data;
    worker_begin();
    if (!s->mapped)
        close_fd(&s->mapping.fd);
    else if (s->by_ipc)
        s->heap->api->ipc_close(s->mapping.device);
    else
        s->heap->api->slab_destroy(&s->mapping);
    worker_end();
}

static void on_unmapped(uv_work_t *work, int status) {
    (void)status;
    slab *s = work->data;
    account *owner = s->owner, *releaser = s->releaser;
    s->heap->pool_bytes[s->pool] -= s->charged;
    s->heap->slabs_releasing--;
    s->heap->slab_count -= s->pool != POOL_TRANSFER;
    if (owner) {
        *bytes_of(owner, s->pool) -= s->charged;
        owner->import_count -= s->pool == POOL_IMPORT;
        owner->slabs_releasing--;
    }
    extents_destroy(&s->space);
    free(s);
    if (owner) owner->released(owner->context);
    if (!releaser) return;
    releaser->slabs_releasing--;
    releaser->released(releaser->context);
}

void slab_release(slab *s, account *releaser) {
    heap *h = s->heap;
    if (s->recorded) journal_send(h->journal, FRAME_DELETE, s->id);
    HASH_DEL(h->slabs, s);
    if (s->owner) {
        DL_DELETE(*shelf_of(s), s);
        s->owner->slabs_releasing++;
    }
    s->releaser = releaser == s->owner ? NULL : releaser;
    if (s->releaser) s->releaser->slabs_releasing++;
    h->slabs_releasing++;
    s->release.data = s;
    uv_queue_work(h->loop, &s->release, unmap, on_unmapped);
}

void slabs_forget_account(account *a) {
    for (int shelf = 0; shelf < SHELF_COUNT; shelf++) {
        slab *s;
        DL_FOREACH (a->slabs[shelf], s) s->owner = NULL;
        a->slabs[shelf] = NULL;
    }
}

dcd_code slab_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    heap *h = context;
    uint64_t from = 0, size = 0, owner_id = 0;
    bool host = false;
    wire_bytes ipc_handle = {0};
    TRY(wire_get_uint(record, "pool", WIRE_REQUIRED, &from, error));
    TRY(wire_get_uint(record, "size", WIRE_REQUIRED, &size, error));
    TRY(wire_get_bool(record, "host", WIRE_REQUIRED, &host, error));
    TRY(wire_get_uint(record, "owner", WIRE_REQUIRED, &owner_id, error));
    TRY(wire_get_bytes(record, "ipc_handle", WIRE_OPTIONAL, &ipc_handle, error));
    account *owner = account_with_id(h, owner_id);
    if (from == POOL_IMPORT && !owner) return fail(error, DCD_BAD_HANDLE, "its client is gone");
    if (from >= POOL_COUNT) return fail(error, DCD_UNSUPPORTED, "its pool is unknown");

    slab model = {.id = stored->key,
                  .owner = owner,
                  .pool = (pool)from,
                  .mapping = {.fd = stored->fds[0],
                              .kind = host ? MEMORY_HOST : MEMORY_DEVICE,
                              .size = size}};
    model.exposed = model.has_readers = from == POOL_MAPPABLE_WEIGHTS; /* unless it says */
    TRY(wire_get_bool(record, "exposed", WIRE_OPTIONAL, &model.exposed, error));
    TRY(wire_get_bool(record, "for_small", WIRE_OPTIONAL, &model.for_small, error));
    TRY(wire_get_bool(record, "soiled", WIRE_OPTIONAL, &model.soiled, error));
    TRY(wire_get_bool(record, "has_readers", WIRE_OPTIONAL, &model.has_readers, error));
    slab *s = slab_create(h, &model);
    if (!s) return no_memory(error);
    stored->fds[0] = -1;
    s->recorded = true;
    s->zero_from = size;
    s->by_ipc = ipc_handle.size == IPC_HANDLE_BYTES;
    if (s->by_ipc) memcpy(s->ipc_handle, ipc_handle.data, IPC_HANDLE_BYTES);
    const dcd_code code = slab_map(s, error);
    if (code == DCD_OK || from != POOL_IMPORT) return code;
    slab_release(s, NULL);
    return fail(error, DCD_BAD_HANDLE, "the client's allocation cannot be opened again");
}

slab *slab_with_id(heap *h, uint64_t id) {
    slab *s;
    HASH_FIND(hh, h->slabs, &id, sizeof id, s);
    return s;
}

void slabs_end_restore(heap *h) {
    slab *s, *next;
    HASH_ITER (hh, h->slabs, s, next) {
        /* The records do not tell which of its free ranges were once mapped. */
        if (s->has_readers) extents_destroy(&s->space);
        if (s->buffers == 0) slab_release(s, NULL);
    }
}
