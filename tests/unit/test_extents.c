/* Free ranges and published ranges, against a map of bytes. */
#include "daemon/memory/extents.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

enum { UNITS = 500, ROUNDS = 20000 };

static int first_fit(const bool *taken, int units) {
    for (int at = 0, run = 0; at < UNITS; at++) {
        run = taken[at] ? 0 : run + 1;
        if (run == units) return at + 1 - units;
    }
    return -1;
}

static void ranges_are_first_fit_and_join_again(void **state) {
    (void)state;
    bool taken[UNITS] = {0};
    int sizes[UNITS] = {0}; /* of the range that starts at each unit */
    unsigned seed = 1;
    extents space;
    assert_true(extents_init(&space, UNITS * EXTENT_ALIGNMENT));
    for (int round = 0; round < ROUNDS; round++) {
        int at = rand_r(&seed) % UNITS;
        const int units = 1 + rand_r(&seed) % 6;
        uint64_t offset = (uint64_t)at * EXTENT_ALIGNMENT;
        const uint64_t bytes = (uint64_t)units * EXTENT_ALIGNMENT - 3;
        if (sizes[at]) {
            extents_give_back(&space, offset, (uint64_t)sizes[at] * EXTENT_ALIGNMENT);
            memset(taken + at, false, (size_t)sizes[at]);
            sizes[at] = 0;
            continue;
        }
        if (round % 4) {
            const bool vacant = at + units <= UNITS && !memchr(taken + at, true, (size_t)units);
            assert_int_equal(extents_take_at(&space, offset, bytes), vacant);
            if (!vacant) continue;
        } else {
            at = first_fit(taken, units);
            assert_int_equal(extents_take(&space, bytes, &offset), at >= 0);
            if (at < 0) continue;
            assert_int_equal(offset, at * EXTENT_ALIGNMENT);
        }
        memset(taken + at, true, (size_t)units);
        sizes[at] = units;
    }
    extents_destroy(&space);
}

static void a_tree_finds_a_range_that_holds_another(void **state) {
    (void)state;
    tree_node nodes[UNITS / 10] = {0}, *root = NULL;
    unsigned seed = 2;
    for (int round = 0; round < ROUNDS; round++) {
        tree_node *node = &nodes[rand_r(&seed) % (UNITS / 10)];
        const uint64_t begin = (uint64_t)rand_r(&seed) % UNITS, end = begin + 1 + begin * 7 % 40;
        bool held = false;
        for (const tree_node *each = nodes; each < nodes + UNITS / 10; each++)
            held |= each->key <= begin && each->value >= end;
        assert_int_equal(tree_reaches(root, begin, end), held);
        if (node->value) tree_remove(&root, node);
        *node = (tree_node){.key = begin, .value = node->value ? 0 : end};
        if (node->value) tree_insert(&root, node);
    }
}

/* Restoring every other buffer of a slab takes ranges in rising order. */
static void many_ranges_in_order_make_a_shallow_tree(void **state) {
    (void)state;
    enum { RANGES = 100000, MOST_DEPTH = 80 };
    extents space;
    assert_true(extents_init(&space, 2 * RANGES * EXTENT_ALIGNMENT));
    for (uint64_t i = 0; i < RANGES; i++)
        assert_true(extents_take_at(&space, 2 * i * EXTENT_ALIGNMENT, 1));
    int count = 0;
    for (const tree_node *range = tree_first_worth(space.free, 0); range;
         range = tree_next(range)) {
        int depth = 0;
        for (const tree_node *above = range; above; above = above->parent) depth++;
        assert_in_range(depth, 1, MOST_DEPTH);
        count++;
    }
    assert_int_equal(count, RANGES);
    extents_destroy(&space);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranges_are_first_fit_and_join_again),
        cmocka_unit_test(a_tree_finds_a_range_that_holds_another),
        cmocka_unit_test(many_ranges_in_order_make_a_shallow_tree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
