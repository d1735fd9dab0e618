/* Moving tensors between a message, where they are dense, and the caller's memory. */
#ifndef DECODED_CLIENT_OUTPUTS_H
#define DECODED_CLIENT_OUTPUTS_H

#include "proto/wire/wire.h"

/* Where one part of a reply belongs. */
typedef struct output {
    uint32_t position;  /* of the call or the read within its request */
    const char *tensor; /* the argument's name; NULL for a read */
    bool optional;      /* an updated tensor, which comes back only if the op wrote it */
    void *data;
    dcd_layout layout;
} output;

typedef struct output_list {
    output *items;
    size_t count, capacity;
    uint64_t bytes;
} output_list;

dcd_code outputs_add(output_list *list, output item, dcd_error *error);
dcd_code outputs_add_read(output_list *list, uint32_t position, void *data, size_t size,
                          dcd_error *error);
dcd_code outputs_deliver(const output_list *list, const wire_value *reply, dcd_error *error);

/* Copies a strided tensor into dense bytes. */
void gather(char *dense, const char *strided, const dcd_layout *layout);

#endif
