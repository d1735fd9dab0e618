/* Clients' sequences, and the requests about them and about models. */
#ifndef DECODED_DAEMON_HANDLERS_SEQUENCES_H
#define DECODED_DAEMON_HANDLERS_SEQUENCES_H

#include "daemon/handlers/services.h"

/* A sequence as its client holds it, under a number of the client's choice. */
typedef struct held_sequence {
    uint64_t id;
    client *client;
    model *model; /* these two are NULL once the model has been removed */
    sequence *sequence;
    UT_hash_handle hh;

    /* news.c */
    int32_t sent; /* results before this have been put in a reply */
    bool has_news, unconfirmed;
    struct held_sequence *prev, *next, *unconfirmed_prev, *unconfirmed_next;
} held_sequence;

/* ---- model_requests.c ---- */

request_handler handle_check_model, handle_add_model, handle_models, handle_remove_model;
request_handler handle_profile_model;
/* For a daemon that stops. */
void models_remove_all(const services *s);

/* ---- sequences.c ---- */

request_handler handle_open, handle_fork, handle_close;
/* By that field of the request. */
dcd_code request_sequence(const request *r, const char *field, held_sequence **found,
                          dcd_error *error);
void sequences_forget_client(client *c);
/* They stay with their clients, who are told. */
void sequences_forget_model(const services *s, model *m);
/* Once the models and the clients are back. */
dcd_code sequences_restore(const services *s, dcd_error *error);
dcd_code fail_model_removed(dcd_error *error);

/* ---- turn_requests.c ---- */

request_handler handle_feed, handle_generate, handle_allow;

/* ---- news.c: results on their way to the client ---- */

/* The unnumbered request `receive`. On DCD_OK the exchange is dealt with. */
dcd_code handle_receive(client *c, exchange *x, const wire_value *message, dcd_error *error);
/* The two model_events. The context is a mailroom. */
void news_of_sequence(sequence *s);
void news_deliver(void *context);
void news_add(held_sequence *h);
/* Drops what is known of its last turn. */
void news_drop(held_sequence *h);
void news_forget_client(client *c);

#endif
