/* The few things that the library needs from a GPU's driver, which it loads on first use.
 * `uuid` names the daemon's GPU; it is empty for a daemon on the CPU. */
#ifndef DECODED_CLIENT_DRIVER_H
#define DECODED_CLIENT_DRIVER_H

#include "client/lib/link.h"

/* Memory that the GPU can reach, and the context that it was made reachable in. */
typedef struct gpu_view {
    void *address; /* for the device */
    size_t size;
    void *context;
} gpu_view;

enum { MAX_RING_STORES = 3 };

typedef struct word_store {
    uint32_t offset, value;
} word_store;

typedef struct gpu_driver {
    dcd_code (*map)(const char *uuid, int fd, size_t size, bool writable, gpu_view *view,
                    dcd_error *error);
    void (*unmap)(const gpu_view *view);
    /* The handle of the allocation that holds the range, and where in it the range starts. */
    dcd_code (*ipc_handle)(const char *uuid, const void *pointer, uint64_t size,
                           char handle[DCD_IPC_HANDLE_BYTES], uint64_t *offset, dcd_error *error);
    /* Also works while a stream is being captured. */
    dcd_code (*pin)(const char *uuid, void *page, size_t size, gpu_view *view, dcd_error *error);
    void (*unpin)(void *page, const gpu_view *view);
    /* Makes the stream do the stores in order, and wait until the view's first word is 0. */
    dcd_code (*ring)(const gpu_view *view, const word_store *stores, int count, void *stream,
                     dcd_error *error);
} gpu_driver;

extern const gpu_driver cuda_driver, hip_driver;

/* The driver that goes with the daemon's back end, and that GPU's UUID. */
dcd_code driver_for(dcd_client *client, const gpu_driver **driver, const char **uuid,
                    dcd_error *error);

#endif
