/* dcd_write and dcd_read. A transfer goes in pieces, several at a time so that both sides keep
 * busy. A large one of a local client passes through a window: pinned memory that it shares with
 * the daemon. Any other travels in the messages. */
#include "client/lib/request.h"

#include <stdlib.h>
#include <unistd.h>

/* Pieces are small enough to stay in the processor's cache. */
enum {
    MESSAGE_PIECE_BYTES = 1 << 20,
    MESSAGE_PIECES = 8,
    WINDOW_PIECE_BYTES = 2 << 20,
    WINDOW_PIECES = 4,
    LEAST_WINDOW_USE = 256 << 10,
    PIECE_UNIT = 4096,
};

typedef struct piece {
    dcd_request *request; /* NULL unless it is on its way */
    uint64_t at;
    size_t size;
} piece;

typedef struct transfer {
    dcd_client *client;
    dcd_buffer buffer;
    uint64_t offset, size;
    char *read; /* one of these three is set */
    const char *write;
    dcd_filler *fill;
    void *context;

    transfer_window *window; /* NULL to use messages */
    char *filled;            /* for `fill`, without a window */
    size_t piece_bytes;
    piece pieces[MESSAGE_PIECES];
    bool unanswered; /* a piece was given up on, and may still run */
} transfer;

static size_t smaller(uint64_t a, size_t b) { return a < b ? (size_t)a : b; }

/* A container may have been given the request socket alone. */
static bool can_map(dcd_client *client) {
    struct sockaddr_un address;
    return dcd_has_feature(client, "descriptors") &&
           unix_address(client->url.text, DESCRIPTOR_SUFFIX, &address, NULL) == DCD_OK &&
           access(address.sun_path, W_OK) == 0;
}

static dcd_code open_window(dcd_client *client, transfer_window *window, dcd_error *error) {
    if (!window->buffer) {
        dcd_request *request;
        TRY(request_begin(client, "alloc", &request, error));
        wire_put_uint(&request->message, "size", WINDOW_PIECES * WINDOW_PIECE_BYTES);
        wire_put_text(&request->message, "memory", "transfer");
        TRY(request_complete_for(request, "buffer", &window->buffer, error));
    }
    return window->address ? DCD_OK
                           : dcd_map(client, window->buffer, &window->address, NULL, error);
}

static bool is_no_answer(dcd_code code) {
    return code == DCD_TIMEOUT || code == DCD_DISCONNECTED || code == DCD_BUSY;
}

/* Leaves the transfer without one if all are taken, or there is no memory for another. */
static dcd_code take_window(transfer *t, dcd_error *error) {
    transfer_window *window = t->client->windows, *end = window + TRANSFER_WINDOWS;
    while (window < end && atomic_exchange(&window->taken, true)) window++;
    if (window == end) return DCD_OK;
    const dcd_code code = window->address || can_map(t->client)
                              ? open_window(t->client, window, error)
                              : DCD_UNSUPPORTED;
    if (code == DCD_OK)
        t->window = window;
    else
        window->taken = false;
    return is_no_answer(code) ? code : DCD_OK;
}

static size_t window_offset(const transfer *t, const piece *p) {
    return (size_t)(p - t->pieces) * WINDOW_PIECE_BYTES;
}

/* Where the piece's bytes are, on their way to the daemon or from it. */
static char *room_of(const transfer *t, const piece *p) {
    return t->window ? (char *)t->window->address + window_offset(t, p) : t->filled;
}

static dcd_code send_piece(transfer *t, piece *p, dcd_error *error) {
    if (t->fill && p->size) TRY(t->fill(t->context, p->at, room_of(t, p), p->size, error));
    if (t->write && t->window) memcpy(room_of(t, p), t->write + p->at, p->size);
    dcd_request *request;
    TRY(request_begin(t->client, t->read ? "read" : "write", &request, error));
    wire_writer *message = &request->message;
    wire_put_uint(message, "buffer", t->buffer);
    wire_put_uint(message, "offset", t->offset + p->at);
    if (t->read || t->window) wire_put_uint(message, "size", p->size);
    dcd_code code = DCD_OK;
    if (t->window) {
        wire_put_uint(message, "via", t->window->buffer);
        wire_put_uint(message, "via_offset", window_offset(t, p));
    } else if (t->read) {
        code = outputs_add_read(&request->outputs, 0, t->read + p->at, p->size, error);
    } else {
        wire_put_bytes(message, "data", t->write ? t->write + p->at : t->filled, p->size);
    }
    if (code == DCD_OK) code = request_send(request, error);
    if (code == DCD_OK)
        p->request = request;
    else
        dcd_request_free(request);
    return code;
}

static dcd_code finish_piece(transfer *t, piece *p, dcd_error *error) {
    if (!p->request) return DCD_OK;
    const dcd_code code = dcd_wait(p->request, t->unanswered ? 0 : t->client->timeout_ms, error);
    dcd_request_free(p->request);
    p->request = NULL;
    t->unanswered |= is_no_answer(code);
    if (code == DCD_OK && t->read && t->window) memcpy(t->read + p->at, room_of(t, p), p->size);
    return code;
}

static dcd_code move_pieces(transfer *t, dcd_error *error) {
    const uint64_t count = t->size ? (t->size - 1) / t->piece_bytes + 1 : 1;
    const size_t depth = t->window ? WINDOW_PIECES : MESSAGE_PIECES;
    if (count > 1) { /* no bytes at its end, so that a range which leaves its buffer moves none */
        t->pieces[0] = (piece){.at = t->size};
        TRY(send_piece(t, t->pieces, error));
    }
    for (uint64_t i = 0; i < count + depth; i++) {
        piece *p = &t->pieces[i % depth];
        TRY(finish_piece(t, p, error));
        if (i >= count) continue;
        p->at = i * t->piece_bytes;
        p->size = smaller(t->size - p->at, t->piece_bytes);
        TRY(send_piece(t, p, error));
    }
    return DCD_OK;
}

static dcd_code choose_way(transfer *t, dcd_error *error) {
    if (t->size >= LEAST_WINDOW_USE) TRY(take_window(t, error));
    t->piece_bytes = WINDOW_PIECE_BYTES;
    if (t->window) return DCD_OK;
    const client_limits limits = client_limits_now(t->client);
    const size_t room = smaller(largest_request(&limits) - ENVELOPE_BYTES, limits.inline_bytes);
    t->piece_bytes = smaller(room, MESSAGE_PIECE_BYTES);
    if (t->piece_bytes > PIECE_UNIT) t->piece_bytes -= t->piece_bytes % PIECE_UNIT;
    if (!t->fill) return DCD_OK;
    t->filled = malloc(smaller(t->size, t->piece_bytes) + 1);
    return t->filled ? DCD_OK : fail_no_memory(error);
}

static dcd_code run_transfer(transfer *t, dcd_error *error) {
    TRY(client_check(t->client, error));
    if (t->size > UINT64_MAX - t->offset)
        return fail(error, DCD_BAD_ARGUMENT, "the offset and size leave any buffer");
    dcd_error cause = {0};
    dcd_code code = choose_way(t, &cause);
    if (code == DCD_OK) code = move_pieces(t, &cause);
    for (piece *p = t->pieces; p < t->pieces + MESSAGE_PIECES; p++) finish_piece(t, p, NULL);
    /* A piece that may still run keeps its window for good. */
    if (t->window && !t->unanswered) t->window->taken = false;
    free(t->filled);
    if (code != DCD_OK && error) *error = cause;
    return code;
}

dcd_code dcd_write(dcd_client *client, dcd_buffer buffer, uint64_t offset, const void *data,
                   size_t size, dcd_error *error) {
    if (size > 0) REQUIRE(data);
    return run_transfer(&(transfer){client, buffer, offset, size, .write = data ? data : ""},
                        error);
}

dcd_code dcd_write_with(dcd_client *client, dcd_buffer buffer, uint64_t offset, uint64_t size,
                        dcd_filler *fill, void *context, dcd_error *error) {
    REQUIRE(fill);
    return run_transfer(&(transfer){client, buffer, offset, size, .fill = fill, .context = context},
                        error);
}

dcd_code dcd_read(dcd_client *client, dcd_buffer buffer, uint64_t offset, void *data, size_t size,
                  dcd_error *error) {
    char nothing;
    if (size > 0) REQUIRE(data);
    return run_transfer(&(transfer){client, buffer, offset, size, .read = data ? data : &nothing},
                        error);
}
