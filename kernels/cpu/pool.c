/* One helper thread for each processor but one, started at the first need and kept for good.
 *
 * A caller works on its own loop, so it makes progress however busy the helpers are. They join the
 * loop with the fewest of them, and choose again whenever a loop opens, so a long kernel of one
 * client does not keep them from another's. The lock guards joining and leaving; items are taken
 * without it.
 *
 * A model's pass is hundreds of loops of some tens of microseconds, which is what waking a thread
 * costs. So whoever has to wait polls for a moment before it sleeps. */
#include "kernels/cpu/pool.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>
#include <utlist.h>

/* Kernels keep their tiles on the stack, so its size is not left to the environment. */
enum { STACK_BYTES = 2 << 20, POLL_NS = 100000 };

typedef struct loop {
    struct loop *next;
    item_function *run;
    const void *context;
    int64_t count, grain;
    _Atomic int64_t taken, helpers;
} loop;

/* Adaptive: it is held for a few instructions, so a thread that finds it taken spins. */
static pthread_mutex_t lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t opened = PTHREAD_COND_INITIALIZER, left = PTHREAD_COND_INITIALIZER;
static loop *loops;
static _Atomic int64_t openings;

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

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Until `value`, which changes only under the lock, is no longer `old`. */
static void await_change(const _Atomic int64_t *value, int64_t old, pthread_cond_t *changed) {
    for (const int64_t end = now_ns() + POLL_NS; now_ns() < end;)
        if (*value != old) return;
    pthread_mutex_lock(&lock);
    while (*value == old) pthread_cond_wait(changed, &lock);
    pthread_mutex_unlock(&lock);
}

/* Runs the loop's next items, or is false if all are taken. */
static bool run_share(loop *work) {
    const int64_t first = atomic_fetch_add(&work->taken, work->grain),
                  end = MIN(first + work->grain, work->count);
    for (int64_t item = first; item < end; item++) work->run(work->context, item);
    return first < end;
}

/* NULL if every item has been taken. */
static loop *join_neediest(void) {
    loop *neediest = NULL;
    pthread_mutex_lock(&lock);
    for (loop *each = loops; each; each = each->next)
        if (each->taken < each->count && (!neediest || each->helpers < neediest->helpers))
            neediest = each;
    if (neediest) neediest->helpers++;
    pthread_mutex_unlock(&lock);
    return neediest;
}

static void *help(void *unused) {
    for (;;) {
        const int64_t seen = openings;
        loop *work = join_neediest();
        if (!work) {
            await_change(&openings, seen, &opened);
            continue;
        }
        while (run_share(work) && openings == seen) {
        }
        pthread_mutex_lock(&lock);
        work->helpers--; /* after which its caller may return */
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&left);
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
    pthread_mutex_lock(&lock);
    LL_PREPEND(loops, &work);
    openings++;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&opened);
    while (run_share(&work)) {
    }
    pthread_mutex_lock(&lock);
    LL_DELETE(loops, &work);
    pthread_mutex_unlock(&lock);
    for (int64_t helpers; (helpers = work.helpers) > 0;)
        await_change(&work.helpers, helpers, &left);
}
