/* Tensors and calls as they travel. */
#ifndef DECODED_PROTO_WIRE_WIRE_CALL_H
#define DECODED_PROTO_WIRE_WIRE_CALL_H

#include "proto/ops/ops.h"
#include "proto/wire/wire.h"

typedef enum wire_place { WIRE_ABSENT, WIRE_BUFFER, WIRE_NAME, WIRE_INLINE } wire_place;

typedef struct wire_tensor {
    wire_place place;
    dcd_layout layout;       /* no dtype for a name, or for an inline output left to the daemon */
    uint64_t buffer, offset; /* WIRE_BUFFER */
    wire_bytes name;         /* WIRE_NAME */
    wire_bytes data;         /* WIRE_INLINE: dense; `data.data` is NULL for an output */
} wire_tensor;

typedef struct wire_call {
    op_id op;
    wire_tensor tensors[OP_MAX_TENSORS];
    double options[OP_MAX_OPTIONS];
} wire_call;

/* The layout that comes back is valid, and inline data has exactly its size. */
dcd_code wire_read_tensor(const wire_value *value, wire_tensor *tensor, dcd_error *error);
void wire_put_tensor(wire_writer *writer, const char *key, const wire_tensor *tensor);
/* The fields `dtype` and `shape`, and `strides` unless the layout is dense. */
void wire_put_layout(wire_writer *writer, const dcd_layout *layout);
dcd_code wire_read_layout(const wire_value *map, dcd_layout *layout, dcd_error *error);

/* The fields `op`, `tensors` and `options` of `map`; the caller sees to any others. */
dcd_code wire_read_call(const wire_value *map, wire_call *call, dcd_error *error);
/* The same for a step, whose tensors in buffers may have open extents. */
dcd_code wire_read_open_call(const wire_value *map, wire_call *call, dcd_error *error);
/* The fields `tokens` and `sequences`, unless they are 0. */
void wire_put_sizes(wire_writer *writer, dcd_sizes sizes);
/* A call's fields, into the open map. Options at their defaults are left out. */
void wire_put_call(wire_writer *writer, const wire_call *call);

#endif
