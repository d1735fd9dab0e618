/* Slabs: one descriptor's worth of memory in one of an account's pools, or one import.
 *
 * A slab is never shared with or passed on to another account, since a mapping of it may outlive
 * the first. It goes with its last buffer. Memory limits count whole slabs.
 *
 * A mapping shows a whole slab. So one of mappable weights is first its owner's to fill, and then,
 * from its first publish on, *exposed*: it holds only what has been published, and gets more only
 * as copies that a publish makes. Small tensors have slabs of their own there, so that one that
 * stays does not keep the room of large ones that are replaced. */
#ifndef DECODED_DAEMON_MEMORY_SLABS_H
#define DECODED_DAEMON_MEMORY_SLABS_H

#include "daemon/memory/extents.h"
#include "daemon/memory/heap.h"

typedef struct slab {
    uint64_t id;
    heap *heap;
    account *owner; /* NULL once that is gone and only published buffers remain */
    uint64_t owner_id;
    pool pool;
    slab_mapping mapping;
    uint64_t charged; /* bytes counted against the limits */
    bool mapped, recorded;
    bool by_ipc;

    /* Of mappable weights. */
    bool exposed, for_small;
    bool soiled;      /* a buffer that was never published has left its bytes */
    bool has_readers; /* an unknown process may map any range, so none is used twice */
    uint64_t offered; /* of its bytes, by the publish in progress */

    uint8_t ipc_handle[IPC_HANDLE_BYTES];
    extents space;
    uint64_t buffers;
    uint64_t zero_from; /* no buffer has ever reached beyond this offset */
    uv_work_t release;
    account *releaser; /* another account than its owner that waits for that */
    UT_hash_handle hh;
    struct slab *prev, *next; /* in its owner's pool */
} slab;

/* Takes a range from one of the account's slabs, or from a new one that is not mapped yet. */
dcd_code slab_find_room(account *a, pool from, bool exposed, uint64_t size, slab **found,
                        uint64_t *offset, dcd_error *error);
/* Makes the slab the first that slab_find_room tries. */
void slab_prefer(slab *s);
bool slabs_have_exposed_room(account *a, uint64_t size);
/* Each sets its flag, and tells the keeper. */
void slab_expose(slab *s);
void slab_soil(slab *s);
void slab_gain_readers(slab *s);
/* Not mapped yet. Takes the descriptor, if that is what is given, even on failure. */
dcd_code slab_for_import(account *a, const uint8_t *ipc_handle, const slab_mapping *descriptor,
                         slab **made, dcd_error *error);
/* Tells the keeper of a mapped slab, once. */
void slab_record(slab *s);
/* The memory is given back on a worker. Then the owner is told, and so is `releaser` if it is not
 * NULL. */
void slab_release(slab *s, account *releaser);
/* Leaves to the heap the slabs that outlive an account. */
void slabs_forget_account(account *a);

/* These two block, so they run on a worker. */
dcd_code slab_map(slab *s, dcd_error *error);
dcd_code zero_and_wait(const backend *api, char *target, uint64_t bytes, dcd_error *error);

record_reader slab_restore; /* of a heap */
slab *slab_with_id(heap *h, uint64_t id);
void slabs_end_restore(heap *h);

#endif
