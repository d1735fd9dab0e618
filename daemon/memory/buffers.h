/* Buffers: ranges of slabs, which clients name by handle. A buffer goes when it has no owner, no
 * published name and no pin. */
#ifndef DECODED_DAEMON_MEMORY_BUFFERS_H
#define DECODED_DAEMON_MEMORY_BUFFERS_H

#include "daemon/memory/slabs.h"

typedef struct buffer {
    uint64_t id; /* its handle */
    slab *slab;
    uint64_t offset, size;
    account *owner;       /* NULL once freed */
    tree_node *published; /* a range for each name: the key is its offset, the value its end */
    uint64_t pins;
    struct buffer *twin; /* an uncommitted copy, with which it trades places when it is sealed */
    uid_t publisher;
    bool sealed, recorded;
    bool dirty; /* it has yet to be zeroed */
    UT_hash_handle hh;
    struct buffer *prev, *next;
} buffer;

static inline char *buffer_address(const buffer *b) { return b->slab->mapping.device + b->offset; }

/* A new buffer takes three steps, because the driver is slow and the loop must not wait for it:
 * reserve (or reserve_import) on the loop, realize on a worker unless it is ready, and commit on
 * the loop. It comes pinned, so unpinning it at any point abandons it. */
dcd_code buffer_reserve(account *a, pool from, uint64_t size, buffer **reserved, dcd_error *error);
/* For what a publish copies. */
dcd_code buffer_reserve_copy(account *a, pool from, uint64_t size, buffer **reserved,
                             dcd_error *error);
/* Exactly one of `ipc_handle` and `descriptor` is given; the descriptor is taken in any case. A
 * `size` of 0 means the rest of the allocation. */
dcd_code buffer_reserve_import(account *a, const uint8_t *ipc_handle,
                               const slab_mapping *descriptor, uint64_t offset, uint64_t size,
                               buffer **reserved, dcd_error *error);
static inline bool buffer_is_ready(const buffer *b) { return b->slab->mapped && !b->dirty; }
/* Blocks. Zeroes the buffer. */
dcd_code buffer_realize(buffer *b, dcd_error *error);
void buffer_commit(buffer *b, account *owner);

/* One of the account's own, or a published one. With no account, any buffer. */
dcd_code buffer_find(const heap *h, const account *a, uint64_t handle, buffer **found,
                     dcd_error *error);
/* That the range is in the buffer, and within one published tensor unless the buffer is the
 * account's own or there is no account. */
dcd_code buffer_check_access(const buffer *b, const account *a, uint64_t offset, uint64_t size,
                             dcd_error *error);

void buffer_seal(buffer *b, uid_t publisher);
/* Lets everyone read a range of a sealed buffer, until buffer_unname is given the same node. */
void buffer_name(buffer *b, tree_node *range, uint64_t offset, uint64_t size);
/* Each of these may release the buffer, and its slab with it: see slab_release for `releaser`. */
void buffer_disown(buffer *b, account *releaser);
void buffer_unpin(buffer *b, account *releaser);
void buffer_unname(buffer *b, tree_node *range, account *releaser);

/* The pins of one request or step. */
typedef struct pin_list {
    buffer **buffers;
    size_t count, room;
} pin_list;

dcd_code pins_add(pin_list *pins, buffer *b, dcd_error *error);
/* Takes over the pin that a reserved buffer comes with, even on failure. */
dcd_code pins_adopt(pin_list *pins, buffer *reserved, dcd_error *error);
void pins_release(pin_list *pins, account *releaser);

/* Of a heap. Pinned until `buffers_end_restore` releases what nothing holds. */
record_reader buffer_restore;
void buffers_end_restore(heap *h);

#endif
