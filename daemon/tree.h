/* A balanced search tree (a treap) whose nodes lie inside their owners. Each node knows the largest
 * `value` beneath it, so a search by value takes logarithmic time too. */
#ifndef DECODED_DAEMON_MEMORY_TREE_H
#define DECODED_DAEMON_MEMORY_TREE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct tree_node {
    uint64_t key, value; /* the owner's */
    uint64_t most;
    struct tree_node *parent, *children[2];
} tree_node;

/* In the order of `key`. */
void tree_insert(tree_node **root, tree_node *node);
/* For a tree in an order of its owner's: as a child of `parent`, where that has none. */
void tree_attach(tree_node **root, tree_node *parent, bool after, tree_node *node);
void tree_remove(tree_node **root, tree_node *node);
/* After a change of its `value`. */
void tree_revalue(tree_node *node);

/* Each gives NULL if there is no such node. */
tree_node *tree_next(const tree_node *node);
tree_node *tree_last_up_to(tree_node *root, uint64_t key);
tree_node *tree_first_worth(tree_node *root, uint64_t value);

/* Whether a node with at most that key has at least that value. */
bool tree_reaches(const tree_node *root, uint64_t key, uint64_t value);

#endif
