#include "daemon/keeper/link.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct frame_header {
    uint32_t kind, size;
    uint64_t key;
} frame_header;

static bool send_all(int socket, const char *data, size_t size) {
    for (size_t at = 0; at < size;) {
        const ssize_t sent = send_with_fds(socket, data + at, size - at, NULL, 0);
        if (sent <= 0) return false;
        at += (size_t)sent;
    }
    return true;
}

bool frame_send(int socket, const frame *message) {
    const frame_header header = {message->kind, message->size, message->key};
    const int count = (message->fds[0] >= 0) + (message->fds[1] >= 0);
    return send_with_fds(socket, &header, sizeof header, message->fds, count) == sizeof header &&
           send_all(socket, message->data, message->size);
}

bool batch_flush(frame_batch *batch) {
    const size_t size = batch->size;
    batch->size = 0;
    return send_all(batch->socket, batch->bytes, size);
}

bool batch_add(frame_batch *batch, const frame *message) {
    const frame_header header = {message->kind, message->size, message->key};
    if (message->fds[0] >= 0 || sizeof header + message->size > sizeof batch->bytes - batch->size)
        return batch_flush(batch) && frame_send(batch->socket, message);
    char *body = mempcpy(batch->bytes + batch->size, &header, sizeof header);
    if (message->size) memcpy(body, message->data, message->size);
    batch->size += sizeof header + message->size;
    return true;
}

static bool receive_all(int socket, char *data, size_t size) {
    for (size_t at = 0; at < size;) {
        const ssize_t got = TEMP_FAILURE_RETRY(recv(socket, data + at, size - at, 0));
        if (got <= 0) return false;
        at += (size_t)got;
    }
    return true;
}

bool frame_receive(int socket, frame *message) {
    frame_header header;
    *message = bare_frame(FRAME_BEAT, 0);
    const ssize_t got = receive_with_fds(socket, &header, sizeof header, message->fds);
    bool whole = got > 0 && receive_all(socket, (char *)&header + got, sizeof header - (size_t)got);
    if (whole) {
        message->kind = (frame_kind)header.kind;
        message->key = header.key;
        message->size = header.size;
        message->data = header.size ? malloc(header.size) : NULL;
        whole = !header.size || (message->data && receive_all(socket, message->data, header.size));
    }
    if (!whole) frame_release(message);
    return whole;
}

void frame_release(frame *message) {
    free(message->data);
    message->data = NULL;
    message->size = 0;
    for (int i = 0; i < MAX_PASSED_FDS; i++) close_fd(&message->fds[i]);
}
