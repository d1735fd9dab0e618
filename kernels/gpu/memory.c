/* Memory that processes share: slabs, which are descriptors, and imported allocations.
 *
 * A new slab is mapped as an adopted one is, so both have the same lifetime: the mapping and the
 * descriptor each keep the memory, and no handle of the runtime's is held besides. */
#include "kernels/gpu/gpu.h"
#include "kernels/memfd.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

typedef dcd_code status_check(gpu_status status, const char *what, dcd_error *error);

static dcd_code map_host(slab_mapping *slab, status_check *check, dcd_error *error) {
    TRY(sealed_memfd_map(slab->fd, slab->size, &slab->host, error));
    gpu_status status = vendor_runtime.host_pin(slab->host, slab->size);
    if (status == 0) {
        status = vendor_runtime.host_device_address(slab->host, &slab->device);
        if (status != 0) vendor_runtime.host_unpin(slab->host);
    }
    if (status != 0) munmap(slab->host, slab->size);
    return check(status, "pinning host memory", error);
}

/* The driver refuses to map more than the allocation has, which proves an adopted slab's size. */
static dcd_code map_device(slab_mapping *slab, gpu_allocation allocation, status_check *check,
                           dcd_error *error) {
    TRY(check(vendor_runtime.address_reserve(slab->size, &slab->device),
              "reserving device addresses", error));
    gpu_status status = vendor_runtime.map(slab->device, slab->size, allocation);
    if (status == 0) {
        status = vendor_runtime.allow_access(gpu.info.ordinal, slab->device, slab->size);
        if (status != 0) vendor_runtime.unmap(slab->device, slab->size);
    }
    if (status != 0) vendor_runtime.address_free(slab->device, slab->size);
    return check(status, "mapping device memory at the given size", error);
}

static dcd_code create_host(slab_mapping *slab, dcd_error *error) {
    TRY(sealed_memfd_create("decoded-pinned", slab->size, &slab->fd, error));
    return map_host(slab, gpu_check, error);
}

static dcd_code create_device(slab_mapping *slab, dcd_error *error) {
    gpu_allocation allocation = 0;
    TRY(gpu_check(vendor_runtime.allocation_create(gpu.info.ordinal, slab->size, &allocation),
                  "allocating device memory", error));
    int fd = -1;
    const gpu_status status = vendor_runtime.allocation_export(allocation, &fd);
    /* Exporting fails, with no code of its own, when descriptors run out. */
    dcd_code code = gpu_check_foreign(status, "exporting device memory as a descriptor", error);
    if (code == DCD_BAD_ARGUMENT) {
        code = DCD_OUT_OF_MEMORY;
        if (error) error->code = code;
    }
    if (code == DCD_OK) {
        slab->fd = fd;
        code = map_device(slab, allocation, gpu_check, error);
    }
    vendor_runtime.allocation_release(allocation);
    return code;
}

static dcd_code adopt_device(slab_mapping *slab, dcd_error *error) {
    gpu_allocation allocation = 0;
    TRY(gpu_check_foreign(vendor_runtime.allocation_import(slab->fd, &allocation),
                          "the descriptor is not device memory", error));
    int ordinal = -1;
    dcd_code code = gpu_check_foreign(vendor_runtime.allocation_device(allocation, &ordinal),
                                      "finding a descriptor's GPU", error);
    if (code == DCD_OK && ordinal != gpu.info.ordinal)
        code = fail(error, DCD_BAD_ARGUMENT, "the descriptor is not memory of %s", gpu.info.uuid);
    if (code == DCD_OK) code = map_device(slab, allocation, gpu_check_foreign, error);
    vendor_runtime.allocation_release(allocation);
    return code;
}

static dcd_code check_slab(memory_kind kind, uint64_t size, dcd_error *error) {
    TRY(gpu_enter(error));
    if (kind == MEMORY_HOST) return DCD_OK;
    if (!gpu.info.device_slabs)
        return fail(error, DCD_UNSUPPORTED, "%s cannot share device memory as a descriptor",
                    gpu.info.name);
    if (size == 0 || size % gpu.info.slab_unit != 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "a device slab has %" PRIu64 " bytes and needs a multiple of %" PRIu64, size,
                    gpu.info.slab_unit);
    return DCD_OK;
}

dcd_code gpu_slab_create(memory_kind kind, uint64_t size, slab_mapping *slab, dcd_error *error) {
    TRY(check_slab(kind, size, error));
    if (kind == MEMORY_DEVICE && size > gpu.info.memory_bytes)
        return fail(error, DCD_OUT_OF_MEMORY,
                    "%" PRIu64 " bytes were asked for and the GPU has %" PRIu64, size,
                    gpu.info.memory_bytes);
    slab_mapping created = {.fd = -1, .kind = kind, .size = size};
    const dcd_code code =
        kind == MEMORY_HOST ? create_host(&created, error) : create_device(&created, error);
    if (code != DCD_OK) {
        if (created.fd >= 0) close(created.fd);
        return code;
    }
    fcntl(created.fd, F_SETFD, FD_CLOEXEC);
    *slab = created;
    return DCD_OK;
}

dcd_code gpu_slab_adopt(memory_kind kind, int fd, uint64_t size, slab_mapping *slab,
                        dcd_error *error) {
    TRY(check_slab(kind, size, error));
    if (kind == MEMORY_DEVICE && size > gpu.info.memory_bytes)
        return fail(error, DCD_BAD_ARGUMENT,
                    "a descriptor cannot have %" PRIu64 " bytes: the GPU has %" PRIu64, size,
                    gpu.info.memory_bytes);
    slab_mapping adopted = {.fd = fd, .kind = kind, .size = size};
    TRY(kind == MEMORY_HOST ? map_host(&adopted, gpu_check_foreign, error)
                            : adopt_device(&adopted, error));
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    *slab = adopted;
    return DCD_OK;
}

/* The runtime's calls fail once the device is lost; the descriptor is released even then. */
void gpu_slab_destroy(slab_mapping *slab) {
    gpu_enter(NULL);
    if (slab->kind == MEMORY_HOST) {
        vendor_runtime.host_unpin(slab->host);
        munmap(slab->host, slab->size);
    } else {
        vendor_runtime.unmap(slab->device, slab->size);
        vendor_runtime.address_free(slab->device, slab->size);
    }
    close(slab->fd);
    *slab = (slab_mapping){.fd = -1};
}

dcd_code gpu_ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base, uint64_t *size,
                      dcd_error *error) {
    TRY(gpu_enter(error));
    if (!gpu.info.ipc_imports)
        return fail(error, DCD_UNSUPPORTED, "%s cannot import IPC handles", gpu.info.name);
    char *opened = NULL, *start = NULL;
    uint64_t range = 0;
    TRY(gpu_check_foreign(vendor_runtime.ipc_open(handle, &opened), "opening an IPC handle",
                          error));
    const dcd_code code = gpu_check_foreign(vendor_runtime.address_range(opened, &start, &range),
                                            "sizing an IPC allocation", error);
    if (code != DCD_OK) {
        vendor_runtime.ipc_close(opened);
        return code;
    }
    *base = opened;
    *size = range - (uint64_t)(opened - start);
    return DCD_OK;
}

void gpu_ipc_close(char *base) {
    gpu_enter(NULL);
    vendor_runtime.ipc_close(base);
}
