/* Room for the bytes that travel in messages. It is made at the start, so a call allocates nothing
 * on the device, and shared by all clients, who wait their turn when it is full. Small requests
 * have a reserve, so that large transfers do not hold them up. */
#ifndef DECODED_DAEMON_MEMORY_STAGING_H
#define DECODED_DAEMON_MEMORY_STAGING_H

#include "daemon/session/requests.h"

dcd_code staging_open(engine *e, dcd_error *error);
void staging_close(engine *e);

/* Gives the request `padded` bytes for `data` bytes of tensors; DCD_BUSY if it must wait. What was
 * there before is another client's, so every byte must be written before it is read. */
dcd_code staging_take(request *r, uint64_t data, uint64_t padded, dcd_error *error);
void staging_release(request *r);
/* Lets the clients that wait try again. */
void staging_offer(engine *e);
void staging_forget_client(client *c);

/* The request's room: as the host sees it, as the device sees that, and in device memory. */
typedef struct staged {
    char *host, *pinned, *device;
} staged;
staged staging_at(const request *r, uint64_t offset);

#endif
