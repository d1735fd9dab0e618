/* Loading a GPU's driver at run time, so that one build starts on any machine. */
#ifndef DECODED_PROTO_DRIVERS_LOADING_H
#define DECODED_PROTO_DRIVERS_LOADING_H

#include "proto/error.h"

#include <pthread.h>

typedef struct driver_symbol {
    const char *name;
    void *pointer; /* to a function pointer */
} driver_symbol;

/* `library` is what dlopen gave, which may be NULL. */
dcd_code driver_look_up(void *library, const char *name, const driver_symbol *symbols, size_t count,
                        dcd_error *error);

typedef struct driver_loading {
    dcd_code (*load)(dcd_error *error);
    pthread_mutex_t lock;
    bool tried;
    dcd_error failure;
} driver_loading;

/* Calls `load` the first time, and gives its result every time. */
dcd_code driver_load_once(driver_loading *loading, dcd_error *error);

#endif
