/* Mapping buffers into this process. The daemon hands out whole slabs, so a slab is mapped once,
 * for its first buffer, and unmapped with its last. */
#include "client/lib/mapping.h"

#include "client/lib/descriptors.h"
#include "client/lib/driver.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

typedef struct mapped_slab {
    uint64_t number;
    size_t buffers;
    unsigned flags;
    const gpu_driver *driver; /* NULL for host memory */
    gpu_view view;
    UT_hash_handle hh;
} mapped_slab;

typedef struct mapped_buffer {
    dcd_buffer handle;
    size_t count; /* of dcd_map calls not yet undone */
    mapped_slab *slab;
    uint64_t offset;
    bool is_published;
    UT_hash_handle hh;
} mapped_buffer;

typedef struct slab_offer {
    uint64_t number, size, offset;
    int kind; /* a dcd_descriptor_kind */
    bool writable;
} slab_offer;

dcd_code driver_for(dcd_client *client, const gpu_driver **driver, const char **uuid,
                    dcd_error *error) {
    /* A CUDA stream can also ring a daemon that is on the CPU. */
    static const struct {
        const char *backend;
        const gpu_driver *driver;
    } drivers[] = {{"cuda", &cuda_driver}, {"hip", &hip_driver}, {"cpu", &cuda_driver}};
    const char *backend = dcd_info_text(client, "backend");
    *uuid = dcd_info_text(client, "device.uuid");
    if (!*uuid) *uuid = "";
    for (size_t i = 0; backend && i < COUNT_OF(drivers); i++) {
        *driver = drivers[i].driver;
        if (strcmp(backend, drivers[i].backend) == 0) return DCD_OK;
    }
    return fail(error, DCD_UNSUPPORTED, "the library has no driver for the %s back end",
                backend ? backend : "daemon's");
}

static dcd_code read_offer(const wire_value *reply, slab_offer *offer, dcd_error *error) {
    static const char *const kinds[] = {"memfd", "device", NULL};
    TRY(wire_get_uint(reply, "slab", WIRE_REQUIRED, &offer->number, error));
    TRY(wire_get_uint(reply, "slab_size", WIRE_REQUIRED, &offer->size, error));
    TRY(wire_get_uint(reply, "offset", WIRE_REQUIRED, &offer->offset, error));
    TRY(wire_get_bool(reply, "writable", WIRE_REQUIRED, &offer->writable, error));
    return wire_get_choice(reply, "kind", WIRE_REQUIRED, kinds, &offer->kind, error);
}

static dcd_code map_memory(dcd_client *client, const slab_offer *offer, int fd, mapped_slab *slab,
                           dcd_error *error) {
    slab->number = offer->number;
    slab->flags = offer->writable ? 0 : DCD_MAPPED_READ_ONLY;
    slab->view.size = offer->size;
    if (offer->kind == DCD_DESCRIPTOR_MEMFD)
        return map_shared(fd, offer->size, offer->writable, &slab->view.address, error);
    const char *uuid;
    slab->flags |= DCD_MAPPED_ON_DEVICE;
    TRY(driver_for(client, &slab->driver, &uuid, error));
    return slab->driver->map(uuid, fd, offer->size, offer->writable, &slab->view, error);
}

static void destroy_slab(mapped_slab *slab) {
    if (slab->driver)
        slab->driver->unmap(&slab->view);
    else
        munmap(slab->view.address, slab->view.size);
    free(slab);
}

static dcd_code hold_slab(dcd_client *client, const slab_offer *offer, int fd, mapped_slab **held,
                          dcd_error *error) {
    mapped_slab *slab;
    HASH_FIND(hh, client->mapped_slabs, &offer->number, sizeof offer->number, slab);
    if (!slab) {
        slab = calloc(1, sizeof *slab);
        if (!slab) return fail_no_memory(error);
        const dcd_code code = map_memory(client, offer, fd, slab, error);
        if (code != DCD_OK) {
            free(slab);
            return code;
        }
        HASH_ADD(hh, client->mapped_slabs, number, sizeof slab->number, slab);
        if (!slab->hh.tbl) {
            destroy_slab(slab);
            return fail_no_memory(error);
        }
    }
    slab->buffers++;
    *held = slab;
    return DCD_OK;
}

static void release_slab(dcd_client *client, mapped_slab *slab) {
    if (--slab->buffers > 0) return;
    HASH_DELETE(hh, client->mapped_slabs,
                slab); // NOLINT(clang-analyzer-core.NullDereference): in it
    destroy_slab(slab);
}

static dcd_code ask_for_slab(dcd_client *client, mapped_buffer *buffer, dcd_error *error) {
    descriptor_exchange exchange;
    slab_offer offer = {0};
    descriptors_begin(client, "map", &exchange);
    wire_put_uint(&exchange.message, "buffer", buffer->handle);
    wire_put_bool(&exchange.message, "until_unmap", true);
    dcd_code code = descriptors_ask(client, &exchange, -1, 1, error);
    if (code == DCD_OK) code = read_offer(&exchange.reply.root, &offer, error);
    if (code == DCD_OK) code = hold_slab(client, &offer, exchange.fds[0], &buffer->slab, error);
    buffer->offset = offer.offset;
    buffer->is_published = !offer.writable;
    descriptors_end(&exchange);
    return code;
}

static mapped_buffer *find_buffer(dcd_client *client, dcd_buffer handle) {
    mapped_buffer *buffer;
    HASH_FIND(hh, client->mapped_buffers, &handle, sizeof handle, buffer);
    return buffer;
}

static dcd_code add_buffer(dcd_client *client, dcd_buffer handle, mapped_buffer **added,
                           dcd_error *error) {
    mapped_buffer *buffer = calloc(1, sizeof *buffer);
    if (!buffer) return fail_no_memory(error);
    buffer->handle = handle;
    dcd_code code = ask_for_slab(client, buffer, error);
    if (code == DCD_OK) {
        HASH_ADD(hh, client->mapped_buffers, handle, sizeof handle, buffer);
        if (buffer->hh.tbl) {
            *added = buffer;
            return DCD_OK;
        }
        release_slab(client, buffer->slab);
        code = fail_no_memory(error);
    }
    free(buffer);
    return code;
}

static void remove_buffer(dcd_client *client, mapped_buffer *buffer) {
    HASH_DELETE(hh, client->mapped_buffers, buffer);
    release_slab(client, buffer->slab);
    free(buffer);
}

/* The daemon keeps a published buffer for as long as it is mapped. If this does not get through, it
 * keeps it until the client ends. */
static void unmap_and_tell(dcd_client *client, mapped_buffer *buffer) {
    const dcd_buffer handle = buffer->handle;
    const bool is_published = buffer->is_published;
    remove_buffer(client, buffer);
    if (!is_published) return;
    descriptor_exchange exchange;
    descriptors_begin(client, "unmap", &exchange);
    wire_put_uint(&exchange.message, "buffer", handle);
    descriptors_ask(client, &exchange, -1, 0, NULL);
    descriptors_end(&exchange);
}

dcd_code dcd_map(dcd_client *client, dcd_buffer buffer, void **address, unsigned *flags,
                 dcd_error *error) {
    REQUIRE(address);
    TRY(require_feature(client, "descriptors", error));
    pthread_mutex_lock(&client->mapping_lock);
    mapped_buffer *mapped = find_buffer(client, buffer);
    const dcd_code code = mapped ? DCD_OK : add_buffer(client, buffer, &mapped, error);
    if (code == DCD_OK) {
        mapped->count++;
        *address = (char *)mapped->slab->view.address + mapped->offset;
        if (flags) *flags = mapped->slab->flags;
    }
    pthread_mutex_unlock(&client->mapping_lock);
    return code;
}

dcd_code dcd_unmap(dcd_client *client, dcd_buffer buffer, dcd_error *error) {
    TRY(client_check(client, error));
    pthread_mutex_lock(&client->mapping_lock);
    mapped_buffer *mapped = find_buffer(client, buffer);
    const bool found = mapped != NULL;
    if (found && --mapped->count == 0) unmap_and_tell(client, mapped);
    pthread_mutex_unlock(&client->mapping_lock);
    return found ? DCD_OK : fail(error, DCD_BAD_HANDLE, "buffer %" PRIu64 " is not mapped", buffer);
}

void mapping_forget(dcd_client *client, dcd_buffer buffer) {
    pthread_mutex_lock(&client->mapping_lock);
    mapped_buffer *mapped = find_buffer(client, buffer);
    if (mapped) unmap_and_tell(client, mapped);
    pthread_mutex_unlock(&client->mapping_lock);
}

void mapping_forget_all(dcd_client *client) {
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it loses track in uthash */
    while (client->mapped_buffers) remove_buffer(client, client->mapped_buffers);
}
