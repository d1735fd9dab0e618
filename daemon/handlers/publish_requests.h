/* publish and remove. */
#ifndef DECODED_DAEMON_HANDLERS_PUBLISH_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_PUBLISH_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_publish, handle_remove;

#endif
