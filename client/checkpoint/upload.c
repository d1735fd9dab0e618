#include "client/checkpoint/upload.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHUNK_BYTES = 16 << 20 };

typedef struct chunk {
    dcd_buffer buffer;
    uint64_t offset;
    size_t size; /* 0 tells the sender to end */
    uint8_t *bytes;
} chunk;

struct upload {
    dcd_client *client;
    dcd_observer observer;
    uint64_t done, total;
    chunk filling, sending;
    pthread_t sender;
    sem_t full, empty; /* pass `sending` and `failure` to the sender, and back */
    dcd_error failure;
};

static void take_turn(sem_t *turn) { TEMP_FAILURE_RETRY(sem_wait(turn)); }

static void *send_chunks(void *argument) {
    upload *stream = argument;
    const chunk *next = &stream->sending;
    for (take_turn(&stream->full); next->size > 0; take_turn(&stream->full)) {
        dcd_error failure;
        if (dcd_write(stream->client, next->buffer, next->offset, next->bytes, next->size,
                      &failure) != DCD_OK)
            stream->failure = failure;
        sem_post(&stream->empty);
    }
    return NULL;
}

dcd_code upload_open(dcd_client *client, const dcd_observer *observer, uint64_t total,
                     upload **opened, dcd_error *error) {
    upload *stream = malloc(sizeof *stream + 2 * (size_t)CHUNK_BYTES);
    if (!stream) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    *stream = (upload){.client = client, .observer = *observer, .total = total};
    stream->filling.bytes = (uint8_t *)(stream + 1);
    stream->sending.bytes = stream->filling.bytes + CHUNK_BYTES;
    sem_init(&stream->full, 0, 0);
    sem_init(&stream->empty, 0, 1);
    sigset_t all, before; /* the caller's signals are not for this thread */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int status = pthread_create(&stream->sender, NULL, send_chunks, stream);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status != 0) {
        free(stream);
        return fail(error, DCD_OUT_OF_MEMORY, "cannot start a thread");
    }
    *opened = stream;
    return DCD_OK;
}

static dcd_code report(const upload *stream, dcd_error *error) {
    if (error && stream->failure.code != DCD_OK) *error = stream->failure;
    return stream->failure.code;
}

dcd_code upload_count(upload *stream, uint64_t bytes, dcd_error *error) {
    const dcd_observer *observer = &stream->observer;
    stream->done += bytes;
    if (observer->progress && observer->progress(stream->done, stream->total, observer->context))
        return fail(error, DCD_IO, "the caller abandoned the load");
    return DCD_OK;
}

static dcd_code flush(upload *stream, dcd_error *error) {
    const chunk filled = stream->filling;
    if (filled.size == 0) return DCD_OK;
    take_turn(&stream->empty);
    const dcd_code code = report(stream, error);
    if (code != DCD_OK) {
        sem_post(&stream->empty);
        return code;
    }
    stream->filling = (chunk){filled.buffer, filled.offset + filled.size, 0, stream->sending.bytes};
    stream->sending = filled;
    sem_post(&stream->full);
    return upload_count(stream, filled.size, error);
}

dcd_code upload_close(upload *stream, dcd_code code, dcd_error *error) {
    if (code == DCD_OK) code = flush(stream, error);
    take_turn(&stream->empty);
    if (code == DCD_OK) code = report(stream, error);
    stream->sending.size = 0;
    sem_post(&stream->full);
    pthread_join(stream->sender, NULL);
    sem_destroy(&stream->full);
    sem_destroy(&stream->empty);
    free(stream);
    return code;
}

dcd_code upload_seek(upload *stream, dcd_buffer buffer, uint64_t offset, dcd_error *error) {
    TRY(flush(stream, error));
    stream->filling.buffer = buffer;
    stream->filling.offset = offset;
    return DCD_OK;
}

/* Takes up to `*size` bytes of the chunk, for the caller to fill. */
static dcd_code claim(upload *stream, size_t *size, uint8_t **bytes, dcd_error *error) {
    chunk *filling = &stream->filling;
    if (filling->size == CHUNK_BYTES) TRY(flush(stream, error));
    if (*size > CHUNK_BYTES - filling->size) *size = CHUNK_BYTES - filling->size;
    *bytes = filling->bytes + filling->size;
    filling->size += *size;
    return DCD_OK;
}

dcd_code upload_bytes(upload *stream, const void *data, size_t size, dcd_error *error) {
    for (size_t done = 0, piece; (piece = size - done) > 0; done += piece) {
        uint8_t *bytes = NULL;
        TRY(claim(stream, &piece, &bytes, error));
        memcpy(bytes, (const uint8_t *)data + done, piece);
    }
    return DCD_OK;
}

/* memchr looks at many bytes at once, and a NaN has one of two codes. */
static void count_nans(nan_count *nans, const uint8_t *bytes, size_t size, uint64_t position) {
    if (!memchr(bytes, nans->bits, size) && !memchr(bytes, 0xFF, size)) return;
    for (size_t i = 0; i < size; i++)
        if ((bytes[i] & nans->bits) == nans->bits && nans->count++ == 0) nans->first = position + i;
}

dcd_code upload_stored(upload *stream, const stored_tensor *tensor, uint64_t start, uint64_t size,
                       nan_count *nans, dcd_error *error) {
    for (size_t done = 0, piece; (piece = size - done) > 0; done += piece) {
        uint8_t *bytes = NULL;
        TRY(claim(stream, &piece, &bytes, error));
        TRY(safetensors_read(tensor, start + done, bytes, piece, error));
        if (nans && nans->bits) count_nans(nans, bytes, piece, start + done);
    }
    return DCD_OK;
}

void observer_note(const dcd_observer *observer, const char *format, ...) {
    char text[2 * DCD_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (observer->note) observer->note(text, observer->context);
}
