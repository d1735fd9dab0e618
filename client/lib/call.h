/* A call as the caller built it. */
#ifndef DECODED_CLIENT_CALL_H
#define DECODED_CLIENT_CALL_H

#include "client/lib/link.h"
#include "proto/wire/wire_call.h"

struct dcd_call {
    /* An inline tensor here has the caller's own address and strides. Names are owned. */
    wire_call wire;
    dcd_error mistake;
};

/* Refuses what would not reach the daemon as it is spelled. */
dcd_code check_published_name(const char *name, dcd_error *error);
dcd_code tensor_to_wire(const dcd_tensor *tensor, wire_tensor *wire, dcd_error *error);

#endif
