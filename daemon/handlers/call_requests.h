/* call and calls: checked here, with their inline tensors staged, and run on the lane. */
#ifndef DECODED_DAEMON_HANDLERS_CALL_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_CALL_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_call, handle_calls;

#endif
