#include "daemon/device/errands.h"

#include <utlist.h>

static job *await_job(errands *e) {
    pthread_mutex_lock(&e->lock);
    while (!e->jobs && !e->stopping) pthread_cond_wait(&e->posted, &e->lock);
    job *j = e->jobs;
    if (j) DL_DELETE(e->jobs, j);
    pthread_mutex_unlock(&e->lock);
    return j;
}

static void *run_errands(void *argument) {
    errands *e = argument;
    for (job *j = await_job(e); j; j = await_job(e)) e->run(j, e->context);
    return NULL;
}

dcd_code errands_start(errands *e, void (*run)(job *, void *), void *context, dcd_error *error) {
    *e = (errands){.run = run, .context = context};
    pthread_mutex_init(&e->lock, NULL);
    pthread_cond_init(&e->posted, NULL);
    for (; e->thread_count < ERRAND_THREADS; e->thread_count++) {
        if (pthread_create(&e->threads[e->thread_count], NULL, run_errands, e) != 0)
            return fail(error, DCD_OUT_OF_MEMORY, "cannot start a thread for compiling");
        pthread_setname_np(e->threads[e->thread_count], "decoded-errand");
    }
    return DCD_OK;
}

void errands_stop(errands *e) {
    pthread_mutex_lock(&e->lock);
    e->stopping = true;
    pthread_mutex_unlock(&e->lock);
    pthread_cond_broadcast(&e->posted);
    for (int i = 0; i < e->thread_count; i++) pthread_join(e->threads[i], NULL);
}

void errands_post(errands *e, job *j) {
    pthread_mutex_lock(&e->lock);
    DL_APPEND(e->jobs, j);
    pthread_mutex_unlock(&e->lock);
    pthread_cond_signal(&e->posted);
}
