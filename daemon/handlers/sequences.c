#include "daemon/handlers/sequences.h"

#include <inttypes.h>
#include <stdlib.h>

enum { MAX_CLIENT_SEQUENCES = 4096 };

#define fail_no_memory(error) fail(error, DCD_OUT_OF_MEMORY, "no host memory for a sequence")

dcd_code fail_model_removed(dcd_error *error) {
    return fail(error, DCD_NOT_FOUND, "the sequence's model has been removed");
}

static held_sequence *held_with_id(const client *c, uint64_t id) {
    held_sequence *h;
    HASH_FIND(hh, c->holdings->sequences, &id, sizeof id, h);
    return h;
}

static dcd_code find_held(const request *r, const char *field, held_sequence **found,
                          dcd_error *error) {
    uint64_t id = 0;
    TRY(wire_get_uint(r->fields, field, WIRE_REQUIRED, &id, error));
    *found = held_with_id(r->client, id);
    return *found ? DCD_OK
                  : fail(error, DCD_BAD_HANDLE, "this client has no sequence %" PRIu64, id);
}

dcd_code request_sequence(const request *r, const char *field, held_sequence **found,
                          dcd_error *error) {
    TRY(find_held(r, field, found, error));
    return (*found)->model ? DCD_OK : fail_model_removed(error);
}

static void hold(held_sequence *h, client *c, model *m, sequence *s) {
    *h = (held_sequence){.id = s->t.head->id, .client = c, .model = m, .sequence = s};
    h->sent = s->t.head->received;
    s->context = h;
    HASH_ADD(hh, c->holdings->sequences, id, sizeof h->id, h);
}

static dcd_code open_sequence(request *r, model *m, sequence *parent, int32_t length,
                              dcd_error *error) {
    client *c = r->client;
    uint64_t id = 0;
    TRY(wire_get_uint(r->fields, "sequence", WIRE_REQUIRED, &id, error));
    if (held_with_id(c, id))
        return fail(error, DCD_EXISTS, "this client has a sequence %" PRIu64 " already", id);
    if (HASH_COUNT(c->holdings->sequences) >= MAX_CLIENT_SEQUENCES)
        return fail(error, DCD_LIMIT, "the client has %d open sequences, which is the limit",
                    MAX_CLIENT_SEQUENCES);
    held_sequence *h = malloc(sizeof *h);
    if (!h) return fail_no_memory(error);
    sequence *s;
    const dcd_code code =
        sequence_open(&m->batcher, c->id, client_weight(c), id, parent, length, &s, error);
    if (code != DCD_OK) {
        free(h);
        return code;
    }
    hold(h, c, m, s);
    wire_put_int(&r->reply, "vocabulary", m->arena.shape.vocabulary);
    wire_put_int(&r->reply, "context", m->arena.shape.context);
    model_run(m);
    return DCD_OK;
}

dcd_code handle_open(request *r, dcd_error *error) {
    wire_bytes wanted = {"", 0};
    model *m;
    TRY(wire_get_text(r->fields, "model", WIRE_REQUIRED, &wanted, error));
    TRY(model_find(r->services->models, wanted, &m, error));
    return open_sequence(r, m, NULL, 0, error);
}

dcd_code handle_fork(request *r, dcd_error *error) {
    held_sequence *parent;
    TRY(request_sequence(r, "parent", &parent, error));
    int32_t length = parent->sequence->t.head->length;
    TRY(wire_get_within(r->fields, "length", WIRE_OPTIONAL, 0, length, &length, error));
    return open_sequence(r, parent->model, parent->sequence, length, error);
}

static void release(held_sequence *h) {
    news_drop(h);
    if (h->model) sequence_close(&h->model->batcher, h->sequence);
    HASH_DEL(h->client->holdings->sequences, h);
    free(h);
}

dcd_code handle_close(request *r, dcd_error *error) {
    held_sequence *h;
    TRY(find_held(r, "sequence", &h, error));
    model *m = h->model;
    release(h);
    if (m) model_run(m);
    return DCD_OK;
}

void sequences_forget_client(client *c) {
    held_sequence *h, *next;
    HASH_ITER (hh, c->holdings->sequences, h, next) release(h);
    news_forget_client(c);
}

void sequences_forget_model(const services *s, model *m) {
    batcher *b = &m->batcher;
    while (b->sequence_count > 0) {
        sequence *first = b->cold ? b->cold : b->idle ? b->idle : b->active;
        held_sequence *h = first->context;
        news_drop(h);
        sequence_close(b, first);
        h->model = NULL;
        h->sequence = NULL;
        news_add(h);
    }
    news_deliver(s->mailroom);
}

static dcd_code restore_sequence(client *c, model *m, const transcript *t, dcd_error *error) {
    sequence *s;
    held_sequence *h = malloc(sizeof *h);
    if (!h || sequence_restore(&m->batcher, t, client_weight(c), now_ns(), &s, error) != DCD_OK) {
        free(h);
        return fail_no_memory(error);
    }
    hold(h, c, m, s);
    news_add(h);
    return DCD_OK;
}

dcd_code sequences_restore(const services *s, dcd_error *error) {
    for (model *m = models_next(s->models, NULL); m; m = models_next(s->models, m)) {
        transcript t;
        for (int32_t place = 0; transcripts_next(&m->batcher.file, &place, &t);) {
            client *c = client_with_id(s->clients, t.head->owner);
            if (c)
                TRY(restore_sequence(c, m, &t, error));
            else
                transcript_delete(&m->batcher.file, &t);
        }
        model_run(m);
    }
    return DCD_OK;
}
