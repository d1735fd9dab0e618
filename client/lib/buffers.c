/* Making and freeing buffers, and moving their bytes by message. */
#include "client/lib/descriptors.h"
#include "client/lib/driver.h"
#include "client/lib/request.h"

/* Pieces small enough to stay in the processor's cache, and enough of them in flight that both
 * sides keep busy. */
enum { PIECE_BYTES = 1 << 20, PIECES_IN_FLIGHT = 8 };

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

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

static dcd_code send_piece(dcd_client *client, const dcd_transfer *whole, size_t start, size_t size,
                           dcd_request **request, dcd_error *error) {
    TRY(request_begin(client, whole->read ? "read" : "write", request, error));
    wire_writer *message = &(*request)->message;
    wire_put_uint(message, "buffer", whole->buffer);
    wire_put_uint(message, "offset", whole->offset + start);
    if (whole->read) {
        wire_put_uint(message, "size", size);
        TRY(outputs_add_read(&(*request)->outputs, 0, (char *)whole->read + start, size, error));
    } else {
        wire_put_bytes(message, "data", (const char *)whole->write + start, size);
    }
    return request_send(*request, error);
}

static dcd_code finish_piece(dcd_client *client, dcd_request **request, dcd_error *error) {
    const dcd_code code = *request ? dcd_wait(*request, client->timeout_ms, error) : DCD_OK;
    dcd_request_free(*request);
    *request = NULL;
    return code;
}

/* The last piece goes first and alone, so that a range which leaves its buffer changes nothing. */
static dcd_code transfer(dcd_client *client, const dcd_transfer *whole, dcd_error *error) {
    TRY(client_check(client, error));
    if (whole->size > UINT64_MAX - whole->offset)
        return fail(error, DCD_BAD_ARGUMENT, "the offset and size leave any buffer");
    const client_limits limits = client_limits_now(client);
    const size_t room = largest_request(&limits) - ENVELOPE_BYTES;
    const size_t piece = smaller(PIECE_BYTES, smaller(room, limits.inline_bytes));
    const size_t last = whole->size ? (whole->size - 1) / piece : 0;

    dcd_request *flight[PIECES_IN_FLIGHT] = {0};
    dcd_code code =
        send_piece(client, whole, last * piece, whole->size - last * piece, &flight[0], error);
    for (size_t i = 0; code == DCD_OK && i < last + PIECES_IN_FLIGHT; i++) {
        dcd_request **slot = &flight[i % PIECES_IN_FLIGHT];
        code = finish_piece(client, slot, error);
        if (code == DCD_OK && i < last)
            code = send_piece(client, whole, i * piece, piece, slot, error);
    }
    for (int i = 0; i < PIECES_IN_FLIGHT; i++) dcd_request_free(flight[i]);
    return code;
}

dcd_code dcd_write(dcd_client *client, dcd_buffer buffer, uint64_t offset, const void *data,
                   size_t size, dcd_error *error) {
    if (size > 0) REQUIRE(data);
    return transfer(client, &(dcd_transfer){buffer, offset, size, .write = data ? data : ""},
                    error);
}

dcd_code dcd_read(dcd_client *client, dcd_buffer buffer, uint64_t offset, void *data, size_t size,
                  dcd_error *error) {
    char nothing;
    if (size > 0) REQUIRE(data);
    return transfer(client, &(dcd_transfer){buffer, offset, size, .read = data ? data : &nothing},
                    error);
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
