/* Ending mappings. The second function, for a client that is closing, tells the daemon nothing. */
#ifndef DECODED_CLIENT_MAPPING_H
#define DECODED_CLIENT_MAPPING_H

#include <decoded/decoded.h>

void mapping_forget(dcd_client *client, dcd_buffer buffer);
void mapping_forget_all(dcd_client *client);

#endif
