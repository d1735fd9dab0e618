/* write, read and run: bytes between messages and buffers, around a step if there is one. */
#ifndef DECODED_DAEMON_HANDLERS_TRANSFER_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_TRANSFER_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_write, handle_read, handle_run;

#endif
