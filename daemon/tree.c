#include "daemon/tree.h"

#include <stddef.h>

/* A parent outranks its children. The address, well mixed, serves as the random rank. */
static uint64_t rank_of(const tree_node *node) {
    uint64_t bits = (uintptr_t)node * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
    return bits ^ bits >> 32;
}

static bool holds(const tree_node *subtree, uint64_t value) {
    return subtree && subtree->most >= value;
}

static void sum_up(tree_node *node) {
    node->most = node->value;
    for (int side = 0; side < 2; side++)
        if (holds(node->children[side], node->most)) node->most = node->children[side]->most;
}

void tree_revalue(tree_node *node) {
    for (; node; node = node->parent) {
        const uint64_t before = node->most;
        sum_up(node);
        if (node->most == before) return;
    }
}

static tree_node **link_to(tree_node **root, const tree_node *node) {
    return node->parent ? &node->parent->children[node->parent->children[1] == node] : root;
}

/* Makes the node its parent's parent, and keeps the order. */
static void lift(tree_node **root, tree_node *node) {
    tree_node *parent = node->parent;
    const bool after = parent->children[1] == node;
    tree_node *between = node->children[!after];
    *link_to(root, parent) = node;
    node->parent = parent->parent;
    node->children[!after] = parent;
    parent->parent = node;
    parent->children[after] = between;
    if (between) between->parent = parent;
    sum_up(parent);
    sum_up(node);
}

void tree_attach(tree_node **root, tree_node *parent, bool after, tree_node *node) {
    *node = (tree_node){node->key, node->value, .most = node->value, .parent = parent};
    *(parent ? &parent->children[after] : root) = node;
    tree_revalue(parent);
    while (node->parent && rank_of(node) > rank_of(node->parent)) lift(root, node);
}

void tree_insert(tree_node **root, tree_node *node) {
    tree_node *parent = NULL;
    for (tree_node *at = *root; at; at = at->children[node->key >= at->key]) parent = at;
    tree_attach(root, parent, parent && node->key >= parent->key, node);
}

void tree_remove(tree_node **root, tree_node *node) {
    tree_node *const *children = node->children;
    while (children[0] && children[1])
        lift(root, children[rank_of(children[1]) > rank_of(children[0])]);
    tree_node *child = children[children[1] != NULL];
    *link_to(root, node) = child;
    if (child) child->parent = node->parent;
    tree_revalue(node->parent);
}

tree_node *tree_next(const tree_node *node) {
    tree_node *next = node->children[1];
    if (next) {
        while (next->children[0]) next = next->children[0];
        return next;
    }
    while (node->parent && node->parent->children[1] == node) node = node->parent;
    return node->parent;
}

tree_node *tree_last_up_to(tree_node *root, uint64_t key) {
    tree_node *last = NULL;
    for (tree_node *at = root; at; at = at->children[at->key <= key])
        if (at->key <= key) last = at;
    return last;
}

tree_node *tree_first_worth(tree_node *root, uint64_t value) {
    for (tree_node *at = root; holds(at, value);) {
        const bool earlier = holds(at->children[0], value);
        if (!earlier && at->value >= value) return at;
        at = at->children[!earlier];
    }
    return NULL;
}

bool tree_reaches(const tree_node *root, uint64_t key, uint64_t value) {
    for (const tree_node *at = root; at; at = at->children[at->key <= key])
        if (at->key <= key && (at->value >= value || holds(at->children[0], value))) return true;
    return false;
}
