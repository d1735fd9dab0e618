/* libdecoded: whole models, and the sequences that run on them. docs/models.md is the guide, and
 * the rules at the top of decoded.h hold here too. The daemon sees token numbers, never text. */
#ifndef DECODED_MODELS_H
#define DECODED_MODELS_H

#include <decoded/decoded.h>
#include <decoded/model_types.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Models ---- */

/* Later versions add fields at the end. */
typedef struct dcd_model_entry {
    const dcd_model_spec *spec; /* with the defaults filled in */
    uint64_t weight_bytes, pool_bytes;
    int64_t uid;       /* of the publisher; -1 for a remote one */
    int32_t recurrent; /* 1 if its sequences have a state, which cannot be rolled back */
} dcd_model_entry;

/* `entry` lasts until this returns. A nonzero result ends the listing. It may use the client. */
typedef int dcd_model_visitor(const dcd_model_entry *entry, void *context);

/* Visits the model of that name (DCD_NOT_FOUND without one), or for NULL all models in order. */
dcd_code dcd_model_list(dcd_client *client, const char *name, dcd_model_visitor *visit,
                        void *context, dcd_error *error);
/* For whoever could remove a published name of the same publisher. Its sequences then answer
 * DCD_NOT_FOUND, and must still be closed. */
dcd_code dcd_model_remove(dcd_client *client, const char *name, dcd_error *error);

/* For whoever could remove the model. With `again`, its next pass is timed call by call, which
 * takes some milliseconds more. Without, `*json` gets that profile, to be given to dcd_stats_free,
 * or NULL until there is one. docs/model-benchmarks.md has its fields. */
dcd_code dcd_model_profile(dcd_client *client, const char *name, int again, char **json,
                           dcd_error *error);

/* ---- Sequences ---- */

/* A list of tokens, and the model's cache of them. It is its client's alone, and for one thread at
 * a time. An idle sequence's cache gives way when the pool is needed, and is computed again when
 * the sequence is next used; the caller notices only the time. */
typedef struct dcd_sequence dcd_sequence;

dcd_code dcd_sequence_open(dcd_client *client, const char *model, dcd_sequence **sequence,
                           dcd_error *error);
/* A second sequence with the first `length` tokens (DCD_ALL_TOKENS: all), sharing their pages. */
dcd_code dcd_sequence_fork(dcd_sequence *sequence, size_t length, dcd_sequence **fork,
                           dcd_error *error);
/* Frees it at once, also while it generates. Every sequence must be closed. NULL is fine. */
void dcd_sequence_close(dcd_sequence *sequence);

/* Of the model that it was opened on, which may have replaced one of the same name. Take the size
 * of logits and masks from here. */
int32_t dcd_sequence_vocabulary(const dcd_sequence *sequence);
int32_t dcd_sequence_context(const dcd_sequence *sequence);

#define DCD_ALL_TOKENS SIZE_MAX

/* All that was fed, and all that dcd_next gave. It lasts until the sequence is next used. */
const int32_t *dcd_sequence_tokens(const dcd_sequence *sequence, size_t *count);
/* Keeps the first `length` tokens. Like every function that changes the tokens, it first ends a
 * generation at the last token that dcd_next gave. */
dcd_code dcd_truncate(dcd_sequence *sequence, size_t length, dcd_error *error);

/* Appends tokens. It returns once they are accepted; the model reads them in the background. */
dcd_code dcd_feed(dcd_sequence *sequence, const int32_t *tokens, size_t count, dcd_error *error);
/* The same, and waits for the logits after each of the last `rows` of them: [rows, vocabulary]. */
dcd_code dcd_feed_logits(dcd_sequence *sequence, const int32_t *tokens, size_t count, size_t rows,
                         float *logits, dcd_error *error);

/* Start from DCD_GENERATION(). Zero or NULL means the default. */
typedef struct dcd_generation {
    size_t size;           /* sizeof(dcd_generation) */
    const int32_t *prompt; /* is fed first, which saves a round trip */
    size_t prompt_count;
    int32_t max_tokens; /* default: until the context is full */
    dcd_sampling sampling;
    int32_t seeded; /* nonzero: `seed` counts; default: a random one */
    uint64_t seed;
    const int32_t *stop_tokens; /* default: the model's end tokens. Not NULL with count 0: none */
    size_t stop_count;
    const int32_t *bias_tokens; /* biases[i] is added to the logit of bias_tokens[i] */
    const float *biases;
    size_t bias_count;
    const uint32_t *mask; /* token t is allowed if bit t % 32 of word t / 32 is set */
    int32_t mask_each;    /* nonzero: `mask` is for one token, and each next waits for dcd_allow */
    int32_t logprobs;     /* nonzero: fill each token's `logprob` */
    int32_t top_logprobs; /* and list so many of the likeliest tokens */
    /* Nonzero: dcd_next first gives the tokens of `prompt`, with their log-probabilities. A
     * sequence's very first token has none: NaN. With `prompt_only`, nothing is generated. */
    int32_t prompt_logprobs, prompt_only;
} dcd_generation;

#define DCD_GENERATION(...)                                                                        \
    { .size = sizeof(dcd_generation), __VA_ARGS__ }

typedef struct dcd_token {
    int32_t id;
    dcd_end end;
    float logprob;
    int32_t top_count;
    int32_t top_ids[DCD_MAX_TOP_LOGPROBS]; /* the likeliest first */
    float top_logprobs[DCD_MAX_TOP_LOGPROBS];
} dcd_token;

/* Starts generating, and returns. The daemon runs on without waiting for the caller. */
dcd_code dcd_generate(dcd_sequence *sequence, const dcd_generation *generation, dcd_error *error);
/* The next token. The last one has an `end`. After DCD_TIMEOUT (a timeout of 0 polls) or
 * DCD_DISCONNECTED it can be asked for again. */
dcd_code dcd_next(dcd_sequence *sequence, int timeout_ms, dcd_token *token, dcd_error *error);
/* With `mask_each`: the mask for the token after the one that dcd_next gave last. */
dcd_code dcd_allow(dcd_sequence *sequence, const uint32_t *mask, dcd_error *error);
/* Ends the generation, if there is one, at the last token that dcd_next gave. */
dcd_code dcd_cancel(dcd_sequence *sequence, dcd_error *error);

/* For an event loop, so that one thread waits for all of a client's generations. It gives the
 * dcd_sequence_id of up to `capacity` sequences that got tokens or failed since it last named them;
 * poll each with dcd_next until DCD_TIMEOUT. Other threads may use the sequences meanwhile. */
dcd_code dcd_wait_sequences(dcd_client *client, int timeout_ms, uint64_t *ids, size_t capacity,
                            size_t *count, dcd_error *error);
uint64_t dcd_sequence_id(const dcd_sequence *sequence);

/* ---- Building a model ----
 *
 * A model is the list of calls that make one pass: a step of T tokens that belong to B sequences.
 * The daemon chooses T and B for each pass, so layouts have open extents in their place.
 * Both are padded: a padding token has id -1, and a padding sequence has no tokens.
 *
 *     dcd_tensor x = dcd_model_temporary(b, DCD_LAYOUT(DCD_BF16, DCD_TOKENS, width));
 *     DCD_OP(b, "embed", DCD_T("table", table), DCD_T("ids", ids), DCD_T("out", x));
 *
 * A builder remembers its first mistake and dcd_model_publish reports it, so nothing needs a check.
 * Except for weights, the tensors that it gives mean something only in its own calls. */

typedef struct dcd_model_builder dcd_model_builder;

/* NULL only for lack of memory, which counts as a mistake. A name that is taken is one too. */
dcd_model_builder *dcd_model_builder_new(dcd_client *client, const dcd_model_spec *spec);
/* Also frees the weights, unless they were published. NULL is fine. */
void dcd_model_builder_free(dcd_model_builder *builder);
/* The first mistake, or DCD_OK. */
dcd_code dcd_model_builder_error(const dcd_model_builder *builder, dcd_error *error);

/* Zeroed memory on the device, which the caller fills before publishing, with dcd_write or as the
 * output of calls. After a mistake its `buffer` is 0; go on building without filling it, so that a
 * model that does not fit is refused with all that it needs. */
dcd_tensor dcd_model_weight(dcd_model_builder *builder, dcd_layout layout);
/* The same, filled from `data`, which is dense. */
dcd_tensor dcd_model_constant(dcd_model_builder *builder, dcd_layout layout, const void *data);
/* Lives within a pass, from the first call that names it to the last. The layout is dense, and only
 * its first extent may be open. */
dcd_tensor dcd_model_temporary(dcd_model_builder *builder, dcd_layout layout);
/* Lives from pass to pass. The first extent is DCD_PAGES for a cache, as in [DCD_PAGES,
 * page_tokens, heads, width], or DCD_SLOTS for a state of each sequence, which starts as zeros. */
dcd_tensor dcd_model_pool(dcd_model_builder *builder, dcd_layout layout);

dcd_tensor dcd_model_input(dcd_model_builder *builder, dcd_pass_input input);

/* Views of any tensor. An axis that is open cannot be cut. A view that makes no sense is a tensor
 * that every call refuses. */
dcd_tensor dcd_slice(dcd_tensor tensor, int axis, int64_t start, int64_t count);
/* One index of an axis, without that axis. */
dcd_tensor dcd_select(dcd_tensor tensor, int axis, int64_t index);
/* An axis as two, of which the first has `count`: [T, H * D] becomes [T, H, D]. Any axis, also an
 * open one, can be split with a count of 1. */
dcd_tensor dcd_split(dcd_tensor tensor, int axis, int64_t count);
/* An axis and the next as one. */
dcd_tensor dcd_join(dcd_tensor tensor, int axis);
dcd_tensor dcd_swap(dcd_tensor tensor, int axis, int other);

/* A tensor or an option of a call. One with no name, or whose tensor is all zeros, is left out. */
typedef struct dcd_model_argument {
    const char *name;
    const dcd_tensor *tensor;
    const char *text; /* without a tensor */
    double number;    /* without either */
} dcd_model_argument;

/* Appends a call to the pass. */
void dcd_model_call(dcd_model_builder *builder, const char *op, const dcd_model_argument *arguments,
                    size_t count);

/* For C only: DCD_OP(b, "rms_norm", DCD_T("x", x), DCD_T("weight", w), DCD_N("eps", 1e-6), ...). */
#define DCD_T(argument, value)                                                                     \
    ((dcd_model_argument){.name = (argument), .tensor = (dcd_tensor[]){value}})
#define DCD_N(option, value) ((dcd_model_argument){.name = (option), .number = (double)(value)})
#define DCD_S(option, value) ((dcd_model_argument){.name = (option), .text = (value)})
#define DCD_OP(builder, op, ...)                                                                   \
    dcd_model_call((builder), (op), (dcd_model_argument[]){__VA_ARGS__},                           \
                   sizeof((dcd_model_argument[]){__VA_ARGS__}) / sizeof(dcd_model_argument))

/* Gives the model to the daemon, which checks the calls, makes the pools and appends the sampling.
 * `logits` is a whole temporary, f32 [DCD_SEQUENCES, vocabulary], for the tokens of DCD_PASS_ROWS.
 * The model outlives the client, and every client can use it. */
dcd_code dcd_model_publish(dcd_model_builder *builder, dcd_tensor logits, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
