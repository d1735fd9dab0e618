/* Finding and opening the files of a checkpoint, and its tensors by name. */
#ifndef DECODED_CHECKPOINT_FILES_H
#define DECODED_CHECKPOINT_FILES_H

#include "client/checkpoint/quantization.h"
#include "client/checkpoint/safetensors.h"

typedef struct checkpoint {
    arena memory;
    const char *folder;
    json_t *config; /* config.json, or NULL */
    quantization quantization;
    safetensors *files;
    size_t file_count;
    /* Sorted by name. Where the index and the shards disagree about a tensor, it has a `flaw`; and
     * no `file`, unless the index gives it to a file that was opened. */
    stored_tensor *tensors;
    size_t count;
} checkpoint;

/* `path` is a safetensors file, an index, or a folder. Close the result, whatever the code. */
dcd_code checkpoint_open(const char *path, checkpoint *opened, dcd_error *error);
/* The same for a folder's configuration, without its tensors. */
dcd_code checkpoint_open_config(const char *folder, checkpoint *opened, dcd_error *error);
/* Goes on from there to the tensors. */
dcd_code checkpoint_open_tensors(checkpoint *opened, dcd_error *error);
void checkpoint_close(checkpoint *opened);

/* A JSON object as Python or an editor on Windows writes it. It changes `text`. */
dcd_code checkpoint_parse_json(char *text, const char *source, json_t **object, dcd_error *error);
/* Reads such an object from the checkpoint's folder. Gives NULL if there is no such file. */
dcd_code checkpoint_read_json(checkpoint *opened, const char *name, json_t **object,
                              dcd_error *error);

/* For a checkpoint that was put together in memory. */
void checkpoint_sort(checkpoint *opened);
/* The position of the first tensor whose name does not sort before `name`. */
size_t checkpoint_seek(const checkpoint *opened, const char *name);
const stored_tensor *checkpoint_find(const checkpoint *opened, const char *name);

#endif
