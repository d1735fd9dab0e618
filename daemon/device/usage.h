/* Counters that the device thread adds to and the loop thread reads, with no lock between them, so
 * that the stats answer while the GPU is stuck. */
#ifndef DECODED_DAEMON_DEVICE_USAGE_H
#define DECODED_DAEMON_DEVICE_USAGE_H

#include "kernels/program/planner.h"

#include <stdatomic.h>

typedef _Atomic uint64_t counter;

static inline void count_up(counter *c, uint64_t amount) {
    atomic_fetch_add_explicit(c, amount, memory_order_relaxed);
}
static inline void count_down(counter *c, uint64_t amount) {
    atomic_fetch_sub_explicit(c, amount, memory_order_relaxed);
}
static inline uint64_t count_of(const counter *c) {
    return atomic_load_explicit(c, memory_order_relaxed);
}

/* Bucket i counts times of at most 2^i microseconds that no earlier one does; the last, the rest.
 */
enum { HISTOGRAM_BUCKETS = 22 };

typedef struct histogram {
    counter buckets[HISTOGRAM_BUCKETS];
    counter sum_ns;
} histogram;

static inline void observe_many(histogram *h, uint64_t ns, uint64_t times) {
    const uint64_t us = (ns + 999) / 1000;
    const int bucket = us <= 1 ? 0 : 64 - __builtin_clzll(us - 1);
    count_up(&h->buckets[bucket < HISTOGRAM_BUCKETS ? bucket : HISTOGRAM_BUCKETS - 1], times);
    count_up(&h->sum_ns, ns * times);
}
static inline void observe(histogram *h, uint64_t ns) { observe_many(h, ns, 1); }

typedef struct usage {
    counter calls, bytes; /* of calls that ran */
    counter errors[CODE_COUNT];
    histogram queue, gpu;
} usage;

typedef struct device_stats {
    usage ops[OP_COUNT];
    plan_counts plans;
    counter workspace_bytes;
    counter merged_passes, merged_calls, doorbell_runs;
} device_stats;

#endif
