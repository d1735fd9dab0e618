/* decoded starts as the keeper, which runs this same program again as its engine. */
#include "daemon/admin/checks.h"
#include "daemon/engine.h"
#include "daemon/keeper/keeper.h"
#include "daemon/keeper/spare.h"
#include "daemon/log.h"
#include "daemon/recovery/restart.h"
#include "kernels/backend.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

/* Every slab, doorbell and connection is a descriptor. */
static void allow_all_descriptors(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

static int run_as_engine(config *settings, int link) {
    const char *backend_path = NULL;
    settings->is_spare = spare_begin(&backend_path);
    backend_substitute(backend_path);
    return engine_run(settings, link);
}

int main(int argc, char **argv) {
    config settings;
    dcd_error error;
    bool finished = false;
    const char *link = getenv(KEEPER_LINK_VARIABLE);
    log_open();
    if (!link) config_settle_variables();
    if (config_parse(argc, argv, &settings, &finished, &error) != DCD_OK) {
        log_line("%s", error.message);
        return EXIT_USAGE;
    }
    if (finished) return EXIT_SUCCESS;
    const char *backend_name = getenv(CHECK_VARIABLE);
    if (backend_name) {
        const dcd_code code = check_succession(&settings, backend_name, &error);
        if (code != DCD_OK) log_line("%s", error.message);
        _exit(code == DCD_OK ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    signal(SIGPIPE, SIG_IGN);
    allow_all_descriptors();
    if (link) return run_as_engine(&settings, (int)strtol(link, NULL, 10));
    config_report_unknown_variables();
    return keeper_run(&settings);
}
