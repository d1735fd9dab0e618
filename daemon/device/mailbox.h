/* Jobs on their way to a thread that polls. */
#ifndef DECODED_DAEMON_DEVICE_MAILBOX_H
#define DECODED_DAEMON_DEVICE_MAILBOX_H

#include "daemon/device/job.h"

#include <pthread.h>
#include <utlist.h>

typedef struct mailbox {
    pthread_mutex_t lock;
    job *jobs;
    atomic_bool filled;
} mailbox;

static inline void mailbox_put(mailbox *box, job *j) {
    pthread_mutex_lock(&box->lock);
    DL_APPEND(box->jobs, j);
    atomic_store(&box->filled, true);
    pthread_mutex_unlock(&box->lock);
}

/* All of them, oldest first. */
static inline job *mailbox_take(mailbox *box) {
    if (!atomic_load(&box->filled)) return NULL;
    pthread_mutex_lock(&box->lock);
    job *jobs = box->jobs;
    box->jobs = NULL;
    atomic_store(&box->filled, false);
    pthread_mutex_unlock(&box->lock);
    return jobs;
}

#endif
