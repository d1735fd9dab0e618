/* The spare: a copy in memory of the last program that served, with its libraries and its back end.
 * The keeper runs it when the program on disk is missing or does not start.
 *
 * Each engine that came from the disk offers its files, as FRAME_FILE. */
#ifndef DECODED_DAEMON_KEEPER_SPARE_H
#define DECODED_DAEMON_KEEPER_SPARE_H

#include "daemon/keeper/link.h"

#include <sys/stat.h>

enum { MAX_SPARE_FILES = 64 };

/* Begins as zeros, which is no program. The program is the first file. */
typedef struct spare {
    struct {
        file_role role;
        int fd;
        char *path;          /* that it was loaded by */
        struct stat on_disk; /* as it was then */
    } files[MAX_SPARE_FILES];
    int count;
} spare;

/* ---- In the keeper ---- */

/* Copies the file of a FRAME_FILE. */
void spare_add(spare *copy, const frame *offer);
void spare_clear(spare *copy);
/* Whether `program` and the libraries on disk are still the files that were copied. */
bool spare_is_on_disk(const spare *copy, const char *program);
/* In a child of the keeper. Returns only if it fails, with errno. */
void spare_run(const spare *copy, char *const *words);

/* ---- In an engine ---- */

/* First of all, while the files on disk are still those that were loaded. Says whether this process
 * is the spare, and then gives its back end's path, if it has one, in `*backend_path`. */
bool spare_begin(const char **backend_path);
/* Offers those files, and the library that holds `backend`, unless this process is the spare. */
void spare_offer(int link, const void *backend);

#endif
