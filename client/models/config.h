/* A model's config.json, read so that no key goes unnoticed.
 *
 * Asking for a key marks it as understood, and config_finish refuses the model for one that nobody
 * asked for. The first mistake is kept in `*error`. A getter then gives a harmless value, so that a
 * family reads on without a check. */
#ifndef DECODED_MODELS_CONFIG_H
#define DECODED_MODELS_CONFIG_H

#include "client/checkpoint/arena.h"

#include <jansson.h>

typedef struct config {
    json_t *object;
    json_t *unread;   /* the keys that nobody has asked for yet */
    const char *path; /* of the object within the file: "", or such as "rope_parameters." */
    dcd_error *error;
} config;

/* As a default: the key must be there. */
#define NEEDED (-1)

/* `object` may be NULL, for an empty one. */
config config_open(json_t *object, const char *path, dcd_error *error);
/* Refuses the keys that are left, unless they are switched off or known to leave the arithmetic
 * alone, and frees the rest. */
void config_finish(config *settings);

/* NULL if it is absent or null. */
json_t *config_get(config *settings, const char *key);
bool config_is_null(config *settings, const char *key);
/* A whole number that is positive, or may also be 0. */
int64_t config_size(config *settings, const char *key, int64_t otherwise);
int64_t config_count(config *settings, const char *key, int64_t otherwise);
double config_number(config *settings, const char *key, double otherwise);
bool config_flag(config *settings, const char *key, bool otherwise);
/* The key's text, which must be one of `words`. The first of them is the default. Gives its place
 * among them. Numbers, true and false count as text too. */
int config_choice(config *settings, const char *key, const char *words);
/* The same for entry `index` of a list that has `length` entries; -1 if there is no list. */
int config_choice_at(config *settings, const char *key, int64_t index, int64_t length,
                     const char *words);
/* Whether a list of numbers has this one. */
bool config_lists(config *settings, const char *key, int64_t number);

/* "config.json has KEY = VALUE, and decoded needs NEED" */
void config_refuse(config *settings, const char *key, const char *need);

#endif
