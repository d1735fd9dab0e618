/* Making, importing and freeing buffers. */
#include "client/lib/descriptors.h"
#include "client/lib/driver.h"
#include "client/lib/mapping.h"
#include "client/lib/request.h"

dcd_code dcd_alloc(dcd_client *client, dcd_memory memory, uint64_t size, dcd_buffer *buffer,
                   dcd_error *error) {
    static const char *const names[] = {[DCD_MEMORY_DEVICE] = "device",
                                        [DCD_MEMORY_HOST] = "host",
                                        [DCD_MEMORY_WEIGHTS] = "weights",
                                        [DCD_MEMORY_MAPPABLE_WEIGHTS] = "mappable_weights"};
    REQUIRE(buffer);
    if ((size_t)memory >= COUNT_OF(names))
        return fail(error, DCD_BAD_ARGUMENT, "%d is not a kind of memory", (int)memory);
    dcd_request *request;
    TRY(request_begin(client, "alloc", &request, error));
    wire_put_uint(&request->message, "size", size);
    wire_put_text(&request->message, "memory", names[memory]);
    return request_complete_for(request, "buffer", buffer, error);
}

dcd_code dcd_free(dcd_client *client, dcd_buffer buffer, dcd_error *error) {
    dcd_request *request;
    TRY(request_begin(client, "free", &request, error));
    wire_put_uint(&request->message, "buffer", buffer);
    const dcd_code code = request_complete(request, error);
    if (code == DCD_OK || code == DCD_BAD_HANDLE || code == DCD_EXPIRED)
        mapping_forget(client, buffer);
    return code;
}

static dcd_code complete_import(dcd_request *request, uint64_t offset, uint64_t size,
                                dcd_buffer *buffer, dcd_error *error) {
    wire_put_uint(&request->message, "offset", offset);
    if (size) wire_put_uint(&request->message, "size", size);
    return request_complete_for(request, "buffer", buffer, error);
}

dcd_code dcd_import_ipc(dcd_client *client, const void *ipc_handle, uint64_t offset, uint64_t size,
                        dcd_buffer *buffer, dcd_error *error) {
    REQUIRE(ipc_handle);
    REQUIRE(buffer);
    dcd_request *request;
    TRY(request_begin(client, "import", &request, error));
    wire_put_bytes(&request->message, "ipc_handle", ipc_handle, DCD_IPC_HANDLE_BYTES);
    return complete_import(request, offset, size, buffer, error);
}

dcd_code dcd_import_pointer(dcd_client *client, const void *device_pointer, uint64_t size,
                            dcd_buffer *buffer, dcd_error *error) {
    const gpu_driver *driver = NULL;
    const char *uuid;
    char handle[DCD_IPC_HANDLE_BYTES];
    uint64_t offset;
    TRY(require_feature(client, "ipc_imports", error));
    TRY(driver_for(client, &driver, &uuid, error));
    TRY(driver->ipc_handle(uuid, device_pointer, size, handle, &offset, error));
    return dcd_import_ipc(client, handle, offset, size, buffer, error);
}

static dcd_code deposit(dcd_client *client, dcd_descriptor_kind kind, int fd, uint64_t size,
                        uint64_t *ticket, dcd_error *error) {
    descriptor_exchange exchange;
    descriptors_begin(client, "deposit", &exchange);
    wire_put_uint(&exchange.message, "size", size);
    wire_put_text(&exchange.message, "kind", kind == DCD_DESCRIPTOR_MEMFD ? "memfd" : "device");
    dcd_code code = descriptors_ask(client, &exchange, fd, 0, error);
    if (code == DCD_OK)
        code = wire_get_uint(&exchange.reply.root, "descriptor", WIRE_REQUIRED, ticket, error);
    descriptors_end(&exchange);
    return code;
}

dcd_code dcd_import_fd(dcd_client *client, dcd_descriptor_kind kind, int fd, uint64_t fd_size,
                       uint64_t offset, uint64_t size, dcd_buffer *buffer, dcd_error *error) {
    REQUIRE(buffer);
    if (fd < 0 || (unsigned)kind > DCD_DESCRIPTOR_DEVICE)
        return fail(error, DCD_BAD_ARGUMENT, "got descriptor %d of kind %d", fd, (int)kind);
    TRY(require_feature(client, "descriptor_imports", error));
    dcd_code code = DCD_BAD_HANDLE;
    for (int i = 0; i < TWO_PART_ATTEMPTS && code == DCD_BAD_HANDLE; i++) {
        uint64_t ticket = 0;
        dcd_request *request;
        TRY(deposit(client, kind, fd, fd_size, &ticket, error));
        TRY(request_begin(client, "import", &request, error));
        wire_put_uint(&request->message, "descriptor", ticket);
        code = complete_import(request, offset, size, buffer, error);
    }
    return code;
}
