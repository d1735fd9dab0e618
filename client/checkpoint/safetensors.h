/* The safetensors format: 8 bytes of header length, a JSON header, and the tensors' bytes.
 *
 * Files are untrusted. A header is accepted only if its tensors fill the rest of the file exactly,
 * so every range that comes out lies within the file. Data is read piece by piece, never mapped: a
 * file that shrinks gives an error and not a signal. */
#ifndef DECODED_CHECKPOINT_SAFETENSORS_H
#define DECODED_CHECKPOINT_SAFETENSORS_H

#include "proto/error.h"

#include <decoded/checkpoint.h>
#include <jansson.h>

/* How a file begins that Git has not fetched. */
#define LFS_POINTER "version "
#define LFS_ADVICE "this looks like a Git LFS pointer; run 'git lfs pull' to get the file"

typedef struct safetensors safetensors;

typedef struct stored_tensor {
    char *name;
    dcd_layout layout; /* dense; the last axis of F4 and F6 counts bytes */
    uint64_t offset, size;
    const safetensors *file;
    const char *flaw; /* why a checkpoint cannot vouch for it, or NULL; see files.h */
} stored_tensor;

/* Its tensors point back at it, so it may not be moved. */
struct safetensors {
    stored_tensor *tensors; /* in the order of their bytes */
    size_t count;
    json_t *metadata; /* an object of strings, or NULL */
    char *path;
    int fd;
    /* In place of a file, for tensors that the caller holds. Their `offset` is their index. */
    dcd_part_reader *read;
    void *context;
};

/* `bytes` is the start of a file of `file_size` bytes, at least up to the end of its header. Safe
 * on any bytes. Close the result, whatever the code. */
dcd_code safetensors_parse(const void *bytes, size_t size, uint64_t file_size, safetensors *file,
                           dcd_error *error);
dcd_code safetensors_open(const char *path, safetensors *file, dcd_error *error);
void safetensors_close(safetensors *file);

dcd_code safetensors_read(const stored_tensor *tensor, uint64_t start, void *data, size_t size,
                          dcd_error *error);

/* Writes the start of a file whose tensors' bytes then follow in this order. Uses only each one's
 * name and layout. */
dcd_code safetensors_write_header(FILE *stream, const stored_tensor *tensors, size_t count,
                                  dcd_error *error);

#endif
