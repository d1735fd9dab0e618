/* lookup and list. */
#ifndef DECODED_DAEMON_HANDLERS_NAME_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_NAME_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_lookup, handle_list;

#endif
