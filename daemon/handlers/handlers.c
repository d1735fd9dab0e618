#include "daemon/handlers/handlers.h"

#include "daemon/handlers/bells.h"
#include "daemon/handlers/call_requests.h"
#include "daemon/handlers/descriptor_requests.h"
#include "daemon/handlers/memory_requests.h"
#include "daemon/handlers/name_requests.h"
#include "daemon/handlers/publish_requests.h"
#include "daemon/handlers/sequences.h"
#include "daemon/handlers/steps.h"
#include "daemon/handlers/transfer_requests.h"

#include <stdlib.h>

static dcd_code handle_sync(request *r, dcd_error *error) {
    (void)r, (void)error;
    return DCD_OK; /* being a barrier is all that it does */
}

/* The answer waits until the client's memory is back and its imports are closed. */
static dcd_code handle_bye(request *r, dcd_error *error) {
    (void)error;
    r->client->farewell = r->exchange;
    r->exchange = NULL;
    r->client->account.unmapped = true;
    client_close(r->client, NULL);
    return DCD_OK;
}

#define FIELDS(own) "type token seq since " own

/* Every numbered request of docs/protocol.md, with its fields and its handler. */
const request_type request_types[] = {
    {"call", FIELDS("op tensors options deadline_us"), PIPELINED, handle_call},
    {"calls", FIELDS("calls deadline_us"), PIPELINED, handle_calls},
    {"run", FIELDS("step tokens sequences write read deadline_us"), PIPELINED, handle_run},
    {"write", FIELDS("buffer offset data size via via_offset"), PIPELINED, handle_write},
    {"read", FIELDS("buffer offset size via via_offset"), PIPELINED, handle_read},
    {"alloc", FIELDS("size memory"), BARRIER, handle_alloc},
    {"import", FIELDS("ipc_handle descriptor offset size"), BARRIER, handle_import},
    {"free", FIELDS("buffer"), FREEING, handle_free},
    {"prepare", FIELDS("calls tokens sequences"), BARRIER, handle_prepare},
    {"release", FIELDS("step"), FREEING, handle_release},
    {"publish", FIELDS("tensors refused mappable replace more staged"), FREEING, handle_publish},
    {"lookup", FIELDS("name"), BARRIER, handle_lookup},
    {"list", FIELDS("prefix after"), BARRIER, handle_list},
    {"remove", FIELDS("names prefixes"), FREEING, handle_remove},
    {"doorbell", FIELDS(""), BARRIER, handle_doorbell},
    {"close_doorbell", FIELDS("doorbell"), BARRIER, handle_close_doorbell},
    {"check_model", FIELDS("spec"), BARRIER, handle_check_model},
    {"add_model", FIELDS("spec pools calls logits"), FREEING, handle_add_model},
    {"models", FIELDS("name"), IMMEDIATE, handle_models},
    {"profile_model", FIELDS("name again"), IMMEDIATE, handle_profile_model},
    {"remove_model", FIELDS("name"), FREEING, handle_remove_model},
    {"open", FIELDS("sequence model"), IMMEDIATE, handle_open},
    {"fork", FIELDS("sequence parent length"), IMMEDIATE, handle_fork},
    {"close", FIELDS("sequence"), IMMEDIATE, handle_close},
    {"feed", FIELDS("sequence turn at tokens logits"), IMMEDIATE, handle_feed},
    {"generate",
     FIELDS("sequence turn at tokens max_tokens sampling seed stop_tokens bias_tokens biases mask "
            "mask_each logprobs top_logprobs prompt_logprobs"),
     IMMEDIATE, handle_generate},
    {"allow", FIELDS("sequence at mask"), IMMEDIATE, handle_allow},
    {"sync", FIELDS(""), BARRIER, handle_sync},
    {"bye", FIELDS(""), BARRIER, handle_bye},
    {0},
};

bool holdings_create(client *c) {
    c->holdings = calloc(1, sizeof *c->holdings);
    return c->holdings != NULL;
}

void holdings_interrupt(const services *s, client *c) {
    (void)s;
    sequences_forget_client(c);
}

void holdings_release(const services *s, client *c) {
    bells_forget_client(s, c);
    steps_forget_client(s, c);
    name_list_clear(&c->holdings->staged_names);
    deposits_forget_client(c);
}

void holdings_destroy(client *c) { free(c->holdings); }
