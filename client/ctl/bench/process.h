/* The processes of decodectl bench. Neither nng nor a GPU's driver survives a fork, so the first
 * process uses neither: it only forks, and reads what its children leave in shared memory. */
#ifndef DECODED_CTL_BENCH_PROCESS_H
#define DECODED_CTL_BENCH_PROCESS_H

#include "client/ctl/command.h"

#include <stdatomic.h>

/* What a child tells its parent. */
typedef struct process {
    pid_t pid; /* 0 once it has been waited for */
    atomic_bool ready;
    dcd_error error;
    url_text text; /* a helper's address */
} process;

typedef dcd_code process_body(process *self, void *context, dcd_error *error);

/* Zeroed memory that later children share. Ends the program if there is none. */
void *share(size_t size) __attribute__((returns_nonnull));
void unshare_memory(void *memory, size_t size);

/* `child` lies in shared memory. The child gets SIGTERM if this process dies. */
dcd_code process_start(process *child, process_body *body, void *context, dcd_error *error);
/* Until it has set `ready`, or else its error. */
dcd_code process_await(process *child, dcd_error *error);
/* Waits for its end, and gives its result. */
dcd_code process_join(process *child, dcd_error *error);

/* A helper sets something up, calls helper_hold and takes it down again, also after Ctrl-C. */
dcd_code helper_start(process_body *body, void *context, process **helper, dcd_error *error);
void helper_hold(process *self);
void helper_stop(process *helper); /* NULL is fine */

void nap(void);

#endif
