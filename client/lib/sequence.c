/* Sequences. The library has its own copy of the tokens, and each request says how many of them to
 * keep. So a request can be sent again after an engine crash, and a generation that ran ahead of
 * the caller is cut back by whatever comes next. */
#include "client/lib/receiver.h"
#include "proto/wire/wire_model.h"

#include <stdlib.h>

static dcd_code check_sequence(const dcd_sequence *sequence, dcd_error *error) {
    REQUIRE(sequence);
    return client_check(sequence->client, error);
}

static dcd_code begin(const dcd_sequence *s, const char *type, dcd_request **request,
                      dcd_error *error) {
    TRY(request_begin(s->client, type, request, error));
    wire_put_uint(&(*request)->message, "sequence", s->id);
    return DCD_OK;
}

static void append(dcd_sequence *s, const int32_t *tokens, size_t count) {
    if (count > 0) memmove(s->tokens + s->length, tokens, count * sizeof *tokens);
    s->length += count;
}

static void ask_to_close(const dcd_sequence *s) {
    dcd_request *request;
    dcd_code code = DCD_OUTCOME_UNKNOWN;
    while (code == DCD_OUTCOME_UNKNOWN && begin(s, "close", &request, NULL) == DCD_OK)
        code = request_complete(request, NULL);
}

static dcd_code ask_to_open(dcd_sequence *s, const char *model, const dcd_sequence *parent,
                            size_t length, dcd_error *error) {
    dcd_request *request;
    TRY(begin(s, parent ? "fork" : "open", &request, error));
    if (parent) {
        wire_put_uint(&request->message, "parent", parent->id);
        wire_put_uint(&request->message, "length", length);
    } else {
        wire_put_text(&request->message, "model", model);
    }
    dcd_code code = request_ask(request, error);
    const wire_value *reply = &request->reply.root;
    if (code == DCD_OK)
        code = wire_get_within(reply, "vocabulary", WIRE_REQUIRED, 1, INT32_MAX, &s->vocabulary,
                               error);
    if (code == DCD_OK)
        code = wire_get_within(reply, "context", WIRE_REQUIRED, 1, INT32_MAX, &s->context, error);
    dcd_request_free(request);
    if (code == DCD_OUTCOME_UNKNOWN || code == DCD_TIMEOUT) ask_to_close(s);
    return code;
}

static dcd_code open_sequence(dcd_client *client, const char *model, const dcd_sequence *parent,
                              size_t length, dcd_sequence **opened, dcd_error *error) {
    dcd_sequence *s = calloc(1, sizeof *s);
    if (!s) return fail_no_memory(error);
    s->client = client;
    s->id = ++client->receiver.last_id;
    dcd_code code;
    do code = ask_to_open(s, model, parent, length, error);
    while (code == DCD_OUTCOME_UNKNOWN);
    /* Untouched pages cost nothing, and the tokens never move, so a caller may feed them back. */
    if (code == DCD_OK) s->tokens = malloc((size_t)s->context * sizeof *s->tokens);
    if (!s->tokens) {
        if (code == DCD_OK) ask_to_close(s);
        free(s);
        return code == DCD_OK ? fail_no_memory(error) : code;
    }
    if (parent) append(s, parent->tokens, length);
    client->references++;
    receiver_add(s);
    *opened = s;
    return DCD_OK;
}

dcd_code dcd_sequence_open(dcd_client *client, const char *model, dcd_sequence **sequence,
                           dcd_error *error) {
    REQUIRE(sequence);
    *sequence = NULL;
    REQUIRE(model);
    TRY(client_check(client, error));
    return open_sequence(client, model, NULL, 0, sequence, error);
}

static dcd_code check_length(const dcd_sequence *s, size_t *length, dcd_error *error) {
    if (*length == DCD_ALL_TOKENS) *length = s->length;
    if (*length <= s->length) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "length: got %zu, and the sequence has %zu tokens",
                *length, s->length);
}

dcd_code dcd_sequence_fork(dcd_sequence *sequence, size_t length, dcd_sequence **fork,
                           dcd_error *error) {
    REQUIRE(fork);
    *fork = NULL;
    TRY(check_sequence(sequence, error));
    TRY(check_length(sequence, &length, error));
    return open_sequence(sequence->client, NULL, sequence, length, fork, error);
}

void dcd_sequence_close(dcd_sequence *sequence) {
    if (check_sequence(sequence, NULL) != DCD_OK) return;
    receiver_remove(sequence);
    ask_to_close(sequence);
    client_release(sequence->client);
    free(sequence->tokens);
    free(sequence->queue);
    free(sequence);
}

uint64_t dcd_sequence_id(const dcd_sequence *sequence) { return sequence ? sequence->id : 0; }

int32_t dcd_sequence_vocabulary(const dcd_sequence *sequence) {
    return sequence ? sequence->vocabulary : 0;
}

int32_t dcd_sequence_context(const dcd_sequence *sequence) {
    return sequence ? sequence->context : 0;
}

const int32_t *dcd_sequence_tokens(const dcd_sequence *sequence, size_t *count) {
    if (count) *count = sequence ? sequence->length : 0;
    return sequence ? sequence->tokens : NULL;
}

/* ---- Turns ---- */

typedef struct turn {
    const int32_t *tokens;
    size_t count, rows;
    float *logits;
    const dcd_generation *generation;
} turn;

static void put_generation(wire_writer *m, const dcd_generation *g, int32_t vocabulary) {
    if (g->max_tokens || g->prompt_only)
        wire_put_int(m, "max_tokens", g->prompt_only ? 0 : g->max_tokens);
    wire_put_sampling(m, &g->sampling);
    if (g->seeded) wire_put_uint(m, "seed", g->seed);
    if (g->stop_tokens) wire_put_token_list(m, "stop_tokens", g->stop_tokens, g->stop_count);
    if (g->bias_count > 0) {
        wire_put_bytes(m, "bias_tokens", g->bias_tokens, g->bias_count * sizeof(int32_t));
        wire_put_bytes(m, "biases", g->biases, g->bias_count * sizeof(float));
    }
    if (g->mask) wire_put_bytes(m, "mask", g->mask, mask_bytes(vocabulary));
    if (g->mask_each) wire_put_bool(m, "mask_each", true);
    if (g->logprobs) wire_put_bool(m, "logprobs", true);
    if (g->top_logprobs) wire_put_int(m, "top_logprobs", g->top_logprobs);
    if (g->prompt_logprobs) wire_put_bool(m, "prompt_logprobs", true);
}

static dcd_code ask_for_turn(const dcd_sequence *s, uint64_t number, const turn *t,
                             dcd_error *error) {
    dcd_request *request;
    TRY(begin(s, t->generation ? "generate" : "feed", &request, error));
    wire_writer *m = &request->message;
    wire_put_uint(m, "turn", number);
    wire_put_uint(m, "at", s->length);
    if (t->count > 0) wire_put_bytes(m, "tokens", t->tokens, t->count * sizeof(int32_t));
    if (t->rows > 0) wire_put_uint(m, "logits", t->rows);
    if (t->generation) put_generation(m, t->generation, s->vocabulary);
    return request_complete(request, error);
}

/* The tokens have been checked. If it fails, they are as they were. */
static dcd_code send_turn(dcd_sequence *s, const turn *t, dcd_error *error) {
    s->unscored = t->generation && t->generation->prompt_logprobs ? t->count : 0;
    const size_t end = s->length + t->count,
                 first = t->rows ? end + 1 - t->rows : end - s->unscored;
    const uint64_t number = receiver_begin_turn(s, (int64_t)first, t->logits, t->rows);
    dcd_code code;
    do code = ask_for_turn(s, number, t, error);
    while (code == DCD_OUTCOME_UNKNOWN);
    s->generating = code == DCD_OK && t->generation;
    if (code == DCD_OK) s->running = t->generation || t->rows > 0;
    if (code == DCD_TIMEOUT || code == DCD_DISCONNECTED) s->running = true;
    if (code == DCD_OK) append(s, t->tokens, t->count);
    if (code != DCD_OK) receiver_begin_turn(s, 0, NULL, 0);
    return code;
}

dcd_code dcd_truncate(dcd_sequence *sequence, size_t length, dcd_error *error) {
    TRY(check_sequence(sequence, error));
    TRY(check_length(sequence, &length, error));
    if (length == sequence->length && !sequence->running) return DCD_OK;
    sequence->length = length;
    return send_turn(sequence, &(turn){0}, error);
}

dcd_code dcd_cancel(dcd_sequence *sequence, dcd_error *error) {
    return dcd_truncate(sequence, DCD_ALL_TOKENS, error);
}

/* After a refusal, the generation before it would run on unheard. */
static dcd_code undo_if_failed(dcd_sequence *s, size_t length, dcd_code code) {
    if (code == DCD_OK) return code;
    if (code != DCD_DISCONNECTED) dcd_truncate(s, length, NULL);
    s->length = length;
    return code;
}

/* The daemon checks the same, but may get the tokens in parts. */
static dcd_code check_tokens(dcd_sequence *s, const int32_t *tokens, size_t count,
                             dcd_error *error) {
    if (count > 0) REQUIRE(tokens);
    if (count > (size_t)s->context - s->length)
        return fail(error, DCD_LIMIT,
                    "the sequence would have %zu tokens, and the model's context is %d",
                    s->length + count, s->context);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || tokens[i] >= s->vocabulary)
            return fail(error, DCD_BAD_ARGUMENT,
                        "tokens[%zu] = %d is outside the model's vocabulary, 0 to %d", i, tokens[i],
                        s->vocabulary - 1);
    return DCD_OK;
}

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

/* In as many parts as it takes for the tokens and the logits to fit messages. */
static dcd_code feed(dcd_sequence *s, const int32_t *tokens, size_t count, size_t rows,
                     float *logits, dcd_error *error) {
    const client_limits limits = client_limits_now(s->client);
    const size_t width = (size_t)s->vocabulary, most_tokens = limits.inline_bytes / sizeof *tokens;
    const size_t most_rows = most_tokens > width ? most_tokens / width : 1;
    do {
        const size_t plain = smaller(count - rows, most_tokens);
        const size_t with_rows =
            plain < count - rows ? 0 : smaller(smaller(rows, most_rows), most_tokens - plain);
        const turn part = {tokens, plain + with_rows, with_rows, logits, NULL};
        TRY(send_turn(s, &part, error));
        if (part.rows > 0) {
            TRY(receiver_await_logits(s, error));
            s->running = false;
            logits += part.rows * width;
        }
        if (part.count > 0) tokens += part.count;
        count -= part.count;
        rows -= part.rows;
    } while (count > 0);
    return DCD_OK;
}

dcd_code dcd_feed_logits(dcd_sequence *sequence, const int32_t *tokens, size_t count, size_t rows,
                         float *logits, dcd_error *error) {
    TRY(check_sequence(sequence, error));
    if (rows > 0) REQUIRE(logits);
    if (rows > count)
        return fail(error, DCD_BAD_ARGUMENT, "%zu rows of logits need as many tokens, and got %zu",
                    rows, count);
    const size_t length = sequence->length;
    TRY(undo_if_failed(sequence, length, check_tokens(sequence, tokens, count, error)));
    return undo_if_failed(sequence, length, feed(sequence, tokens, count, rows, logits, error));
}

dcd_code dcd_feed(dcd_sequence *sequence, const int32_t *tokens, size_t count, dcd_error *error) {
    return dcd_feed_logits(sequence, tokens, count, 0, NULL, error);
}

dcd_code dcd_generate(dcd_sequence *sequence, const dcd_generation *generation, dcd_error *error) {
    TRY(check_sequence(sequence, error));
    dcd_generation g = {0};
    if (generation)
        TRY(copy_sized(&g, sizeof g, SIZE_UP_TO(dcd_generation, prompt_only), generation,
                       "generation", "DCD_GENERATION()", error));
    if (g.stop_count > 0) REQUIRE(g.stop_tokens);
    if (g.bias_count > 0) REQUIRE(g.bias_tokens && g.biases);
    const size_t length = sequence->length;
    TRY(undo_if_failed(sequence, length, check_tokens(sequence, g.prompt, g.prompt_count, error)));
    const turn whole = {g.prompt, g.prompt_count, .generation = &g};
    return undo_if_failed(sequence, length, send_turn(sequence, &whole, error));
}

dcd_code dcd_next(dcd_sequence *sequence, int timeout_ms, dcd_token *token, dcd_error *error) {
    TRY(check_sequence(sequence, error));
    REQUIRE(token);
    if (!sequence->generating)
        return fail(error, DCD_BAD_ARGUMENT, "the sequence is not generating");
    TRY(receiver_next(sequence, timeout_ms, token, error));
    if (sequence->unscored > 0)
        sequence->unscored--;
    else if (sequence->length < (size_t)sequence->context)
        append(sequence, &token->id, 1);
    sequence->generating = sequence->running = token->end == DCD_END_NONE;
    return DCD_OK;
}

dcd_code dcd_allow(dcd_sequence *sequence, const uint32_t *mask, dcd_error *error) {
    TRY(check_sequence(sequence, error));
    REQUIRE(mask);
    for (bool again = false;; again = true) {
        dcd_request *request;
        TRY(begin(sequence, "allow", &request, error));
        wire_put_uint(&request->message, "at", sequence->length);
        wire_put_bytes(&request->message, "mask", mask, mask_bytes(sequence->vocabulary));
        const dcd_code code = request_complete(request, error);
        if (code != DCD_OUTCOME_UNKNOWN) return again && code == DCD_EXISTS ? DCD_OK : code;
    }
}
