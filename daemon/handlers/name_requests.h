/* publish, lookup, list and remove. */
#ifndef DECODED_DAEMON_HANDLERS_NAME_REQUESTS_H
#define DECODED_DAEMON_HANDLERS_NAME_REQUESTS_H

#include "daemon/handlers/services.h"

request_handler handle_publish, handle_lookup, handle_list, handle_remove;

void publication_forget_client(client *c);

#endif
