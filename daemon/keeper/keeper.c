/* One thread and one poll loop. It never uses nng or a GPU driver, so it may fork.
 *
 * Once an engine has been ready there is memory to lose, and the keeper never gives up: it tries
 * the program on disk and the spare in turn until one of them serves. */
#include "daemon/keeper/keeper.h"

#include "daemon/keeper/addresses.h"
#include "daemon/keeper/spare.h"
#include "daemon/keeper/store.h"
#include "daemon/log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

enum {
    TICK_MS = 100,
    FIRST_START_MS = 60000, /* for an engine to begin serving; doubled whenever one needs more */
    SUSPENDED_MS = 500,     /* for one that a signal stopped to be continued */
    HEALTHY_MS = 500,       /* an engine that is ready for less has failed */
    MAX_FIRST_FAILURES = 8, /* while none has ever been ready */
    MAX_SHORT_LIVES = 3,    /* of a new program that does start */
    FIRST_BACKOFF_MS = 50,
    MAX_DOUBLINGS = 5,
    WATCHDOG_MS = 500,
    MOST_PATIENCE_S = 30, /* with a link that is stuck; well within the unit's WatchdogSec */
};

typedef struct keeper {
    const config *settings;
    char program[PATH_MAX]; /* a path, so that a restart runs the file that is there then */
    spare proven, offered;  /* the spare, and this engine's files until it has proved healthy */
    store records;
    int signals;
    bool stopping, ever_served, ever_ready;
    unsigned failures; /* of engines in a row */
    uint64_t start_ms, watchdog_ns;

    pid_t engine;
    int link;
    uint64_t ready_ns; /* 0 until this engine is ready */
    bool runs_spare, serving, healthy, suspended;
    uint64_t silent_ms; /* counted in ticks, so that a paused machine is no stall */
} keeper;

static void become_engine(keeper *k, pid_t parent, int link) {
    char number[16];
    snprintf(number, sizeof number, "%d", link);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(EXIT_FAILURE);
    /* The signals stay blocked; the engine takes them once it can drain. */
    k->settings->words[0] = k->program; /* which the engine checks before a restart */
    if (fcntl(link, F_SETFD, 0) == 0 && setenv(KEEPER_LINK_VARIABLE, number, 1) == 0) {
        if (k->runs_spare)
            spare_run(&k->proven, k->settings->words);
        else
            execv(k->program, k->settings->words);
    }
    log_line("cannot run %s: %s", k->runs_spare ? "the spare" : k->program, strerror(errno));
    _exit(EXIT_FAILURE);
}

static bool start_engine(keeper *k) {
    int ends[2];
    k->ready_ns = k->silent_ms = 0;
    k->serving = k->healthy = k->suspended = false;
    if (k->runs_spare)
        log_line("%s does not serve; going back to the last program that did", k->program);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return false;
    const uint64_t seconds = k->settings->stall_ms / 1000 + 1;
    const struct timeval patience = {seconds < MOST_PATIENCE_S ? (time_t)seconds : MOST_PATIENCE_S,
                                     0};
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    const pid_t self = getpid();
    k->engine = fork();
    if (k->engine == 0) become_engine(k, self, ends[1]);
    close(ends[1]);
    k->link = ends[0];
    if (k->engine < 0)
        close_fd(&k->link);
    else if (!store_replay(&k->records, k->link))
        kill(k->engine, SIGKILL);
    return k->engine > 0;
}

/* Whatever the engine does: systemd's answer to a silence would be to free all memory. */
static void feed_watchdog(keeper *k) {
    const uint64_t now = now_ns();
    if (now - k->watchdog_ns < WATCHDOG_MS * NS_PER_MS) return;
    k->watchdog_ns = now;
    sd_notify(0, "WATCHDOG=1");
}

static void adopt_offer(keeper *k) {
    if (k->offered.count == 0) return;
    spare_clear(&k->proven);
    k->proven = k->offered;
    k->offered.count = 0;
}

static void note_health(keeper *k) {
    k->healthy = true;
    k->failures = 0;
    adopt_offer(k);
}

static void note_readiness(keeper *k) {
    k->ready_ns = now_ns();
    if (!k->ever_ready) adopt_offer(k);
    k->ever_ready = true;
    sd_notifyf(0, "READY=1\nSTATUS=Serving; the engine is process %d", (int)k->engine);
}

/* False once the link has ended. */
static bool read_frame(keeper *k) {
    frame message;
    if (!frame_receive(k->link, &message)) return false;
    k->silent_ms = 0;
    if (message.kind <= FRAME_COMMIT) return store_apply(&k->records, &message);
    k->serving = k->ever_served = true;
    if (message.kind == FRAME_FILE) spare_add(&k->offered, &message);
    if (message.kind == FRAME_READY) note_readiness(k);
    if (k->ready_ns && now_ns() - k->ready_ns > HEALTHY_MS * NS_PER_MS) note_health(k);
    frame_release(&message);
    return true;
}

static void announce_restart(const keeper *k) {
    if (!k->ever_ready) return;
    sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64 "\nSTATUS=Restarting the engine",
               now_ns() / NS_PER_US);
}

static void read_signal(keeper *k) {
    struct signalfd_siginfo info;
    if (read(k->signals, &info, sizeof info) != sizeof info) return;
    if (info.ssi_signo == SIGCHLD || info.ssi_signo == SIGNAL_STOP) return;
    if (info.ssi_signo == SIGHUP) {
        if (k->engine > 0 && !k->stopping) kill(k->engine, SIGNAL_RESTART);
        return;
    }
    sd_notify(0, "STOPPING=1");
    /* A second signal, or an engine that serves nobody yet, leaves nothing to wait for. */
    if (k->engine > 0) kill(k->engine, k->stopping || !k->serving ? SIGKILL : SIGNAL_STOP);
    k->stopping = true;
}

static void check_silence(keeper *k) {
    uint64_t allowed = k->serving ? k->settings->stall_ms : k->start_ms;
    if (k->suspended) allowed = SUSPENDED_MS;
    k->silent_ms += TICK_MS;
    if (k->silent_ms <= allowed) return;
    log_line("the engine has made no progress for %" PRIu64 " ms; killing it", allowed);
    if (allowed == k->start_ms) k->start_ms *= 2;
    kill(k->engine, SIGKILL);
    k->silent_ms = 0;
}

/* Serves one engine until it has ended, and returns its wait status. */
static int attend_engine(keeper *k) {
    for (;;) {
        struct pollfd waits[] = {{k->signals, POLLIN, 0}, {k->link, POLLIN, 0}};
        feed_watchdog(k);
        if (poll(waits, COUNT_OF(waits), TICK_MS) == 0) check_silence(k);
        if (waits[1].revents && !read_frame(k)) close_fd(&k->link); /* the engine follows it */
        if (!waits[0].revents) continue;
        read_signal(k);
        int status;
        if (waitpid(k->engine, &status, WNOHANG | WUNTRACED | WCONTINUED) != k->engine) continue;
        k->suspended = WIFSTOPPED(status);
        if (!WIFEXITED(status) && !WIFSIGNALED(status)) continue;
        k->engine = 0;
        if (k->link >= 0) shutdown(k->link, SHUT_RD);
        while (k->link >= 0 && read_frame(k)) continue; /* what it wrote before it ended */
        close_fd(&k->link);
        store_roll_back(&k->records);
        return status;
    }
}

static void back_off(keeper *k) {
    const unsigned doublings = k->failures - 1 < MAX_DOUBLINGS ? k->failures - 1 : MAX_DOUBLINGS;
    const uint64_t end = now_ns() + (FIRST_BACKOFF_MS * NS_PER_MS << doublings);
    while (now_ns() < end && !k->stopping) {
        struct pollfd wait = {k->signals, POLLIN, 0};
        feed_watchdog(k);
        if (poll(&wait, 1, FIRST_BACKOFF_MS) > 0) read_signal(k);
    }
}

/* Runs one engine to its end. Returns its exit status, or -1 if it had none. */
static int run_engine(keeper *k) {
    if (!start_engine(k)) {
        log_line("cannot start the engine: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    const int status = attend_engine(k);
    if (WIFSIGNALED(status)) {
        if (!k->stopping) log_line("the engine ended: %s", strsignal(WTERMSIG(status)));
        return -1;
    }
    if (k->ever_ready && !k->stopping && WEXITSTATUS(status) != EXIT_RESTART)
        log_line("the engine ended with status %d", WEXITSTATUS(status));
    return WEXITSTATUS(status);
}

/* After an engine has failed. */
static bool is_turn_of_spare(const keeper *k) {
    if (k->runs_spare || k->proven.count == 0) return false;
    /* A copy of the same files is a last resort, since the cause is likely elsewhere. */
    if (spare_is_on_disk(&k->proven, k->program))
        return !k->ready_ns && k->failures >= MAX_FIRST_FAILURES;
    return !k->ready_ns || k->failures >= MAX_SHORT_LIVES;
}

static int supervise(keeper *k) {
    while (!k->stopping) {
        const int status = run_engine(k);
        const bool failed = status > 0 && status != EXIT_RESTART;
        if (k->stopping) return failed && k->serving ? EXIT_FAILURE : EXIT_SUCCESS;
        /* A first engine that cannot start has said why, and a second would fare no better. */
        if (!k->ever_ready && failed) return status == EXIT_USAGE ? EXIT_USAGE : EXIT_FAILURE;
        announce_restart(k);
        if (status == EXIT_RESTART && k->serving) note_health(k);
        spare_clear(&k->offered);
        k->failures += !k->healthy;
        k->runs_spare = !k->healthy && is_turn_of_spare(k);
        if (k->healthy) continue;
        if (k->failures == MAX_FIRST_FAILURES && !k->ever_ready) {
            log_line("%d engines in a row failed before any was ready; giving up",
                     MAX_FIRST_FAILURES);
            return EXIT_FAILURE;
        }
        back_off(k);
    }
    return EXIT_SUCCESS;
}

/* The path that it was started by, with its links unresolved, since an upgrade may move one. */
static bool find_program(char path[PATH_MAX]) {
    const char *given = (const char *)getauxval(AT_EXECFN); // NOLINT(performance-no-int-to-ptr)
    char *folder = given[0] == '/' ? NULL : get_current_dir_name();
    const int length =
        snprintf(path, PATH_MAX, "%s%s%s", folder ? folder : "", folder ? "/" : "", given);
    free(folder);
    /* A program that was started by descriptor has no such path. */
    return (length < PATH_MAX && access(path, X_OK) == 0) || realpath("/proc/self/exe", path);
}

int keeper_run(const config *settings) {
    static const int handled[] = {SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGNAL_STOP};
    keeper k = {.settings = settings, .link = -1, .start_ms = FIRST_START_MS};
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < COUNT_OF(handled); i++) sigaddset(&set, handled[i]);
    signal(SIGCHLD, SIG_DFL);
    sigprocmask(SIG_BLOCK, &set, NULL);
    k.signals = find_program(k.program) ? signalfd(-1, &set, SFD_CLOEXEC) : -1;
    if (k.signals < 0) {
        log_line("cannot start: %s", strerror(errno));
        return EXIT_FAILURE;
    }
    addresses held;
    dcd_error error;
    int status = EXIT_FAILURE;
    if (addresses_claim(&held, settings, &error) == DCD_OK)
        status = supervise(&k);
    else
        log_line("%s", error.message);
    addresses_release(&held, k.ever_served);
    store_clear(&k.records);
    spare_clear(&k.proven);
    spare_clear(&k.offered);
    close(k.signals);
    return status;
}
