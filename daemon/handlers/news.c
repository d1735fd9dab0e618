/* One request, `receive`, waits for the results of all a client's sequences. It has no number, so
 * it holds up no other request, and a pass's tokens reach a client in one message.
 *
 * Each reply has a receipt, which the next `receive` quotes. Until then its results are
 * unconfirmed, and if the quote is another they are sent again. Results carry their positions, so
 * the client can drop what it has. */
#include "daemon/handlers/sequences.h"

#include <stdlib.h>

static inbox *inbox_of(const client *c) { return &c->holdings->inbox; }

static bool has_results(const held_sequence *h) {
    const sequence *s = h->sequence;
    return !s || s->failure || (s->t.head->kind != TURN_FEED && h->sent < s->t.head->ready);
}

void news_add(held_sequence *h) {
    inbox *box = inbox_of(h->client);
    if (h->has_news || !has_results(h)) return;
    h->has_news = true;
    DL_APPEND(box->news, h);
    if (!box->waiting || box->due) return;
    box->due = h->client;
    DL_APPEND(h->client->queue.dispatcher->services->mailroom->due, box);
}

void news_of_sequence(sequence *s) {
    if (s->context) news_add(s->context);
}

static void unlist(inbox *box, held_sequence *h) {
    if (h->has_news) DL_DELETE(box->news, h);
    h->has_news = false;
}

static void settle(inbox *box, held_sequence *h) {
    if (h->unconfirmed) DL_DELETE2(box->unconfirmed, h, unconfirmed_prev, unconfirmed_next);
    h->unconfirmed = false;
}

void news_drop(held_sequence *h) {
    unlist(inbox_of(h->client), h);
    settle(inbox_of(h->client), h);
    if (h->sequence) h->sent = h->sequence->t.head->received;
}

/* `width` values of each score from `offset` within it, as one array. */
static void put_scores(wire_writer *reply, const char *key, const held_sequence *h, int32_t count,
                       size_t offset, int32_t width) {
    const size_t each = (size_t)width * sizeof(float);
    char *packed = malloc((size_t)count * each);
    reply->failed |= !packed;
    for (int32_t i = 0; packed && i < count; i++)
        memcpy(packed + (size_t)i * each,
               (const char *)&h->sequence->t.scores[(h->sent + i) % UNREAD_SCORES] + offset, each);
    if (packed) wire_put_bytes(reply, key, packed, (size_t)count * each);
    free(packed);
}

/* As many as fit in `room` bytes, and at least one. */
static void put_results(wire_writer *reply, held_sequence *h, size_t room) {
    const sequence *s = h->sequence;
    const transcript_head *head = s->t.head;
    const turn *t = &head->turn;
    const size_t width = (size_t)h->model->arena.shape.vocabulary;
    const size_t each =
        head->kind == TURN_LOGITS ? width * sizeof(float) : sizeof(score) + sizeof(int32_t);
    const int32_t fitting = room < each ? 1 : (int32_t)(room / each);
    const int32_t count = head->ready - h->sent < fitting ? head->ready - h->sent : fitting;
    wire_put_int(reply, "position", h->sent);
    if (head->kind == TURN_LOGITS)
        wire_put_bytes(reply, "logits", s->logits + (size_t)(h->sent - t->first) * width,
                       (size_t)count * each);
    else
        wire_put_bytes(reply, "tokens", s->t.tokens + h->sent, (size_t)count * sizeof(int32_t));
    if (t->logprobs) put_scores(reply, "logprobs", h, count, offsetof(score, logprob), 1);
    if (t->top_logprobs > 0) {
        put_scores(reply, "top_tokens", h, count, offsetof(score, top_tokens), t->top_logprobs);
        put_scores(reply, "top_logprobs", h, count, offsetof(score, top_logprobs), t->top_logprobs);
    }
    h->sent += count;
    const dcd_end end = h->sent == head->ready ? transcript_end(&s->t) : DCD_END_NONE;
    if (end != DCD_END_NONE) wire_put_text(reply, "end", end_names[end]);
}

static void put_news(wire_writer *reply, inbox *box, held_sequence *h, size_t room) {
    const sequence *s = h->sequence;
    dcd_error removed;
    wire_open_map(reply, NULL);
    wire_put_uint(reply, "sequence", h->id);
    if (s) wire_put_uint(reply, "turn", s->t.head->turn_number);
    if (s && h->sent < s->t.head->ready) put_results(reply, h, room);
    const bool more = s && h->sent < s->t.head->ready;
    if (!s) wire_put_outcome(reply, fail_model_removed(&removed), &removed);
    if (s && s->failure && !more) wire_put_outcome(reply, s->failure->code, s->failure);
    wire_close(reply);
    unlist(box, h);
    if (!h->unconfirmed) DL_APPEND2(box->unconfirmed, h, unconfirmed_prev, unconfirmed_next);
    h->unconfirmed = true;
}

static void stop_waiting(client *c) {
    inbox *box = inbox_of(c);
    if (box->due) DL_DELETE(c->queue.dispatcher->services->mailroom->due, box);
    box->due = NULL;
    box->waiting = NULL;
}

/* With `recap`, it lists the client's sequences, of which a restart may have taken some. */
static void answer(client *c, bool recap) {
    const services *s = c->queue.dispatcher->services;
    const size_t room = inline_bytes_limit(s->settings->max_message);
    inbox *box = inbox_of(c);
    exchange *x = box->waiting;
    stop_waiting(c);
    wire_writer reply;
    wire_begin(&reply);
    box->receipt = (box->receipt ? box->receipt : s->journal->ledger->epoch << 40) + 1;
    wire_put_uint(&reply, "receipt", box->receipt);
    wire_open_list(&reply, "news");
    while (box->news && reply.buffer.size < room / 2)
        put_news(&reply, box, box->news, room - reply.buffer.size);
    wire_close(&reply);
    if (recap) {
        wire_open_list(&reply, "sequences");
        for (const held_sequence *h = c->holdings->sequences; h; h = h->hh.next)
            wire_put_uint(&reply, NULL, h->id);
        wire_close(&reply);
    }
    exchange_answer(x, &reply, DCD_OK, NULL);
}

void news_deliver(void *context) {
    mailroom *room = context;
    while (room->due) {
        inbox *box = room->due;
        client *c = box->due;
        DL_DELETE(room->due, box);
        box->due = NULL;
        if (box->news) answer(c, false);
    }
}

static void confirm(inbox *box, bool arrived) {
    while (box->unconfirmed) {
        held_sequence *h = box->unconfirmed;
        sequence *s = h->sequence;
        settle(box, h);
        if (s && arrived) sequence_received(s, h->sent);
        if (s) h->sent = s->t.head->received;
        if (!arrived || (s && h->sent < s->t.head->ready)) news_add(h);
        if (s && s->open && s->t.head->turn.logprobs) model_run(h->model);
    }
}

dcd_code handle_receive(client *c, exchange *x, const wire_value *message, dcd_error *error) {
    inbox *box = inbox_of(c);
    uint64_t after = 0;
    TRY(wire_only(message, "type token after", error));
    TRY(wire_get_uint(message, "after", WIRE_OPTIONAL, &after, error));
    if (box->waiting) {
        exchange_answer(box->waiting, NULL, DCD_OK, NULL);
        stop_waiting(c);
    }
    const bool in_step = box->receipt != 0 && after == box->receipt;
    confirm(box, in_step);
    box->waiting = x;
    if (box->news || !in_step) answer(c, !in_step);
    return DCD_OK;
}

void news_forget_client(client *c) {
    exchange *x = inbox_of(c)->waiting;
    stop_waiting(c);
    if (x)
        exchange_answer(x, NULL, DCD_EXPIRED, &(dcd_error){DCD_EXPIRED, "the client was closed"});
}
