/* One model's sequences, and the choice of which of their tokens go into each pass. It knows no
 * device: its user runs the passes that it plans, in order, and reports what they gave.
 *
 * Since passes run in order, the batcher accounts for a pass as soon as it is planned. A page or a
 * slot can be freed and given away at once, and the next pass can be planned before the last has
 * ended: a token that is not drawn yet is read from the sequence's *seat*, its row in the sampler's
 * tables.
 *
 * Pages and slots are shared, and copied before they are written. A slot holds a recurrent state,
 * which cannot be rolled back, so a sequence also keeps a *snapshot* of the state at the end of its
 * prompt while there is room. A cache stops one token short of an idle sequence's end, because
 * drawing the next token takes a pass over the last one. */
#ifndef DECODED_DAEMON_MODEL_BATCHER_H
#define DECODED_DAEMON_MODEL_BATCHER_H

#include "daemon/model/pool.h"
#include "daemon/model/transcript.h"

#include <uthash.h>

enum { MAX_PASS_ROWS = 256, PASSES_IN_FLIGHT = 2, MAX_PASS_TABLES = 8 };

typedef struct geometry {
    int32_t vocabulary, context, page_tokens;
    int32_t pages;        /* enough for the context at least */
    int32_t slots;        /* 0 for a model with no recurrent state */
    int32_t rows;         /* the most sequences, and the most results, of a pass */
    int32_t logit_rows;   /* the most results that are whole logits */
    int32_t piece_tokens; /* the most tokens of a pass while a sequence is decoding */
    int32_t pass_tokens;  /* and otherwise */
} geometry;

/* One client's standing with the model. */
typedef struct tenant {
    uint64_t owner;
    int weight, sequences;
    double served; /* tokens over weight, beyond those of the client that is furthest behind */
    double held;   /* this and the rest are worked out for each pass */
    int admitted, queued;
    bool refused, backlogged, in_pass;
    UT_hash_handle hh;
} tenant;

typedef struct sequence {
    transcript t;
    tenant *tenant;
    void *context; /* the user's */

    /* The cache, once the planned passes have run. */
    int32_t fed, page_count, *pages;
    int32_t slot, snapshot, snapshot_length;

    /* The turn. */
    int32_t asked; /* results before this are made or planned */
    int32_t seat;
    bool open;          /* results are to come */
    bool eager;         /* fed tokens are to be read, though no result needs them yet */
    bool admitted;      /* it has the pages for all its tokens */
    bool suspect;       /* a pass failed with it, so it runs alone until its next result */
    dcd_error *failure; /* of the turn; NULL if there is none */
    float *logits;      /* the results of TURN_LOGITS */
    uint64_t begun_ns, progress_ns;

    /* A fork whose parent has yet to read their common tokens waits for that. */
    struct sequence *leader, *followers, *follower_prev, *follower_next;
    int32_t common;

    uint64_t arrival, planned_in;
    struct sequence **list, *prev, *next;
} sequence;

/* Some tokens of one sequence. The last `rows` of them give results. */
typedef struct piece {
    sequence *sequence;
    int32_t start, count, rows;
    bool wanted;    /* false once its turn is over, when `sequence` may be gone */
    bool of_logits; /* its results are */
    bool from_seat; /* its one token is drawn by the pass before */
    bool new_seat;  /* the seat's tables are to be filled */
} piece;

/* A copy that comes before the pass, and after the moves before it. */
typedef struct move {
    bool of_slot;
    int32_t from, to; /* from NONE: zeros */
} move;

typedef struct pass {
    piece pieces[MAX_PASS_ROWS]; /* those `from_seat` first, by seat */
    move moves[2 * MAX_PASS_ROWS];
    int32_t piece_count, move_count, tokens, rows, logit_rows;
    bool is_trial; /* of one suspect, with no other pass in flight */
    int weight;    /* of its clients together */
} pass;

/* By row, but for `logits`, which has only the rows of TURN_LOGITS, in order. */
typedef struct pass_results {
    const int32_t *tokens, *top_tokens;
    const float *logprobs, *top_logprobs, *logits;
} pass_results;

typedef struct batcher_counts {
    uint64_t passes, batched; /* the second sums the passes' sequences */
    uint64_t tokens_read, tokens_generated, set_aside, failures;
} batcher_counts;

typedef struct batcher_hooks {
    /* The sequence has new results, or has failed. It must not call the batcher. */
    void (*news)(sequence *s);
    /* A token was drawn, `ns` after the one before or, if it is the first, after the request. */
    void (*drawn)(void *context, bool first, uint64_t ns);
    void *context;
} batcher_hooks;

typedef struct batcher {
    geometry shape;
    batcher_hooks hooks;
    transcript_file file;
    unit_pool pages, slots;
    sequence *seats[MAX_PASS_ROWS];
    tenant *tenants;
    sequence *active; /* those with work to do, oldest first */
    sequence *idle;   /* the others that have a cache, least recently used first */
    sequence *cold;   /* the rest */
    int32_t sequence_count;
    struct candidate *candidates; /* room for MAX_TRANSCRIPTS */
    uint64_t arrivals, planned, landed;
    uint64_t held_until;           /* nothing is planned until so many passes have landed */
    pass passes[PASSES_IN_FLIGHT]; /* by number, modulo their count */
    batcher_counts counts;
} batcher;

/* ---- sequences.c ---- */

/* `fd` is the file of an earlier engine's transcripts, or -1. Destroy it after a failure too. */
dcd_code batcher_create(batcher *b, const geometry *shape, const batcher_hooks *hooks, int fd,
                        dcd_error *error);
/* Leaves the transcripts as they are, for the next engine. */
void batcher_destroy(batcher *b);

/* With a `parent`, the new sequence has its first `length` tokens. */
dcd_code sequence_open(batcher *b, uint64_t owner, int weight, uint64_t id, sequence *parent,
                       int32_t length, sequence **opened, dcd_error *error);
/* Takes up a transcript from transcripts_next. */
dcd_code sequence_restore(batcher *b, const transcript *t, int weight, uint64_t now,
                          sequence **restored, dcd_error *error);
void sequence_close(batcher *b, sequence *s);
/* Ends the last turn. The request has been checked. */
dcd_code sequence_begin_turn(batcher *b, sequence *s, const turn_request *r, uint64_t now,
                             dcd_error *error);
/* The client has the results before `position`. */
void sequence_received(sequence *s, int32_t position);

/* Each ends the oldest pass in flight. */
void batcher_land(batcher *b, const pass_results *results, uint64_t now);
void batcher_fail(batcher *b, const dcd_error *error);

/* ---- planner.c ---- */

/* NULL if there is nothing to run, or no room for another pass in flight. A piece's sequence has
 * the pages, slot and seat for it until the batcher is next called. While `active` is not empty,
 * ask again from time to time: a sequence that waits long for its client gives way. */
const pass *batcher_plan(batcher *b, uint64_t now);

/* The dense tables, a vocabulary wide, that a seat needs for the turn. */
static inline bool turn_counts_tokens(const turn *t) {
    const dcd_sampling *s = &t->sampling;
    return s->presence_penalty != 0 || s->frequency_penalty != 0 || s->repetition_penalty != 0;
}
static inline int turn_tables(const turn *t) { return turn_counts_tokens(t) + (t->bias_count > 0); }

#endif
