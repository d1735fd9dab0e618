/* What a sequence holds of the pools, for the batcher's own files. */
#ifndef DECODED_DAEMON_MODEL_CACHE_H
#define DECODED_DAEMON_MODEL_CACHE_H

#include "daemon/model/batcher.h"

/* A sequence that has waited so long for a mask or a reader counts as idle, and one that has waited
 * so long for room is overtaken no more. */
#define PATIENCE_NS 1000000000U

typedef struct candidate {
    sequence *sequence;
    double rank;
    int32_t tokens; /* that it could give to a pass */
} candidate;

static inline int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }
static inline int32_t most(int32_t a, int32_t b) { return a > b ? a : b; }

static inline int32_t pages_for(const batcher *b, int32_t tokens) {
    return (tokens + b->shape.page_tokens - 1) / b->shape.page_tokens;
}

/* ---- cache.c ---- */

/* Keeps as much as it can of the cache of the first `length` tokens. */
void cache_rewind(batcher *b, sequence *s, int32_t length);
/* How many free pages and slots it takes to write up to `end`. */
int32_t cache_pages_needed(const batcher *b, const sequence *s, int32_t end);
int32_t cache_slots_needed(const batcher *b, const sequence *s);
/* Takes them, and adds to the pass what has to be copied. */
void cache_extend(batcher *b, sequence *s, int32_t end, pass *p);
void seat_release(batcher *b, sequence *s);

/* Gives a sequence with no cache that of the first `length` tokens of another, now or once the
 * other has read them. */
void cache_inherit(batcher *b, sequence *heir, sequence *parent, int32_t length);
/* Passes the cache on to the followers that it is long enough for. */
void followers_serve(batcher *b, sequence *leader);
/* Before all but `kept` of its tokens change: a sequence stops leading or following past them. */
void followers_part(batcher *b, sequence *s, int32_t kept);

/* Puts the sequence on the list that its state asks for. */
void sequence_file(batcher *b, sequence *s);

/* ---- room.c ---- */

/* Whether it has waited long for its client, and no fork waits for it. */
bool is_stalled(const sequence *s, uint64_t now);
/* Takes from others, if it is fair, until the sequence can write up to `end`. */
bool make_room(batcher *b, sequence *s, int32_t end, uint64_t now);

#endif
