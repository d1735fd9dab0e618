/* What the references of rope, mla_append and gqa_append share. */
#ifndef DECODED_TESTS_HEADS_H
#define DECODED_TESTS_HEADS_H

#include "tests/reference/walk.h"

/* These take the op's constants, and do nothing if the call lacks that tensor. */
void norm_values(const walk *w, int weight, double offset, double eps, double *values);
void turn_values(const walk *w, int positions, int interleaved, int64_t token, double *values);

/* How many tokens name each row of the cache. Blames a slot that is past it. The caller frees. */
int32_t *count_writers(walk *w, const view *slots, const view *cache);

#endif
