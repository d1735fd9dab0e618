/* The requests that give a sequence work. Each is checked whole before anything changes, and is
 * answered at once: results travel by `receive`. Sending one again with the same `turn` does no
 * harm, which is how a client gets past `outcome_unknown`. */
#include "daemon/handlers/sequences.h"

#include <inttypes.h>
#include <math.h>
#include <sys/random.h>

/* Of logits that wait for a client. One request may ask for a message's worth, or for one row. */
#define MAX_UNREAD_LOGIT_BYTES (UINT64_C(1) << 30)

/* An array of 32-bit numbers. */
static dcd_code read_words(const wire_value *map, const char *key, wire_bytes *bytes,
                           dcd_error *error) {
    TRY(wire_get_bytes(map, key, WIRE_OPTIONAL, bytes, error));
    if (bytes->size % 4 == 0) return DCD_OK;
    return fail(error, DCD_BAD_MESSAGE, "field '%s' has %zu bytes, and needs 4 for each number",
                key, bytes->size);
}

static dcd_code read_token_array(const wire_value *map, const char *key, const model *m,
                                 wire_bytes *bytes, dcd_error *error) {
    const int32_t vocabulary = m->arena.shape.vocabulary;
    TRY(read_words(map, key, bytes, error));
    for (size_t i = 0; i < bytes->size / 4; i++) {
        int32_t token;
        memcpy(&token, bytes->data + 4 * i, sizeof token);
        if (token < 0 || token >= vocabulary)
            return fail(error, DCD_BAD_ARGUMENT,
                        "%s[%zu] = %d is outside the vocabulary of model '%s', 0 to %d", key, i,
                        token, m->plan.spec.name, vocabulary - 1);
    }
    return DCD_OK;
}

static dcd_code fail_context(const model *m, const char *what, uint64_t tokens, dcd_error *error) {
    const bool by_pool = m->arena.shape.context < m->plan.spec.context;
    return fail(error, DCD_LIMIT, "%s %" PRIu64 " tokens, and the context of model '%s' is %d%s",
                what, tokens, m->plan.spec.name, m->arena.shape.context,
                by_pool ? ", which is all that its pool holds (--pool-tokens)" : "");
}

/* The fields that `feed` and `generate` share. */
static dcd_code read_feed(const request *r, const held_sequence *h, turn_request *t,
                          dcd_error *error) {
    wire_bytes tokens = {0};
    t->at = h->sequence->t.head->length;
    TRY(wire_get_within(r->fields, "at", WIRE_OPTIONAL, 0, t->at, &t->at, error));
    TRY(read_token_array(r->fields, "tokens", h->model, &tokens, error));
    const uint64_t length = (uint64_t)t->at + tokens.size / 4;
    if (length > (uint64_t)h->model->arena.shape.context)
        return fail_context(h->model, "the sequence would have", length, error);
    t->tokens = tokens.data;
    t->count = (int32_t)(tokens.size / 4);
    t->turn.prompt_end = t->turn.first = t->turn.limit = (int32_t)length;
    t->turn.limit_end = DCD_END_MAX_TOKENS;
    return DCD_OK;
}

static dcd_code read_logits(const request *r, const held_sequence *h, turn_request *t,
                            dcd_error *error) {
    const uint64_t row_bytes = (uint64_t)h->model->arena.shape.vocabulary * sizeof(float);
    const uint64_t room = inline_bytes_limit(r->services->settings->max_message);
    int32_t rows = 0;
    TRY(wire_get_within(r->fields, "logits", WIRE_OPTIONAL, 0, t->turn.prompt_end, &rows, error));
    if (rows == 0) return DCD_OK;
    uint64_t bytes = (uint64_t)rows * row_bytes;
    if (rows > 1 && bytes > room)
        return fail(error, DCD_LIMIT,
                    "logits: %d rows pass inline_bytes (%" PRIu64 "); feed in parts", rows, room);
    for (const held_sequence *other = r->client->holdings->sequences; other;
         other = other->hh.next) {
        if (other == h || !other->sequence || !other->sequence->logits) continue;
        const turn *unread = &other->sequence->t.head->turn;
        bytes += (uint64_t)(unread->limit - unread->first) *
                 (uint64_t)other->model->arena.shape.vocabulary * sizeof(float);
    }
    if (bytes > MAX_UNREAD_LOGIT_BYTES)
        return fail(error, DCD_LIMIT, "the client would have over 1 GiB of logits to receive");
    t->kind = TURN_LOGITS;
    t->turn.limit++;
    t->turn.first = t->turn.limit - rows;
    return DCD_OK;
}

static dcd_code read_mask(const request *r, const model *m, wire_need need, const void **mask,
                          dcd_error *error) {
    const int32_t vocabulary = m->arena.shape.vocabulary;
    wire_bytes bytes = {0};
    if (need == WIRE_OPTIONAL && !wire_find(r->fields, "mask")) return DCD_OK;
    TRY(wire_get_bytes(r->fields, "mask", WIRE_REQUIRED, &bytes, error));
    if (bytes.size != mask_bytes(vocabulary))
        return fail(error, DCD_BAD_ARGUMENT, "mask: got %zu bytes, needs %zu for %d tokens",
                    bytes.size, mask_bytes(vocabulary), vocabulary);
    *mask = bytes.data;
    for (int32_t token = 0; token < vocabulary; token++)
        if ((uint8_t)bytes.data[token / 8] >> token % 8 & 1) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "mask: it allows no token");
}

static dcd_code read_biases(const request *r, const model *m, turn_request *t, dcd_error *error) {
    wire_bytes tokens = {0}, biases = {0};
    TRY(read_token_array(r->fields, "bias_tokens", m, &tokens, error));
    TRY(read_words(r->fields, "biases", &biases, error));
    if (tokens.size != biases.size || tokens.size / 4 > (size_t)m->arena.shape.vocabulary)
        return fail(error, DCD_BAD_ARGUMENT,
                    "got %zu biases for %zu bias_tokens, and needs one each, for at most %d",
                    biases.size / 4, tokens.size / 4, m->arena.shape.vocabulary);
    for (size_t i = 0; i < biases.size / 4; i++) {
        float bias;
        memcpy(&bias, biases.data + 4 * i, sizeof bias);
        if (!(bias <= SAMPLE_MAX_SETTING))
            return fail(error, DCD_BAD_ARGUMENT, "biases[%zu]: got %g, needs -inf to %g", i,
                        (double)bias, (double)SAMPLE_MAX_SETTING);
    }
    t->bias_tokens = tokens.data;
    t->biases = biases.data;
    t->turn.bias_count = (int32_t)(tokens.size / 4);
    return DCD_OK;
}

static dcd_code read_choice_of_tokens(const request *r, const model *m, turn_request *t,
                                      dcd_error *error) {
    const dcd_model_spec *spec = &m->plan.spec;
    turn *own = &t->turn;
    bool mask_each = false;
    TRY(wire_read_sampling(r->fields, &own->sampling, error));
    if (!wire_find(r->fields, "seed") && getrandom(&own->seed, sizeof own->seed, 0) < 0)
        return fail_errno(error, "cannot draw a seed");
    TRY(wire_get_uint(r->fields, "seed", WIRE_OPTIONAL, &own->seed, error));
    own->stop_count = spec->end_token_count;
    memcpy(own->stops, spec->end_tokens, sizeof own->stops);
    TRY(wire_get_stop_tokens(r->fields, "stop_tokens", spec->vocabulary, own->stops,
                             &own->stop_count, error));
    TRY(read_biases(r, m, t, error));
    TRY(read_mask(r, m, WIRE_OPTIONAL, &t->mask, error));
    TRY(wire_get_bool(r->fields, "mask_each", WIRE_OPTIONAL, &mask_each, error));
    own->mask_each = mask_each;
    own->masked = mask_each || t->mask;
    return DCD_OK;
}

static dcd_code read_generation(const request *r, const held_sequence *h, turn_request *t,
                                dcd_error *error) {
    turn *own = &t->turn;
    const int32_t room = h->model->arena.shape.context - own->prompt_end;
    int32_t max_tokens = INT32_MAX;
    bool logprobs = false, of_prompt = false;
    TRY(wire_get_within(r->fields, "max_tokens", WIRE_OPTIONAL, 0, INT32_MAX, &max_tokens, error));
    TRY(wire_get_bool(r->fields, "logprobs", WIRE_OPTIONAL, &logprobs, error));
    TRY(wire_get_bool(r->fields, "prompt_logprobs", WIRE_OPTIONAL, &of_prompt, error));
    TRY(wire_get_within(r->fields, "top_logprobs", WIRE_OPTIONAL, 0, DCD_MAX_TOP_LOGPROBS,
                        &own->top_logprobs, error));
    if (own->prompt_end == 0)
        return fail(error, DCD_BAD_ARGUMENT,
                    "the sequence is empty: feed a token before generating");
    if (max_tokens > 0 && room == 0)
        return fail_context(h->model, "no token can follow: the sequence has",
                            (uint64_t)own->prompt_end, error);
    t->kind = TURN_GENERATE;
    own->logprobs = logprobs || of_prompt || own->top_logprobs > 0;
    own->limit += max_tokens < room ? max_tokens : room;
    if (max_tokens > room) own->limit_end = DCD_END_CONTEXT;
    if (of_prompt) own->first = t->at;
    if (own->first == own->limit)
        return fail(error, DCD_BAD_ARGUMENT,
                    "max_tokens: got 0, which needs tokens and their prompt_logprobs");
    return read_choice_of_tokens(r, h->model, t, error);
}

typedef dcd_code turn_reader(const request *r, const held_sequence *h, turn_request *t,
                             dcd_error *error);

static dcd_code begin_turn(request *r, turn_reader *read_own, dcd_error *error) {
    held_sequence *h;
    TRY(request_sequence(r, "sequence", &h, error));
    const uint64_t last = h->sequence->t.head->turn_number;
    turn_request t = {.number = last + 1, .kind = TURN_FEED};
    TRY(wire_get_uint(r->fields, "turn", WIRE_OPTIONAL, &t.number, error));
    if (t.number == 0) return fail(error, DCD_BAD_MESSAGE, "field 'turn' counts from 1");
    if (t.number == last) return DCD_OK;
    TRY(read_feed(r, h, &t, error));
    TRY(read_own(r, h, &t, error));
    TRY(sequence_begin_turn(&h->model->batcher, h->sequence, &t, now_ns(), error));
    model_run(h->model);
    news_drop(h);
    news_add(h);
    news_deliver(r->services->mailroom);
    return DCD_OK;
}

dcd_code handle_feed(request *r, dcd_error *error) { return begin_turn(r, read_logits, error); }

dcd_code handle_generate(request *r, dcd_error *error) {
    return begin_turn(r, read_generation, error);
}

dcd_code handle_allow(request *r, dcd_error *error) {
    held_sequence *h;
    const void *mask = NULL;
    TRY(request_sequence(r, "sequence", &h, error));
    const transcript_head *head = h->sequence->t.head;
    int32_t at = head->length;
    TRY(wire_get_within(r->fields, "at", WIRE_OPTIONAL, 0, at, &at, error));
    TRY(read_mask(r, h->model, WIRE_REQUIRED, &mask, error));
    if (head->kind != TURN_GENERATE || !head->turn.mask_each)
        return fail(error, DCD_BAD_ARGUMENT, "the sequence is not generating with mask_each");
    if (at <= head->mask_position || at < head->length)
        return fail(error, DCD_EXISTS, "position %d has its mask already", at);
    transcript_set_mask(&h->model->batcher.file, &h->sequence->t, mask);
    model_run(h->model);
    return DCD_OK;
}
