#include "client/checkpoint/upload.h"

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SENDERS = 4, CHUNK_BYTES = 16 << 20, CHUNK_EXTENTS = 4096, HELD_BYTES = 4 << 20 };

/* Bytes of a tensor, or without one, of its chunk's `held`. */
typedef struct extent {
    const stored_tensor *tensor;
    uint64_t start;
    size_t size;
} extent;

/* It belongs to its thread while it is `busy`, and otherwise to the caller. */
typedef struct chunk {
    upload *stream;
    pthread_t sender;
    sem_t full; /* with a size of 0, the sender ends */
    atomic_bool busy;
    dcd_error failure;
    dcd_buffer buffer;
    uint64_t offset;
    size_t size, count, held_size;
    extent *next; /* to be sent */
    extent extents[CHUNK_EXTENTS];
    uint8_t held[HELD_BYTES];
} chunk;

struct upload {
    dcd_client *client;
    dcd_observer observer;
    uint64_t done, total;
    sem_t idle; /* counts the chunks that are neither busy nor being filled */
    chunk *filling;
    int senders;
    chunk chunks[SENDERS];
};

static void take_turn(sem_t *turn) { TEMP_FAILURE_RETRY(sem_wait(turn)); }

static size_t smaller(uint64_t a, size_t b) { return a < b ? (size_t)a : b; }

static dcd_code read_extents(void *context, uint64_t at, void *piece, size_t size,
                             dcd_error *error) {
    (void)at; /* pieces come in order */
    chunk *work = context;
    for (uint8_t *out = piece, *end = out + size; out < end;) {
        extent *from = work->next;
        const size_t count = smaller(from->size, (size_t)(end - out));
        if (from->tensor)
            TRY(safetensors_read(from->tensor, from->start, out, count, error));
        else
            memcpy(out, work->held + from->start, count);
        out += count;
        from->start += count;
        from->size -= count;
        if (from->size == 0) work->next++;
    }
    return DCD_OK;
}

static void *send_chunks(void *argument) {
    chunk *work = argument;
    for (take_turn(&work->full); work->size > 0; take_turn(&work->full)) {
        work->next = work->extents;
        work->failure.code = dcd_write_with(work->stream->client, work->buffer, work->offset,
                                            work->size, read_extents, work, &work->failure);
        work->size = work->count = work->held_size = 0;
        work->busy = false;
        sem_post(&work->stream->idle);
    }
    return NULL;
}

dcd_code upload_open(dcd_client *client, const dcd_observer *observer, uint64_t total,
                     upload **opened, dcd_error *error) {
    upload *stream = calloc(1, sizeof *stream);
    if (!stream) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    stream->client = client;
    stream->observer = *observer;
    stream->total = total;
    stream->filling = stream->chunks;
    sem_init(&stream->idle, 0, SENDERS - 1);
    sigset_t all, before; /* the caller's signals are not for these threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (chunk *each = stream->chunks; stream->senders < SENDERS; each++, stream->senders++) {
        each->stream = stream;
        sem_init(&each->full, 0, 0);
        if (pthread_create(&each->sender, NULL, send_chunks, each) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (stream->senders == SENDERS) {
        *opened = stream;
        return DCD_OK;
    }
    upload_close(stream, DCD_OUT_OF_MEMORY, error);
    return fail(error, DCD_OUT_OF_MEMORY, "cannot start a thread");
}

static dcd_code report(const chunk *work, dcd_error *error) {
    if (error && work->failure.code != DCD_OK) *error = work->failure;
    return work->failure.code;
}

dcd_code upload_count(upload *stream, uint64_t bytes, dcd_error *error) {
    const dcd_observer *observer = &stream->observer;
    stream->done += bytes;
    if (observer->progress && observer->progress(stream->done, stream->total, observer->context))
        return fail(error, DCD_IO, "the caller abandoned the load");
    return DCD_OK;
}

static dcd_code flush(upload *stream, dcd_error *error) {
    chunk *filled = stream->filling, *next = stream->chunks;
    const size_t size = filled->size;
    if (size == 0) return DCD_OK;
    filled->busy = true;
    sem_post(&filled->full);
    take_turn(&stream->idle);
    while (next->busy) next++;
    next->buffer = filled->buffer;
    next->offset = filled->offset + size;
    stream->filling = next;
    TRY(report(next, error));
    return upload_count(stream, size, error);
}

dcd_code upload_close(upload *stream, dcd_code code, dcd_error *error) {
    if (code == DCD_OK) code = flush(stream, error);
    stream->filling->size = 0;
    for (chunk *each = stream->chunks; each < stream->chunks + stream->senders; each++) {
        sem_post(&each->full);
        pthread_join(each->sender, NULL);
        sem_destroy(&each->full);
        if (code == DCD_OK) code = report(each, error);
    }
    sem_destroy(&stream->idle);
    free(stream);
    return code;
}

dcd_code upload_seek(upload *stream, dcd_buffer buffer, uint64_t offset, dcd_error *error) {
    TRY(flush(stream, error));
    stream->filling->buffer = buffer;
    stream->filling->offset = offset;
    return DCD_OK;
}

/* Appends as much of `wanted` as the chunk has room for, and cuts it to that. */
static dcd_code append(upload *stream, extent *wanted, dcd_error *error) {
    chunk *work = stream->filling;
    if (work->size == CHUNK_BYTES || work->count == CHUNK_EXTENTS || work->held_size == HELD_BYTES)
        TRY(flush(stream, error));
    work = stream->filling;
    wanted->size = smaller(wanted->size, CHUNK_BYTES - work->size);
    if (!wanted->tensor) {
        wanted->size = smaller(wanted->size, HELD_BYTES - work->held_size);
        wanted->start = work->held_size;
        work->held_size += wanted->size;
    }
    work->extents[work->count++] = *wanted;
    work->size += wanted->size;
    return DCD_OK;
}

dcd_code upload_bytes(upload *stream, const void *data, size_t size, dcd_error *error) {
    for (size_t done = 0; done < size;) {
        extent piece = {.size = size - done};
        TRY(append(stream, &piece, error));
        memcpy(stream->filling->held + piece.start, (const uint8_t *)data + done, piece.size);
        done += piece.size;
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
    const bool examined = nans && nans->bits;
    for (size_t done = 0; done < size;) {
        extent piece = {examined ? NULL : tensor, start + done, size - done};
        TRY(append(stream, &piece, error));
        if (examined) {
            uint8_t *bytes = stream->filling->held + piece.start;
            TRY(safetensors_read(tensor, start + done, bytes, piece.size, error));
            count_nans(nans, bytes, piece.size, start + done);
        }
        done += piece.size;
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
