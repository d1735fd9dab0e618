/* One request, from its first field to its reply. request.c has the promises. */
#ifndef DECODED_CLIENT_REQUEST_H
#define DECODED_CLIENT_REQUEST_H

#include "client/lib/client.h"
#include "client/lib/outputs.h"

/* Room for a message's own fields, the token and the number. */
enum { ENVELOPE_BYTES = 256 };

typedef enum request_state {
    REQUEST_IDLE,    /* spare, or being written */
    REQUEST_SENT,    /* `receiving` waits for the reply */
    REQUEST_PAUSED,  /* `receiving` sleeps, and then the request is sent again */
    REQUEST_ANSWERED /* only its owner touches it from here on */
} request_state;

struct dcd_request {
    /* For the request's author. */
    dcd_client *client;
    wire_writer message;
    output_list outputs;
    wire_message reply; /* after a wait that saw it finish */

    _Atomic request_state state;
    bool abandoned, delivered;
    bool is_work;                  /* it runs on the client's buffers, so a crash can tear it */
    bool reports;                  /* dcd_sync tells of its failure, which nobody has collected */
    atomic_bool awaited;           /* a thread is in dcd_wait */
    bool has_since;                /* the message ends with that field */
    uint64_t torn_at, told_before; /* the client's, as they concern this request */
    uint64_t seq;                  /* 0 for a hello */
    uint64_t reply_bytes_before;   /* the client's count when this one was numbered */
    dcd_error outcome;
    nng_msg *reply_bytes;
    nng_ctx context;
    nng_aio *sending, *receiving;
    pthread_cond_t changed;
    dcd_request *prev, *next; /* among the unanswered, or the spare */
    dcd_request *older;       /* among all */
};

/* Checks the client, and starts a message that the caller adds its fields to. */
dcd_code request_begin(dcd_client *client, const char *type, dcd_request **request,
                       dcd_error *error);
/* Waits for room in the queue, numbers the request and sends it. A failure uses up no number. */
dcd_code request_send(dcd_request *request, dcd_error *error);
/* The same for work that the caller may never wait for, whose failure dcd_sync then gives. */
dcd_code request_send_reporting(dcd_request *request, dcd_error *error);
/* Sends it and waits for as long as the client's timeout allows. */
dcd_code request_ask(dcd_request *request, dcd_error *error);
/* Asks and frees, whatever the result; the second also takes one number from the reply. */
dcd_code request_complete(dcd_request *request, dcd_error *error);
dcd_code request_complete_for(dcd_request *request, const char *field, uint64_t *number,
                              dcd_error *error);

/* With the client's lock held: sleeps until `condition`, the deadline (DCD_TIMEOUT) or the daemon's
 * loss. DCD_OK means that the caller should look at what it waits for again. */
dcd_code requests_sleep_on(dcd_client *client, pthread_cond_t *condition, uint64_t deadline,
                           dcd_error *error);

/* The rest is for a client's start and end. */
void requests_start(dcd_client *client);
dcd_code request_send_unnumbered(dcd_request *request, dcd_error *error);
/* Takes over a hello, to send it after every redial. */
dcd_code request_keep_as_greeting(dcd_request *request, dcd_error *error);
/* Lowers how long an answer may take, and the daemon be away. */
void requests_limit_patience(dcd_client *client, int timeout_ms, int reconnect_ms);
/* Closes the socket. No callback runs once this has returned. */
void requests_stop(dcd_client *client);
/* Drops a reference; the last one frees the client. */
void client_release(dcd_client *client);

#endif
