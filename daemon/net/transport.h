/* An nng REP socket whose requests arrive on the libuv loop.
 *
 * Each request comes with an exchange, which must be answered or dropped exactly once, at any later
 * time and in any order. Requests may reach the handler in another order than they were sent. */
#ifndef DECODED_DAEMON_NET_TRANSPORT_H
#define DECODED_DAEMON_NET_TRANSPORT_H

#include "daemon/config.h"
#include "daemon/net/credentials.h"
#include "daemon/net/strangers.h"
#include "proto/wire/wire.h"

#include <nng/nng.h>
#include <uv.h>

typedef struct transport transport;
typedef struct exchange exchange;

/* The handler owns `message`. */
typedef void transport_handler(void *context, exchange *x, nng_msg *message);

dcd_code transport_open(uv_loop_t *loop, uint64_t max_message, transport_handler *handler,
                        void *context, transport **opened, dcd_error *error);
dcd_code transport_listen(transport *t, const char *url, const config *settings,
                          const credentials *held, dcd_error *error);
strangers *transport_strangers(transport *t);
/* Whether every reply has been handed to its connection, but for connections that have taken none
 * since `stuck_before_ns`. */
bool transport_flushed(const transport *t, uint64_t stuck_before_ns);
/* Whether replies wait for that connection. */
bool transport_backed_up(const transport *t, nng_pipe pipe);
/* No exchange may be outstanding. The loop must run once more to free it. */
void transport_close(transport *t);

nng_pipe exchange_pipe(const exchange *x);
peer exchange_peer(const exchange *x);
/* Its peer has shown who it is, and so may keep its connection. */
void exchange_recognise(const exchange *x);
bool pipe_is_open(nng_pipe pipe);

void exchange_reply(exchange *x, const void *data, size_t size);
/* Adds the outcome to `fields`, which may be NULL, and sends and discards it. */
void exchange_answer(exchange *x, wire_writer *fields, dcd_code code, const dcd_error *error);
void exchange_drop(exchange *x);

#endif
