#include "client/lib/receiver.h"

#include "proto/wire/wire_model.h"

#include <stdlib.h>
#include <utlist.h>

static dcd_sequence *sequence_with_id(const receiver *r, uint64_t id) {
    dcd_sequence *s;
    HASH_FIND(hh, r->sequences, &id, sizeof id, s);
    return s;
}

/* ---- With the receiver's lock held ---- */

static void note_news(receiver *r, dcd_sequence *s) {
    if (!s->has_news) DL_APPEND(r->news, s);
    s->has_news = true;
}

static void forget_news(receiver *r, dcd_sequence *s) {
    if (s->has_news) DL_DELETE(r->news, s);
    s->has_news = false;
}

static dcd_code take_logits(dcd_sequence *s, size_t skipped, wire_bytes logits, dcd_error *error) {
    const size_t width = (size_t)s->vocabulary, rows = logits.size / sizeof(float) / width;
    if (rows <= skipped || !s->logits) return DCD_OK;
    const size_t count = rows - skipped;
    if (count > s->rows_missing) return fail(error, DCD_BAD_MESSAGE, "got too many logits");
    memcpy(s->logits, logits.data + skipped * width * sizeof(float), count * width * sizeof(float));
    s->logits += count * width;
    s->rows_missing -= count;
    s->position += (int64_t)count;
    return DCD_OK;
}

static dcd_code grow_queue(dcd_sequence *s, size_t more, dcd_error *error) {
    if (s->queued + more <= s->queue_room) return DCD_OK;
    s->queued -= s->taken;
    if (s->taken > 0) memmove(s->queue, s->queue + s->taken, s->queued * sizeof *s->queue);
    s->taken = 0;
    const size_t room = 2 * (s->queued + more);
    dcd_token *grown = reallocarray(s->queue, room, sizeof *grown);
    if (!grown) return fail_no_memory(error);
    s->queue = grown;
    s->queue_room = room;
    return DCD_OK;
}

static dcd_code take_tokens(dcd_sequence *s, size_t skipped, const wire_value *news,
                            dcd_error *error) {
    wire_bytes ids = {0}, logprobs = {0}, top_ids = {0}, top_logprobs = {0};
    int end = DCD_END_NONE;
    TRY(wire_get_bytes(news, "tokens", WIRE_OPTIONAL, &ids, error));
    TRY(wire_get_bytes(news, "logprobs", WIRE_OPTIONAL, &logprobs, error));
    TRY(wire_get_bytes(news, "top_tokens", WIRE_OPTIONAL, &top_ids, error));
    TRY(wire_get_bytes(news, "top_logprobs", WIRE_OPTIONAL, &top_logprobs, error));
    TRY(wire_get_choice(news, "end", WIRE_OPTIONAL, end_names, &end, error));
    const size_t count = ids.size / 4, top = count ? top_ids.size / 4 / count : 0;
    if (top > DCD_MAX_TOP_LOGPROBS || top_logprobs.size != top_ids.size ||
        (logprobs.size && logprobs.size != ids.size))
        return fail(error, DCD_BAD_MESSAGE, "the log-probabilities do not match the tokens");
    TRY(grow_queue(s, count, error));
    for (size_t i = skipped; i < count; i++, s->position++) {
        dcd_token *t = &s->queue[s->queued++];
        *t = (dcd_token){.end = i + 1 == count ? (dcd_end)end : DCD_END_NONE};
        memcpy(&t->id, ids.data + 4 * i, 4);
        if (logprobs.size) memcpy(&t->logprob, logprobs.data + 4 * i, 4);
        if (top == 0) continue;
        memcpy(t->top_ids, top_ids.data + 4 * i * top, 4 * top);
        memcpy(t->top_logprobs, top_logprobs.data + 4 * i * top, 4 * top);
        while ((size_t)t->top_count < top && t->top_ids[t->top_count] >= 0) t->top_count++;
    }
    return DCD_OK;
}

/* What was sent before is sent again if the daemon cannot tell that it arrived. */
static dcd_code take_news(dcd_sequence *s, const wire_value *news, dcd_error *error) {
    uint64_t position = (uint64_t)s->position;
    wire_bytes logits = {0};
    TRY(wire_get_uint(news, "position", WIRE_OPTIONAL, &position, error));
    TRY(wire_get_bytes(news, "logits", WIRE_OPTIONAL, &logits, error));
    if (position > (uint64_t)s->position)
        return fail(error, DCD_BAD_MESSAGE, "the daemon skipped some of the sequence's results");
    const size_t skipped = (size_t)((uint64_t)s->position - position);
    TRY(logits.size ? take_logits(s, skipped, logits, error)
                    : take_tokens(s, skipped, news, error));
    return wire_find(news, "code") ? wire_get_outcome(news, error) : DCD_OK;
}

/* A new engine does not know of sequences whose model an earlier one removed. */
static void fail_unknown(receiver *r, msgpack_object_array known) {
    for (uint32_t i = 0; i < known.size; i++) {
        dcd_sequence *s = sequence_with_id(r, known.ptr[i].via.u64);
        if (s) s->known = true;
    }
    for (dcd_sequence *s = r->sequences; s; s = s->hh.next) {
        if (!s->known && s->opened_in < r->requests) {
            error_format(&s->failure, DCD_NOT_FOUND, "the sequence's model has been removed");
            note_news(r, s);
        }
        s->known = false;
    }
}

static dcd_code take_reply(receiver *r, const wire_value *reply, dcd_error *error) {
    msgpack_object_array list = {0}, known = {0};
    TRY(wire_get_list(reply, "news", WIRE_OPTIONAL, &list, error));
    TRY(wire_get_list(reply, "sequences", WIRE_OPTIONAL, &known, error));
    for (const wire_value *news = list.ptr; news != list.ptr + list.size; news++) {
        uint64_t id = 0;
        TRY(wire_get_uint(news, "sequence", WIRE_REQUIRED, &id, error));
        dcd_sequence *s = sequence_with_id(r, id);
        if (!s || s->failure.code != DCD_OK) continue;
        uint64_t turn = s->turn;
        TRY(wire_get_uint(news, "turn", WIRE_OPTIONAL, &turn, error));
        if (turn != s->turn) continue;
        s->failure.code = take_news(s, news, &s->failure);
        note_news(r, s);
    }
    if (wire_find(reply, "sequences")) fail_unknown(r, known);
    return wire_get_uint(reply, "receipt", WIRE_OPTIONAL, &r->receipt, error);
}

/* ---- For the one thread that reads ---- */

static dcd_code ask(dcd_client *client, dcd_error *error) {
    receiver *r = &client->receiver;
    dcd_request *request;
    TRY(request_begin(client, "receive", &request, error));
    wire_put_bytes(&request->message, "token", client->token, client->token_size);
    wire_put_uint(&request->message, "after", r->receipt);
    const dcd_code code = request_send_unnumbered(request, error);
    if (code == DCD_OK)
        r->request = request;
    else
        dcd_request_free(request);
    return code;
}

static int milliseconds_until(uint64_t deadline) {
    const uint64_t now = now_ns();
    if (deadline == UINT64_MAX) return DCD_FOREVER;
    return deadline > now ? (int)((deadline - now + NS_PER_MS - 1) / NS_PER_MS) : 0;
}

/* Takes the lock as held, and lets go of it while it waits. */
static dcd_code read_a_reply(dcd_client *client, uint64_t deadline, dcd_error *error) {
    receiver *r = &client->receiver;
    r->reading = true;
    r->requests += !r->request;
    pthread_mutex_unlock(&r->lock);
    dcd_code code = r->request ? DCD_OK : ask(client, error);
    if (code == DCD_OK) code = dcd_wait(r->request, milliseconds_until(deadline), error);
    pthread_mutex_lock(&r->lock);
    if (code == DCD_OK) code = take_reply(r, &r->request->reply.root, error);
    if (r->request && r->request->delivered) {
        dcd_request_free(r->request);
        r->request = NULL;
    }
    r->reading = false;
    pthread_cond_broadcast(&r->changed);
    return code;
}

/* With the lock held. DCD_OK means that the caller should look at its condition again. */
static dcd_code await_news(dcd_client *client, uint64_t deadline, dcd_error *error) {
    receiver *r = &client->receiver;
    if (!r->reading) return read_a_reply(client, deadline, error);
    if (now_ns() >= deadline) return DCD_TIMEOUT;
    condition_wait(&r->changed, &r->lock, deadline);
    return DCD_OK;
}

static dcd_code explain(dcd_code code, int timeout_ms, const char *outcome, dcd_error *error) {
    if (code != DCD_TIMEOUT) return code;
    return fail(error, code, "nothing came within %d ms; %s", timeout_ms, outcome);
}

static dcd_code report_failure(const dcd_sequence *s, dcd_error *error) {
    if (error) *error = s->failure;
    return s->failure.code;
}

dcd_code receiver_next(dcd_sequence *s, int timeout_ms, dcd_token *token, dcd_error *error) {
    receiver *r = &s->client->receiver;
    const uint64_t deadline = deadline_after(timeout_ms);
    dcd_code code = DCD_OK;
    pthread_mutex_lock(&r->lock);
    while (code == DCD_OK && s->taken == s->queued)
        code = s->failure.code ? report_failure(s, error) : await_news(s->client, deadline, error);
    if (code == DCD_OK) *token = s->queue[s->taken++];
    pthread_mutex_unlock(&r->lock);
    return explain(code, timeout_ms, "the sequence goes on", error);
}

dcd_code receiver_await_logits(dcd_sequence *s, dcd_error *error) {
    receiver *r = &s->client->receiver;
    const uint64_t deadline = deadline_after(s->client->timeout_ms);
    dcd_code code = DCD_OK;
    pthread_mutex_lock(&r->lock);
    while (code == DCD_OK && s->rows_missing > 0)
        code = s->failure.code ? report_failure(s, error) : await_news(s->client, deadline, error);
    s->logits = NULL;
    pthread_mutex_unlock(&r->lock);
    return explain(code, s->client->timeout_ms, "the tokens were not kept", error);
}

dcd_code dcd_wait_sequences(dcd_client *client, int timeout_ms, uint64_t *ids, size_t capacity,
                            size_t *count, dcd_error *error) {
    TRY(client_check(client, error));
    REQUIRE(ids);
    REQUIRE(count);
    receiver *r = &client->receiver;
    const uint64_t deadline = deadline_after(timeout_ms);
    dcd_code code = DCD_OK;
    pthread_mutex_lock(&r->lock);
    while (code == DCD_OK && !r->news) code = await_news(client, deadline, error);
    for (*count = 0; code == DCD_OK && r->news && *count < capacity; forget_news(r, r->news))
        ids[(*count)++] = r->news->id;
    pthread_mutex_unlock(&r->lock);
    return explain(code, timeout_ms, "the sequence goes on", error);
}

uint64_t receiver_begin_turn(dcd_sequence *s, int64_t position, float *logits, size_t rows) {
    receiver *r = &s->client->receiver;
    pthread_mutex_lock(&r->lock);
    const uint64_t turn = ++s->turn;
    s->position = position;
    s->taken = s->queued = 0;
    s->logits = logits;
    s->rows_missing = rows;
    s->failure.code = DCD_OK;
    forget_news(r, s);
    pthread_mutex_unlock(&r->lock);
    return turn;
}

void receiver_add(dcd_sequence *s) {
    receiver *r = &s->client->receiver;
    pthread_mutex_lock(&r->lock);
    s->opened_in = r->requests;
    HASH_ADD(hh, r->sequences, id, sizeof s->id, s);
    pthread_mutex_unlock(&r->lock);
}

void receiver_remove(dcd_sequence *s) {
    receiver *r = &s->client->receiver;
    pthread_mutex_lock(&r->lock);
    forget_news(r, s);
    HASH_DEL(r->sequences, s);
    pthread_mutex_unlock(&r->lock);
}

void receiver_start(dcd_client *client) {
    pthread_mutex_init(&client->receiver.lock, NULL);
    condition_init(&client->receiver.changed);
}

void receiver_stop(dcd_client *client) {
    dcd_request_free(client->receiver.request);
    client->receiver.request = NULL;
}
