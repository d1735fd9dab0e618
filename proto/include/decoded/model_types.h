/* The vocabulary of whole models, which the daemon and its clients share. See decoded/models.h. */
#ifndef DECODED_MODEL_TYPES_H
#define DECODED_MODEL_TYPES_H

#include <decoded/types.h>

enum { DCD_MAX_STOP_TOKENS = 64, DCD_MAX_TOP_LOGPROBS = 20, DCD_MAX_MODEL_NAME = 255 };

/* How a token is chosen. All zeros is greedy; elsewhere too, zero switches a setting off. */
typedef struct dcd_sampling {
    float temperature;
    int32_t top_k;
    float top_p, min_p;
    float presence_penalty, frequency_penalty; /* on the tokens of this generation */
    float repetition_penalty;                  /* on all tokens of the sequence */
} dcd_sampling;

/* Start from DCD_MODEL_SPEC(). Zero means the default. */
typedef struct dcd_model_spec {
    size_t size; /* sizeof(dcd_model_spec) */
    char name[DCD_MAX_MODEL_NAME + 1];
    char family[64];   /* for people to read */
    char source[1024]; /* where it came from, so that a frontend can find its tokenizer */
    int32_t vocabulary;
    int32_t context;     /* the most tokens of a sequence */
    int32_t page_tokens; /* default 64 */
    int32_t end_token_count;
    int32_t end_tokens[DCD_MAX_STOP_TOKENS];
    dcd_sampling sampling;  /* what its makers recommend. The daemon only passes it on */
    int64_t pool_tokens;    /* the pool's room, for all sequences; default: by the free memory */
    int32_t pool_sequences; /* how many can be in the pool at once; default: likewise */
    uint64_t weight_bytes;  /* an estimate, so that what cannot fit is refused before loading */
} dcd_model_spec;

#define DCD_MODEL_SPEC(...)                                                                        \
    { .size = sizeof(dcd_model_spec), __VA_ARGS__ }

/* Why a generation ended. */
typedef enum dcd_end {
    DCD_END_NONE,       /* more tokens follow */
    DCD_END_STOP_TOKEN, /* this is one, and is part of the sequence */
    DCD_END_MAX_TOKENS,
    DCD_END_CONTEXT /* the sequence is as long as the model allows */
} dcd_end;

/* Open extents of a pool. types.h has the others. */
enum { DCD_PAGES = -4, DCD_SLOTS = -5 };

/* What the daemon fills in for each pass. All are i32. */
typedef enum dcd_pass_input {
    DCD_PASS_TOKEN_IDS,   /* [T]; -1 for padding */
    DCD_PASS_POSITIONS,   /* [T] within the sequence; 0 for padding */
    DCD_PASS_CACHE_SLOTS, /* [T] page * page_tokens + row; -1 for padding */
    DCD_PASS_BLOCK_TABLE, /* [B, pages of the context] */
    DCD_PASS_LENGTHS,     /* [B] with this pass's tokens; 0 for padding */
    DCD_PASS_STARTS,      /* [B + 1] each sequence's first token: qo_indptr, cu_seqlens */
    DCD_PASS_STATE_SLOTS, /* [B]; -1 for padding */
    DCD_PASS_ROWS,        /* [B] the tokens that need logits, as `ids` for embed; -1 for padding */
    DCD_PASS_INPUT_COUNT
} dcd_pass_input;

#endif
