/* --load and --model: runs decodectl on each checkpoint in turn, so that the engine itself parses
 * no file. The ledger counts those that are done, and a later engine goes on from there. */
#ifndef DECODED_DAEMON_ADMIN_PRELOAD_H
#define DECODED_DAEMON_ADMIN_PRELOAD_H

#include "daemon/config.h"
#include "daemon/recovery/journal.h"

typedef struct preload {
    const config *settings;
    ledger *ledger;
    pid_t loader; /* 0 unless a checkpoint is being read */
    int output;   /* a file that takes what the loader prints */
    off_t output_read;
} preload;

bool preload_done(const preload *p);
/* Starts the next loader, or looks whether the running one has ended. Never blocks. */
dcd_code preload_continue(preload *p, dcd_error *error);
void preload_cancel(preload *p);

#endif
