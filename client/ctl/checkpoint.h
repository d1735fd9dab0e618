/* Finding and opening the files of a checkpoint. */
#ifndef DECODED_CTL_CHECKPOINT_H
#define DECODED_CTL_CHECKPOINT_H

#include "client/ctl/safetensors.h"

typedef struct checkpoint {
    safetensors *files;
    size_t count;
} checkpoint;

/* `path` is a safetensors file, an index, or a folder with one of either. Every tensor that an
 * index lists must be in the file that it names. Close the result, whatever the code. */
dcd_code checkpoint_open(const char *path, checkpoint *opened, dcd_error *error);
void checkpoint_close(checkpoint *opened);

#endif
