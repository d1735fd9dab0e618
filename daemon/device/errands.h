/* Threads for the slow work that a job can need, such as compiling, so that the device thread goes
 * on serving the other lanes. */
#ifndef DECODED_DAEMON_DEVICE_ERRANDS_H
#define DECODED_DAEMON_DEVICE_ERRANDS_H

#include "daemon/device/job.h"

#include <pthread.h>

enum { ERRAND_THREADS = 4 };

typedef struct errands {
    void (*run)(job *j, void *context);
    void *context;
    pthread_t threads[ERRAND_THREADS];
    int thread_count;

    pthread_mutex_t lock; /* of what follows */
    pthread_cond_t posted;
    job *jobs;
    bool stopping;
} errands;

/* They must be stopped, whatever the outcome. */
dcd_code errands_start(errands *e, void (*run)(job *, void *), void *context, dcd_error *error);
void errands_stop(errands *e);
/* One of the threads will give the job to `run`. */
void errands_post(errands *e, job *j);

#endif
