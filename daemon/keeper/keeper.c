/* One thread and one poll loop. It never uses nng or a GPU driver, so it may fork. */
#include "daemon/keeper/keeper.h"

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
    START_MS = 60000,    /* for an engine to begin serving */
    SUSPENDED_MS = 500,  /* for one that a signal stopped to be continued */
    SHORT_LIFE_MS = 500, /* an engine that serves for less counts towards a crash loop */
    MAX_SHORT_LIVES = 8,
    FIRST_BACKOFF_MS = 50,
    WATCHDOG_MS = 500,
};

typedef struct keeper {
    const config *settings;
    char program[PATH_MAX]; /* a path, so that a restart runs the file that is there then */
    store records;
    int signals;
    bool stopping, ever_served, ever_ready;
    int short_lives;
    uint64_t watchdog_ns;

    pid_t engine;
    int link;
    uint64_t ready_ns; /* 0 until this engine is ready */
    bool serving, suspended;
    uint64_t silent_ms; /* counted in ticks, so that a paused machine is no stall */
} keeper;

static void become_engine(keeper *k, pid_t parent, int link) {
    char number[16];
    snprintf(number, sizeof number, "%d", link);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) _exit(EXIT_FAILURE);
    /* The signals stay blocked; the engine takes them once it can drain. */
    k->settings->words[0] = k->program; /* which the engine checks before a restart */
    if (fcntl(link, F_SETFD, 0) == 0 && setenv(KEEPER_LINK_VARIABLE, number, 1) == 0)
        execv(k->program, k->settings->words);
    log_line("cannot run %s: %s", k->program, strerror(errno));
    _exit(EXIT_FAILURE);
}

static bool start_engine(keeper *k) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) return false;
    const struct timeval patience = {.tv_sec = (time_t)(k->settings->stall_ms / 1000 + 1)};
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    setsockopt(ends[0], SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    const pid_t self = getpid();
    k->engine = fork();
    if (k->engine == 0) become_engine(k, self, ends[1]);
    close(ends[1]);
    k->link = ends[0];
    k->ready_ns = k->silent_ms = 0;
    k->serving = k->suspended = false;
    if (k->engine < 0)
        close_fd(&k->link);
    else if (!store_replay(&k->records, k->link))
        kill(k->engine, SIGKILL);
    return k->engine > 0;
}

static void note_progress(keeper *k) {
    const uint64_t now = now_ns();
    if (now - k->watchdog_ns < WATCHDOG_MS * NS_PER_MS) return;
    k->watchdog_ns = now;
    sd_notify(0, "WATCHDOG=1");
}

/* False once the link has ended. */
static bool read_frame(keeper *k) {
    frame message;
    if (!frame_receive(k->link, &message)) return false;
    k->silent_ms = 0;
    if (message.kind <= FRAME_COMMIT) return store_apply(&k->records, &message);
    k->serving = k->ever_served = true;
    if (message.kind == FRAME_READY) {
        k->ready_ns = now_ns();
        k->ever_ready = true;
        sd_notifyf(0, "READY=1\nSTATUS=Serving; the engine is process %d", (int)k->engine);
    }
    note_progress(k);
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
    uint64_t allowed = k->serving ? k->settings->stall_ms : START_MS;
    if (k->suspended) allowed = SUSPENDED_MS;
    k->silent_ms += TICK_MS;
    if (k->silent_ms <= allowed) return;
    log_line("the engine has made no progress for %" PRIu64 " ms; killing it", allowed);
    kill(k->engine, SIGKILL);
    k->silent_ms = 0;
}

/* Serves one engine until it has ended, and returns its wait status. */
static int attend_engine(keeper *k) {
    for (;;) {
        struct pollfd waits[] = {{k->signals, POLLIN, 0}, {k->link, POLLIN, 0}};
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

/* False when the engines keep dying. */
static bool recover(keeper *k, int status) {
    announce_restart(k);
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_RESTART) return true;
    if (WIFSIGNALED(status))
        log_line("the engine ended: %s", strsignal(WTERMSIG(status)));
    else
        log_line("the engine ended with status %d", WEXITSTATUS(status));
    const bool lived = k->ready_ns && now_ns() - k->ready_ns > SHORT_LIFE_MS * NS_PER_MS;
    k->short_lives = lived ? 0 : k->short_lives + 1;
    if (k->short_lives == 0) return true;
    if (k->short_lives == MAX_SHORT_LIVES) {
        log_line("%d engines in a row failed at once; giving up", k->short_lives);
        return false;
    }
    const uint64_t end = now_ns() + (FIRST_BACKOFF_MS * NS_PER_MS << (k->short_lives - 1));
    for (uint64_t now = now_ns(); now < end && !k->stopping; now = now_ns()) {
        struct pollfd wait = {k->signals, POLLIN, 0};
        if (poll(&wait, 1, (int)((end - now) / NS_PER_MS) + 1) > 0) read_signal(k);
    }
    return true;
}

static void remove_socket(const char *url, const char *suffix) {
    struct sockaddr_un address;
    if (unix_address(url, suffix, &address, NULL) == DCD_OK) unlink(address.sun_path);
}

/* A killed engine leaves its sockets behind. */
static void remove_sockets(const config *settings) {
    for (int i = 0; i < settings->listen.count; i++) {
        remove_socket(settings->listen.urls[i].text, "");
        remove_socket(settings->listen.urls[i].text, DESCRIPTOR_SUFFIX);
    }
    for (int i = 0; i < settings->stats.count; i++) remove_socket(settings->stats.urls[i].text, "");
}

static int supervise(keeper *k) {
    while (!k->stopping) {
        if (!start_engine(k)) {
            log_line("cannot start the engine: %s", strerror(errno));
            return EXIT_FAILURE;
        }
        const int status = attend_engine(k);
        const bool failed = WIFEXITED(status) && WEXITSTATUS(status) != EXIT_SUCCESS &&
                            WEXITSTATUS(status) != EXIT_RESTART;
        if (k->stopping) return failed ? EXIT_FAILURE : EXIT_SUCCESS;
        /* A first engine that cannot start has said why, and a second would fare no better. */
        if (!k->ever_ready && failed)
            return WEXITSTATUS(status) == EXIT_USAGE ? EXIT_USAGE : EXIT_FAILURE;
        if (!recover(k, status)) return EXIT_FAILURE;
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
    keeper k = {.settings = settings, .link = -1};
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
    const int status = supervise(&k);
    if (k.ever_served) remove_sockets(settings);
    store_clear(&k.records);
    close(k.signals);
    return status;
}
