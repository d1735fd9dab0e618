/* The safetensors reader. An input is a whole file, and the tensors of one that is accepted must
 * fill it exactly. */
#include "client/checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

#include <string.h>

static void check_ranges(const safetensors *file, const uint8_t *data, size_t size) {
    uint64_t header;
    memcpy(&header, data, sizeof header);
    uint64_t end = sizeof header + header;
    for (size_t i = 0; i < file->count; i++) {
        const stored_tensor *t = &file->tensors[i];
        INSIST(t->offset == end && t->size <= size - end);
        INSIST(dcd_layout_span(&t->layout) == (int64_t)t->size);
        end += t->size;
    }
    INSIST(end == size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    safetensors file;
    dcd_error error = {0};
    if (safetensors_parse(data, size, size, &file, &error) == DCD_OK)
        check_ranges(&file, data, size);
    else
        INSIST(error.message[0]);
    safetensors_close(&file);
    return 0;
}
