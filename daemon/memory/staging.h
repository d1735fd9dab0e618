/* Room for the bytes that travel in messages: pinned memory, and its twin on the device at the same
 * offsets. It is made at the start, so a call allocates nothing on the device, and shared by all
 * users, who wait their turn when it is full. Small requests have a reserve, so that large
 * transfers do not hold them up. */
#ifndef DECODED_DAEMON_MEMORY_STAGING_H
#define DECODED_DAEMON_MEMORY_STAGING_H

#include "daemon/memory/extents.h"
#include "daemon/memory/heap.h"

typedef struct staging {
    const backend *api;
    uint64_t share; /* the most that one user holds at a time */
    slab_mapping host, device;
    extents space;
    extents reserve;              /* after `space`, for small requests alone */
    struct staging_user *waiting; /* for room, oldest first */
} staging;

/* Set the first three fields, and leave the rest zero. */
typedef struct staging_user {
    staging *staging;
    /* There may be room now. Returns false if what waited is waiting still. */
    bool (*retry)(void *context);
    void *context;
    uint64_t bytes;
    bool waits;
    struct staging_user *prev, *next;
} staging_user;

typedef struct staging_room {
    staging_user *user;
    uint64_t at, bytes;
} staging_room;

dcd_code staging_open(staging *s, const heap *h, dcd_error *error);
void staging_close(staging *s);

/* Gives the room, whose `user` is set, `padded` bytes for `data` bytes of tensors; DCD_BUSY if it
 * must wait. What was there before is another's: write every byte before it is read. */
dcd_code staging_take(staging_room *room, uint64_t data, uint64_t padded, dcd_error *error);
void staging_release(staging_room *room);
/* Lets the users that wait try again. */
void staging_offer(staging *s);
void staging_stop_waiting(staging_user *user);

/* A place in a room: as the host sees it, as the device sees that, and in device memory. */
typedef struct staging_place {
    char *host, *pinned, *device;
} staging_place;
staging_place staging_at(const staging_room *room, uint64_t offset);

/* The most tensor data that fits a message. */
static inline uint64_t inline_bytes_limit(uint64_t max_message) { return max_message - (64 << 10); }

#endif
