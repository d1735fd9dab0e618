/* From the calls in a message to a checked program: names become buffers, buffers become pinned
 * addresses, and each call passes op_check.
 *
 * It takes two passes, because inline tensors have no address until their total size is known. */
#ifndef DECODED_DAEMON_HANDLERS_RESOLVE_H
#define DECODED_DAEMON_HANDLERS_RESOLVE_H

#include "daemon/handlers/services.h"
#include "proto/wire/wire_call.h"

typedef struct resolved_call {
    /* No names are left in it. An inline tensor's `offset` is its place in the staged bytes. */
    wire_call wire;
    op_call call;
    uint32_t sealed; /* bit i: tensor i is in a published buffer */
} resolved_call;

typedef struct resolution {
    const services *services;
    const account *account; /* NULL: a restored step, which may use any buffer */
    pin_list *pins;
    bool is_step;   /* so extents may be open */
    dcd_sizes most; /* of those */

    resolved_call *calls;
    int count;
    uint64_t inline_bytes, staged_bytes; /* without and with padding */
    bool may_alias;  /* a tensor is in an imported descriptor, so it may have another address too */
    int failed_call; /* -1 if no one call is to blame */
} resolution;

/* `fields` are those that a call's map may have; NULL if the caller has seen to that. */
#define CALL_FIELDS "op tensors options"
dcd_code resolve_read(resolution *res, msgpack_object_array calls, const char *fields,
                      dcd_error *error);
/* Then one of these. The caller frees `*out`, whatever the outcome. */
dcd_code resolve_list(resolution *res, char *inline_base, call_list *out, dcd_error *error);
dcd_code resolve_program(resolution *res, program **out, dcd_error *error);
/* Whether the one call is a GEMV on published weights. */
bool resolve_is_shared_gemv(const resolution *res);
void resolve_release(resolution *res);

/* Makes a failure name its call, in the reply's `call` and in its message. */
void blame_call(int position, wire_writer *reply, dcd_error *error);

#endif
