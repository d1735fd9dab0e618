/* alloc, import and free. */
#ifndef DECODED_DAEMON_HANDLERS_MEMORY_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_MEMORY_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_alloc, handle_import, handle_free;

#endif
