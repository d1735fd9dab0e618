/* A lost device, which no call can mend. */
#ifndef DECODED_DAEMON_DEVICE_LOSS_H
#define DECODED_DAEMON_DEVICE_LOSS_H

#include "proto/error.h"

/* Ends the engine if `code` means that the device is lost. Any thread. */
void exit_if_device_lost(dcd_code code, const dcd_error *error);

#endif
