/* The daemon's open-ended replies, as JSON. */
#ifndef DECODED_CLIENT_JSON_H
#define DECODED_CLIENT_JSON_H

#include "proto/wire/wire.h"

#include <jansson.h>

/* What JSON cannot hold, such as bytes, becomes null. NULL if memory runs out. */
json_t *wire_to_json(const wire_value *value);
/* A map without its `code`, as text that the caller frees. */
dcd_code reply_to_json_text(const wire_value *reply, char **json, dcd_error *error);

#endif
