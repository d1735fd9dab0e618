/* What decodectl's commands share.
 *
 * To add one: define a `command` in a file of its own, and name it in COMMANDS. Its flags, its
 * argument count and its help then follow from that record. */
#ifndef DECODED_CTL_COMMAND_H
#define DECODED_CTL_COMMAND_H

#include "proto/layout.h"
#include "proto/wire/local.h"

#include <decoded/decoded.h>
#include <jansson.h>

#define COMMANDS(X)                                                                                \
    X(model)                                                                                       \
    X(generate)                                                                                    \
    X(call)                                                                                        \
    X(load) X(ls) X(rm) X(stats) X(top) X(clients) X(evict) X(restart) X(doctor) X(demo) X(bench)

enum { MAX_COMMAND_FLAGS = 16, ANY_NUMBER = INT32_MAX };

typedef struct flag {
    const char *name;
    const char *value; /* its placeholder in the help; NULL for a switch */
    const char *help;
} flag;

typedef struct invocation {
    const char *url, *stats_url; /* NULL: the default */
    dcd_options options;
    char **arguments;
    int count;
    const char *flags[MAX_COMMAND_FLAGS]; /* as in the command's list; NULL if not given */
} invocation;

typedef struct command {
    const char *name, *usage, *summary;
    const char *details; /* may be NULL */
    int least, most;     /* arguments */
    flag flags[MAX_COMMAND_FLAGS];
    void (*print_more_help)(void); /* may be NULL */
    /* One of these two: the second gets a connected client. */
    dcd_code (*run)(const invocation *given, dcd_error *error);
    dcd_code (*run_connected)(const invocation *given, dcd_client *client, dcd_error *error);
} command;

#define X(name) extern const command name##_command;
COMMANDS(X)
#undef X

/* These end the program when memory runs out. */
void *allocate(size_t count, size_t size) __attribute__((returns_nonnull)); /* zeroed */
void *reallocate(void *memory, size_t count, size_t size) __attribute__((returns_nonnull));
char *format_text(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

/* Text from a file or from another client, with control characters made harmless. */
void print_safely(FILE *stream, const char *text);
void warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The value of the flag `--name`. A NULL `text` leaves `*number` as it is. */
dcd_code read_whole(const char *name, const char *text, int64_t least, int64_t most,
                    int64_t *number, dcd_error *error);
bool ends_with(const char *text, const char *suffix);

/* Refuses a --url that has no stats socket beside it, unless --stats is given too. */
dcd_code require_stats_url(const invocation *given, dcd_error *error);
/* The daemon's stats; the caller drops the reference. */
dcd_code fetch_stats(const invocation *given, json_t **stats, dcd_error *error);
/* By a path such as "memory.device_bytes". What is missing is NULL, 0 or "". */
json_t *value_at(json_t *object, const char *path);
uint64_t number_at(json_t *object, const char *path);
const char *text_at(json_t *object, const char *path);

#endif
