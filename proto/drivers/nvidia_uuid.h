/* An NVIDIA GPU's UUID, as nvidia-smi writes it. */
#ifndef DECODED_PROTO_DRIVERS_NVIDIA_UUID_H
#define DECODED_PROTO_DRIVERS_NVIDIA_UUID_H

#include <stdbool.h>
#include <stdio.h>

enum { NVIDIA_UUID_BYTES = 16 };

/* `size` is at least 41. */
static inline void nvidia_uuid_text(const char bytes[NVIDIA_UUID_BYTES], char *text, size_t size) {
    size_t length = (size_t)snprintf(text, size, "GPU");
    for (int i = 0; i < NVIDIA_UUID_BYTES; i++) {
        const bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        length += (size_t)snprintf(text + length, size - length, "%s%02x", starts_group ? "-" : "",
                                   (unsigned char)bytes[i]);
    }
}

#endif
