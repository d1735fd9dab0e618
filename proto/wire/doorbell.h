/* The page through which a local client runs prepared steps; docs/protocol.md has the rules.
 * The client can write any byte of it at any time, so the daemon trusts none. */
#ifndef DECODED_PROTO_WIRE_DOORBELL_H
#define DECODED_PROTO_WIRE_DOORBELL_H

#include <decoded/types.h>
#include <stdatomic.h>

enum { DOORBELL_BYTES = 4096, DOORBELL_CODE_SIZE = 32 };

typedef struct doorbell_page {
    _Atomic uint32_t step, waiting, deadline_us, polled;
    _Atomic int32_t tokens, sequences; /* of an open step */
    _Alignas(64) _Atomic uint32_t asleep;
    _Atomic uint32_t started;
    _Alignas(64) _Atomic uint32_t queue_ns;
    _Atomic uint32_t gpu_ns, failed;
    int32_t call;
    char code[DOORBELL_CODE_SIZE];
    char message[DCD_MESSAGE_SIZE];
} doorbell_page;

_Static_assert(offsetof(doorbell_page, asleep) == 64 && offsetof(doorbell_page, failed) == 136 &&
                   offsetof(doorbell_page, message) == 176,
               "the layout is part of the protocol");

#endif
