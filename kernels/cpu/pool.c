/* One helper thread for each processor but one, started at the first need and kept for good.
 *
 * A caller works on its own loop, so it makes progress however busy the helpers are. They join the
 * loop with the fewest threads, so a long kernel of one client does not keep them from another's.
 * One lock guards everything: a share of a loop is many microseconds of work. */
#include "kernels/cpu/pool.h"

#include <sched.h>
#include <signal.h>
#include <sys/param.h>
#include <unistd.h>
#include <utlist.h>

/* Kernels keep their tiles on the stack, so its size is not left to the environment. */
enum { STACK_BYTES = 2 << 20 };

typedef struct loop {
    struct loop *next;
    item_function *run;
    const void *context;
    int64_t count, grain, taken, finished;
    int threads;
    pthread_cond_t done;
} loop;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static loop *loops;

int processor_count(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
    const int online = (int)sysconf(_SC_NPROCESSORS_ONLN);
    return MAX(online, 1);
}

bool start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    sigset_t blocked, before;
    sigfillset(&blocked);
    /* A fault stays visible to debuggers and sanitizers. */
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);

    pthread_sigmask(SIG_SETMASK, &blocked, &before);
    const bool started = pthread_create(thread, &attributes, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);

    pthread_attr_destroy(&attributes);
    if (started) pthread_setname_np(*thread, name);
    return started;
}

/* Takes the loop's next items and runs them. The lock is held before and after, but not during. */
static void run_share(loop *work) {
    const int64_t first = work->taken, end = MIN(first + work->grain, work->count);
    work->taken = end;
    work->threads++;

    pthread_mutex_unlock(&lock);
    for (int64_t item = first; item < end; item++) work->run(work->context, item);
    pthread_mutex_lock(&lock);

    work->threads--;
    work->finished += end - first;
    if (work->finished == work->count) pthread_cond_signal(&work->done);
}

/* NULL if every item has been taken. */
static loop *neediest_loop(void) {
    loop *neediest = NULL;
    for (loop *each = loops; each; each = each->next) {
        if (each->taken < each->count && (!neediest || each->threads < neediest->threads))
            neediest = each;
    }
    return neediest;
}

static void *help(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        loop *work = neediest_loop();
        if (work)
            run_share(work);
        else
            pthread_cond_wait(&wake, &lock);
    }
    return unused;
}

/* A helper that cannot be started only costs speed. */
static void start_helpers(void) {
    for (int helpers = processor_count() - 1; helpers > 0; helpers--) {
        pthread_t thread;
        if (start_thread(&thread, "cpu-helper", help, NULL)) pthread_detach(thread);
    }
}

void parallel_for(int64_t count, int64_t grain, item_function *run, const void *context) {
    if (count <= grain) {
        for (int64_t item = 0; item < count; item++) run(context, item);
        return;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_helpers);

    loop work = {.run = run, .context = context, .count = count, .grain = grain};
    pthread_cond_init(&work.done, NULL);
    pthread_mutex_lock(&lock);
    LL_PREPEND(loops, &work);
    pthread_cond_broadcast(&wake);
    while (work.taken < count) run_share(&work);
    while (work.finished < count) pthread_cond_wait(&work.done, &lock);
    LL_DELETE(loops, &work);
    pthread_mutex_unlock(&lock);
    pthread_cond_destroy(&work.done);
}
