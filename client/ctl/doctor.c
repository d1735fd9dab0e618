/* decodectl doctor: goes the way that a client goes, and says what stands in it and how to mend it.
 */
#include "client/ctl/command.h"
#include "kernels/backend.h"
#include "proto/drivers/nvidia_survey.h"
#include "proto/drivers/support.h"

#include <errno.h>
#include <grp.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MPS_FOLDER "/run/decoded-mps"

typedef enum verdict { FINE, ADVICE, PROBLEM, FIX } verdict;

typedef struct checkup {
    const char *url;
    int problems;
    char backend[16], device[128], uuid[48]; /* the daemon's; empty until it answers */
    mps_state mps;
} checkup;

__attribute__((format(printf, 3, 4))) static void say(checkup *c, verdict v, const char *format,
                                                      ...) {
    static const char *const marks[] = {"ok", "advice", "PROBLEM", "    fix:"};
    char text[2 * DCD_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    c->problems += v == PROBLEM;
    printf("%-9s", marks[v]);
    print_safely(stdout, text);
    putchar('\n');
}

static char *user_name(uid_t uid) {
    const struct passwd *user = getpwuid(uid);
    return user ? format_text("%s", user->pw_name) : format_text("%u", uid);
}

static char *group_name(gid_t gid) {
    const struct group *group = getgrgid(gid);
    return group ? format_text("%s", group->gr_name) : format_text("%u", gid);
}

/* Names the socket, or the folder above it, that keeps this user out. */
static void explain_permissions(checkup *c, const char *socket_path) {
    char *path = format_text("%s", socket_path);
    struct stat status = {0};
    while (stat(path, &status) != 0 && strchr(path, '/')) *strrchr(path, '/') = '\0';
    char *me = user_name(getuid()), *owner = user_name(status.st_uid);
    char *group = group_name(status.st_gid);
    const bool folder = S_ISDIR(status.st_mode);
    say(c, PROBLEM, "user %s may not %s %s, which is %s:%s with mode %03o", me,
        folder ? "enter" : "connect to", path, owner, group, status.st_mode & 0777);
    if (status.st_mode & (folder ? S_IXGRP : S_IWGRP))
        say(c, FIX, "sudo usermod -aG %s %s, and log in again", group, me);
    else if (folder)
        say(c, FIX, "run as %s, or give the daemon --listen in a folder that others can enter",
            owner);
    else
        say(c, FIX, "run as %s, or give the daemon --socket-mode 660 and join group %s", owner,
            group);
    free(path), free(me), free(owner), free(group);
}

static void explain_no_connection(checkup *c, const dcd_error *cause) {
    const char *path = ipc_path(c->url);
    const int trouble = path && access(path, W_OK) != 0 ? errno : 0;
    if (trouble == EACCES) {
        explain_permissions(c, path);
    } else if (path && cause->code == DCD_DISCONNECTED) {
        struct stat status;
        const bool left = stat(path, &status) == 0 && S_ISSOCK(status.st_mode);
        say(c, PROBLEM, left ? "%s was left by a daemon that is gone" : "there is no socket at %s",
            path);
        say(c, FIX, "start 'decoded' or 'systemctl start decoded@0', or name a daemon with --url");
    } else {
        say(c, PROBLEM, "%s", cause->message);
        say(c, FIX,
            cause->code == DCD_DENIED  ? "give the daemon's --token-file, and its CA as --tls-ca"
            : cause->code == DCD_LIMIT ? "see 'decodectl clients'; evict some, or raise the limit"
                                       : "compare --url with the daemon's --listen; see its log");
    }
}

static void check_connection(checkup *c, const invocation *given) {
    dcd_client *client;
    dcd_error cause;
    if (dcd_connect(c->url, &given->options, &client, &cause) != DCD_OK) {
        explain_no_connection(c, &cause);
        return;
    }
    const char *kind = dcd_info_text(client, "backend");
    const char *device = dcd_info_text(client, "device.name");
    const char *uuid = dcd_info_text(client, "device.uuid");
    snprintf(c->backend, sizeof c->backend, "%s", kind ? kind : "?");
    snprintf(c->device, sizeof c->device, "%s", device ? device : "?");
    snprintf(c->uuid, sizeof c->uuid, "%s", uuid ? uuid : "");
    say(c, FINE, "the daemon answers at %s: %s back end on %s", c->url, c->backend, c->device);
    dcd_close(client);
}

static void check_engine(checkup *c, json_t *stats) {
    const char *state = text_at(stats, "state");
    const json_t *mps = value_at(stats, "mps");
    if (mps) c->mps = json_is_true(mps) ? MPS_ON : MPS_OFF;
    const bool serving = strcmp(state, "serving") == 0, stalled = strcmp(state, "stalled") == 0;
    say(c, stalled ? PROBLEM : serving ? FINE : ADVICE, "its engine is %s", state);
    if (stalled) say(c, FIX, "it is replaced after --stall-ms; look for Xid in the kernel's log");
    if (number_at(stats, "crashes") > 0) {
        say(c, ADVICE, "%" PRIu64 " of its engines have crashed", number_at(stats, "crashes"));
        say(c, FIX, "its log has the causes, as in 'journalctl -u decoded@0'");
    }
    if (json_is_true(value_at(stats, "spare"))) {
        say(c, PROBLEM, "the program on disk did not start, so the last one that did is serving");
        say(c, FIX, "its log has the cause; mend that, and run 'decodectl restart'");
    }
    if (strcmp(text_at(stats, "version"), dcd_version()) != 0) {
        say(c, ADVICE, "it has version %s, and this program %s", text_at(stats, "version"),
            dcd_version());
        say(c, FIX, "after an upgrade, run 'decodectl restart'");
    }
}

static void check_stats(checkup *c, const invocation *given) {
    json_t *stats;
    dcd_error cause;
    if (fetch_stats(given, &stats, &cause) == DCD_OK) {
        check_engine(c, stats);
        json_decref(stats);
        return;
    }
    say(c, ADVICE, "its stats cannot be read: %s", cause.message);
    say(c, FIX, "give the daemon's --stats here too");
}

static void check_mps(checkup *c, mps_state here) {
    if (here == MPS_UNKNOWN || c->mps == MPS_UNKNOWN) {
        say(c, ADVICE, "whether MPS is on cannot be told without the stats and CUDA 12.3");
    } else if (here == MPS_ON && c->mps == MPS_ON) {
        say(c, FINE, "MPS is on, for the daemon and for this process");
    } else {
        say(c, ADVICE,
            "MPS is off for %s: a client that runs kernels of its own pays two GPU context "
            "switches a call. Other clients lose nothing",
            c->mps == MPS_ON ? "this process" : "the daemon");
        if (c->mps == MPS_OFF)
            say(c, FIX, "systemctl enable --now decoded-mps, and then systemctl restart decoded@N");
        if (here == MPS_OFF) say(c, FIX, "give such clients CUDA_MPS_PIPE_DIRECTORY=" MPS_FOLDER);
    }
}

static void check_same_gpu(checkup *c, const nvidia_survey *survey) {
    const surveyed_gpu *gpu = nvidia_survey_find(survey, c->uuid);
    if (gpu == survey->gpus) {
        say(c, FINE, "the daemon's GPU is this process's device 0");
    } else if (gpu) {
        say(c, ADVICE, "the daemon's GPU is this process's device %d; device 0 is a different one",
            (int)(gpu - survey->gpus));
        say(c, FIX, "keep tensors on that device, or set CUDA_VISIBLE_DEVICES=%s", c->uuid);
    } else {
        say(c, PROBLEM, "this process sees %s, so it cannot map or import the daemon's memory",
            survey->count ? "a different GPU" : "no GPU");
        say(c, FIX, "set CUDA_VISIBLE_DEVICES=%s, and in a container pass that GPU in", c->uuid);
    }
    if (strncmp(c->uuid, "MIG", strlen("MIG")) == 0)
        say(c, ADVICE,
            "that is a MIG instance, and only a client on the same one can share its memory");
    if (gpu) check_mps(c, gpu->mps);
}

static void check_nvidia(checkup *c) {
    static nvidia_survey survey;
    dcd_error cause;
    const bool on_cpu = strcmp(c->backend, "cpu") == 0, on_cuda = strcmp(c->backend, "cuda") == 0;
    const dcd_code code = nvidia_survey_take(&survey, &cause);
    if (code == DCD_NO_DEVICE) {
        say(c, on_cuda ? PROBLEM : ADVICE, "no NVIDIA driver is installed, so %s (%s)",
            on_cuda ? "this process cannot map or import GPU memory" : "only the CPU can be used",
            cause.message);
        say(c, FIX, "install the driver; start a container with the GPU, as by --gpus all");
        return;
    }
    if (code != DCD_OK) {
        say(c, on_cpu ? ADVICE : PROBLEM, "the NVIDIA driver does not start: %s", cause.message);
        say(c, FIX, "run nvidia-smi; after a driver's upgrade, reboot");
        return;
    }
    say(c, FINE, "the NVIDIA driver is for CUDA %d.%d; GPUs that it shows: %d",
        survey.version / 1000, survey.version % 1000 / 10, survey.count);
    if (on_cuda) {
        check_same_gpu(c, &survey);
    } else if (survey.count == 0) {
        say(c, ADVICE, "with no GPU, only the CPU can be used");
        say(c, FIX, "check CUDA_VISIBLE_DEVICES and the permissions of /dev/nvidia*");
    } else if (on_cpu && check_nvidia_model(0, NULL) == DCD_OK) {
        say(c, ADVICE, "the daemon runs on the CPU, though there is an %s", survey.gpus[0].name);
        say(c, FIX, "start it with --backend cuda, which says why if it cannot");
    }
}

static void check_amd(checkup *c) {
    if (access("/dev/kfd", R_OK | W_OK) == 0) {
        say(c, FINE, "this user may use the AMD driver");
        return;
    }
    say(c, PROBLEM, "this process cannot use the AMD driver: /dev/kfd: %s", strerror(errno));
    say(c, FIX, "join the group render; in a container pass /dev/kfd and /dev/dri in");
}

/* With no daemon to ask, this process opens a back end as a new daemon would. */
static void check_start(checkup *c) {
    const backend *api;
    device_info device;
    dcd_error cause;
    if (backend_open("auto", 0, &api, &device, &cause) == DCD_OK)
        say(c, FINE, "a daemon would take the %s back end, on %s", api->name, device.name);
    else
        say(c, PROBLEM, "a daemon would not start: %s", cause.message);
}

static void check_models(checkup *c) {
    dcd_error cause;
    if (check_gpu_models(0, &cause) != DCD_OK)
        say(c, ADVICE, "%s, so a daemon passes it over", cause.message);
}

static dcd_code run_doctor(const invocation *given, dcd_error *error) {
    url_text usual;
    if (!given->url) TRY(default_url(&usual, error));
    checkup c = {.url = given->url ? given->url : usual.text};
    check_connection(&c, given);
    if (c.backend[0]) check_stats(&c, given);
    if (ipc_path(c.url) && !c.backend[0]) check_start(&c);
    if (ipc_path(c.url) && !c.uuid[0]) check_models(&c);
    if (!ipc_path(c.url))
        say(&c, FINE, "a client over TCP needs no GPU or driver");
    else if (strcmp(c.backend, "hip") == 0)
        check_amd(&c);
    else
        check_nvidia(&c);
    if (c.problems == 0) return DCD_OK;
    return fail(error, DCD_IO, "problems found: %d", c.problems);
}

const command doctor_command = {
    .name = "doctor",
    .usage = "",
    .summary = "Find what keeps a client from the daemon or its GPU",
    .details =
        "Checks the socket, the engine, the driver, the GPU and MPS, and gives a fix for each\n"
        "finding. Run it as the client's user, in its environment. It fails on a PROBLEM,\n"
        "and not on advice.",
    .run = run_doctor,
};
