#include "daemon/device/loss.h"

#include "daemon/log.h"

#include <stdlib.h>
#include <unistd.h>

void exit_if_device_lost(dcd_code code, const dcd_error *error) {
    if (code != DCD_DEVICE_ERROR) return;
    log_line("the device is lost: %s", error->message);
    _exit(EXIT_FAILURE);
}
