#include "client/lib/descriptors.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

enum { RETRY_MS = 20 };

dcd_code require_feature(dcd_client *client, const char *feature, dcd_error *error) {
    TRY(client_check(client, error));
    if (dcd_has_feature(client, feature)) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "the daemon at %s does not offer %s%s", client->url.text,
                feature, ipc_path(client->url.text) ? "" : ", which need an ipc:// URL");
}

void descriptors_begin(dcd_client *client, const char *type, descriptor_exchange *exchange) {
    exchange->reply = (wire_message){0};
    for (int i = 0; i < MAX_PASSED_FDS; i++) exchange->fds[i] = -1;
    wire_begin(&exchange->message);
    wire_put_text(&exchange->message, "type", type);
    wire_put_bytes(&exchange->message, "token", client->token, client->token_size);
}

void descriptors_end(descriptor_exchange *exchange) {
    wire_discard(&exchange->message);
    wire_release(&exchange->reply);
    for (int i = 0; i < MAX_PASSED_FDS; i++) close_fd(&exchange->fds[i]);
}

static void set_timeouts(int socket, int timeout_ms) {
    if (timeout_ms < 0) return;
    const struct timeval limit = {timeout_ms / 1000, timeout_ms % 1000 * 1000L};
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

static dcd_code talk(int socket, const struct sockaddr_un *address, descriptor_exchange *exchange,
                     int fd, dcd_error *error) {
    const msgpack_sbuffer *question = &exchange->message.buffer;
    ssize_t size = connect(socket, (const struct sockaddr *)address, sizeof *address);
    if (size == 0) size = send_with_fds(socket, question->data, question->size, &fd, fd >= 0);
    if (size > 0)
        size = receive_with_fds(socket, exchange->reply_bytes, sizeof exchange->reply_bytes,
                                exchange->fds);
    if (size > 0) return wire_parse(exchange->reply_bytes, (size_t)size, &exchange->reply, error);
    if (size == 0 || errno == ECONNREFUSED || errno == ECONNRESET || errno == ENOENT ||
        errno == EPIPE || errno == EINTR)
        return fail(error, DCD_DISCONNECTED, "no daemon answers at %s", address->sun_path);
    if (errno == EAGAIN)
        return fail(error, DCD_TIMEOUT, "no reply in time from %s", address->sun_path);
    return fail_errno(error, "%s", address->sun_path);
}

dcd_code descriptors_ask(dcd_client *client, descriptor_exchange *exchange, int fd, int expected,
                         dcd_error *error) {
    struct sockaddr_un address;
    TRY(unix_address(client->url.text, DESCRIPTOR_SUFFIX, &address, error));
    TRY(wire_finish(&exchange->message, error));
    const uint64_t give_up_at = deadline_after(client->reconnect_ms);
    for (;;) { /* the socket is away while the engine restarts */
        const int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        if (connection < 0) return fail_errno(error, "cannot open a socket");
        set_timeouts(connection, client->timeout_ms);
        const dcd_code code = talk(connection, &address, exchange, fd, error);
        close(connection);
        if (code == DCD_OK) break;
        if (code != DCD_DISCONNECTED || now_ns() >= give_up_at) return code;
        sleep_ms(RETRY_MS);
    }
    TRY(wire_get_outcome(&exchange->reply.root, error));
    if (expected > 0 && exchange->fds[expected - 1] < 0)
        return fail(error, DCD_BAD_MESSAGE, "the daemon's reply lacks a descriptor");
    return DCD_OK;
}

dcd_code map_shared(int fd, size_t size, bool writable, void **address, dcd_error *error) {
    void *mapped = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (mapped == MAP_FAILED) return fail_errno(error, "cannot map %zu bytes", size);
    madvise(mapped, size, MADV_DONTFORK);
    *address = mapped;
    return DCD_OK;
}
