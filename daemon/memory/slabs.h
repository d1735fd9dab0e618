/* Slabs: one descriptor's worth of memory in one of a client's pools, or one import.
 *
 * A slab is never shared with or passed on to another client, since a mapping of it may outlive the
 * first. It goes with its last buffer. Memory limits count whole slabs. */
#ifndef DECODED_DAEMON_MEMORY_SLABS_H
#define DECODED_DAEMON_MEMORY_SLABS_H

#include "daemon/engine.h"

typedef struct slab {
    uint64_t id;
    engine *engine;
    client *owner; /* NULL once the client is gone and only published buffers remain */
    pool pool;
    slab_mapping mapping;
    uint64_t charged; /* bytes counted against the limits */
    bool mapped, recorded;
    bool by_ipc;
    bool has_readers; /* any process may still map any range, so none is used twice */
    uint8_t ipc_handle[IPC_HANDLE_BYTES];
    extents space;
    uint64_t buffers;
    uint64_t zero_from; /* no buffer has ever reached beyond this offset */
    uv_work_t release;
    client *releaser; /* another client than its owner that waits for that */
    UT_hash_handle hh;
    struct slab *prev, *next; /* in its owner's pool */
} slab;

/* Takes a range from one of the client's slabs, or from a new one that is not mapped yet. */
dcd_code slab_find_room(client *c, pool from, uint64_t size, slab **found, uint64_t *offset,
                        dcd_error *error);
/* Makes the slab the first that slab_find_room tries. */
void slab_prefer(slab *s);
/* Not mapped yet. Takes the descriptor, if that is what is given, even on failure. */
dcd_code slab_for_import(client *c, const uint8_t *ipc_handle, const slab_mapping *descriptor,
                         slab **made, dcd_error *error);
/* Tells the keeper of a mapped slab, once. */
void slab_record(slab *s);
/* The memory is given back on a worker; client_settle is called for those who wait after that. */
void slab_release(slab *s);
/* Leaves to the engine the slabs that outlive a client. */
void slabs_forget_client(client *c);

/* These two block, so they run on a worker. A NULL `source` fills with zeros. */
dcd_code slab_map(slab *s, dcd_error *error);
dcd_code fill_and_wait(const backend *api, char *target, const char *source, uint64_t bytes,
                       dcd_error *error);

/* Takes `*fd` and leaves -1 there. */
dcd_code slab_restore(engine *e, uint64_t id, const wire_value *record, int *fd, dcd_error *error);
slab *slab_with_id(engine *e, uint64_t id);
void slabs_end_restore(engine *e);

#endif
