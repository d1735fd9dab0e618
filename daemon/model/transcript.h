/* All of a sequence that outlives the engine: its tokens, and what its client last asked for.
 *
 * A model's transcripts lie in one sparse memfd that the keeper holds, so a token is safe as soon
 * as it is stored. The engine can die between any two stores: the functions here order theirs so
 * that what is left can go on, or can take the same request again. These structs are a stored
 * format, TRANSCRIPT_FORMAT, which later engines must read.
 *
 * A *turn* is one request's work. Its *results* are numbered by the position that they predict:
 * result p is token p, drawn or scored, or else the logits that follow token p - 1. */
#ifndef DECODED_DAEMON_MODEL_TRANSCRIPT_H
#define DECODED_DAEMON_MODEL_TRANSCRIPT_H

#include "proto/wire/wire_model.h"

enum {
    TRANSCRIPT_FORMAT = 1,
    MAX_TRANSCRIPTS = 16384, /* of a model */
    UNREAD_SCORES = 8192,    /* a generation with log-probabilities waits for a reader past this */
};

typedef enum turn_kind { TURN_FEED, TURN_LOGITS, TURN_GENERATE } turn_kind;

typedef struct turn {
    uint64_t seed;
    int32_t first, limit; /* its results, unless a stop token comes first */
    int32_t prompt_end;   /* the sequence's length when it began */
    int32_t limit_end;    /* the dcd_end at `limit` */
    dcd_sampling sampling;
    int32_t logprobs, top_logprobs, masked, mask_each, bias_count, stop_count;
    int32_t stops[DCD_MAX_STOP_TOKENS];
} turn;

typedef struct score {
    float logprob;
    int32_t top_tokens[DCD_MAX_TOP_LOGPROBS];
    float top_logprobs[DCD_MAX_TOP_LOGPROBS];
} score;

typedef struct token_bias {
    int32_t token;
    float bias;
} token_bias;

typedef struct transcript_head {
    uint64_t owner; /* 0 while the place is free */
    uint64_t id, turn_number;
    int32_t length, kind;
    int32_t ready, received; /* results before these are made, and known to have arrived */
    int32_t mask_position;   /* with `mask_each`, the result that the mask is for */
    int32_t running;         /* it is in a pass, and has had no result since that was planned */
    int32_t crashes;         /* restarts that found it so, since its last result */
    int32_t unused;
    turn turn;
} transcript_head;

typedef struct transcript {
    transcript_head *head;
    int32_t *tokens;
    uint32_t *mask;
    token_bias *biases;
    score *scores; /* by position, modulo UNREAD_SCORES */
} transcript;

typedef struct transcript_file {
    int fd;
    char *memory;
    uint64_t body_bytes;
    int32_t context, vocabulary;
    int32_t lowest_free; /* no place before it is free */
} transcript_file;

/* A turn as a request gives it. The arrays need not be aligned. */
typedef struct turn_request {
    uint64_t number;
    turn_kind kind;
    int32_t at, count; /* keep `at` tokens, and append `count` */
    const void *tokens, *mask, *bias_tokens, *biases;
    turn turn;
} turn_request;

/* Takes `fd`, or with -1 makes a new file. */
dcd_code transcripts_open(transcript_file *file, int fd, int32_t context, int32_t vocabulary,
                          dcd_error *error);
void transcripts_close(transcript_file *file);
/* Steps `*place`, from 0, through the transcripts that an earlier engine left. */
bool transcripts_next(transcript_file *file, int32_t *place, transcript *found);

dcd_code transcript_create(transcript_file *file, uint64_t owner, uint64_t id,
                           const int32_t *tokens, int32_t length, transcript *created,
                           dcd_error *error);
void transcript_delete(transcript_file *file, const transcript *t);

void transcript_begin_turn(const transcript_file *file, const transcript *t, const turn_request *r);
void transcript_set_mask(const transcript_file *file, const transcript *t, const void *mask);
/* The next result of a generation. `s` is read only if the turn has log-probabilities. */
void transcript_add(const transcript *t, int32_t token, const score *s);
/* Why the generation is over, if it is. */
dcd_end transcript_end(const transcript *t);

#endif
