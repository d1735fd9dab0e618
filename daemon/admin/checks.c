#include "daemon/admin/checks.h"

#include "daemon/net/credentials.h"
#include "kernels/backend.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>

static dcd_code check_path(const char *flag, const char *path, int mode, dcd_error *error) {
    if (access(path, mode) == 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s: cannot use %s: %s", flag, path, strerror(errno));
}

static dcd_code check_folders(const char *flag, const url_list *list, dcd_error *error) {
    for (int i = 0; i < list->count; i++) {
        const char *path = ipc_path(list->urls[i].text);
        if (!path) continue;
        url_text copy, folder;
        snprintf(copy.text, sizeof copy.text, "%s", path);
        snprintf(folder.text, sizeof folder.text, "%s/", dirname(copy.text));
        TRY(check_path(flag, folder.text, W_OK | X_OK, error));
    }
    return DCD_OK;
}

static dcd_code check_every_start(const config *settings, dcd_error *error) {
    TRY(check_folders("--listen", &settings->listen, error));
    TRY(check_folders("--stats", &settings->stats, error));
    return credentials_check(settings, error);
}

dcd_code check_first_start(const config *settings, dcd_error *error) {
    TRY(config_check_tokenless(settings, error));
    for (int i = 0; i < settings->load.count; i++)
        TRY(check_path("--load", settings->load.items[i].path, R_OK, error));
    return check_every_start(settings, error);
}

dcd_code check_succession(const config *settings, const char *backend_name, dcd_error *error) {
    const backend *api;
    TRY(check_every_start(settings, error));
    return backend_load(backend_name, &api, error);
}
