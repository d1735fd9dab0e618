/* Streams bytes into the daemon's buffers. The caller only lists what goes where, chunk by chunk.
 * A few threads each take a chunk, and read it from the files straight into the memory that the
 * device copies from. Small pieces share a chunk, so an expert's scalar costs no round trip.
 *
 * Allocate the buffers first: an allocation waits for every write before it. */
#ifndef DECODED_CHECKPOINT_UPLOAD_H
#define DECODED_CHECKPOINT_UPLOAD_H

#include "client/checkpoint/safetensors.h"

typedef struct upload upload;

/* `total` is for the observer's progress. */
dcd_code upload_open(dcd_client *client, const dcd_observer *observer, uint64_t total,
                     upload **opened, dcd_error *error);
/* Waits until all has arrived, and frees it. Gives `code` if that is a failure already. */
dcd_code upload_close(upload *stream, dcd_code code, dcd_error *error);

/* What follows goes to this place. */
dcd_code upload_seek(upload *stream, dcd_buffer buffer, uint64_t offset, dcd_error *error);
dcd_code upload_bytes(upload *stream, const void *data, size_t size, dcd_error *error);

/* Counts the bytes that have all of `bits` set, which is how a narrow float's NaN looks. */
typedef struct nan_count {
    uint8_t bits;
    uint64_t count, first;
} nan_count;

/* `size` bytes of the tensor, from `start`. `nans` may be NULL. */
dcd_code upload_stored(upload *stream, const stored_tensor *tensor, uint64_t start, uint64_t size,
                       nan_count *nans, dcd_error *error);
/* Counts as progress bytes that got there in another way. */
dcd_code upload_count(upload *stream, uint64_t bytes, dcd_error *error);

void observer_note(const dcd_observer *observer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#endif
