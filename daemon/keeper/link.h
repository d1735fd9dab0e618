/* The stream socket between the keeper and its engine.
 *
 * To the keeper a record is a key, some bytes and up to two descriptors. It never looks inside, so
 * an old keeper can hand its records to a newer engine. For the same reason these frames and the
 * engine's signals and exit statuses can be added to, and never changed. */
#ifndef DECODED_DAEMON_KEEPER_LINK_H
#define DECODED_DAEMON_KEEPER_LINK_H

#include "proto/wire/local.h"

#include <signal.h>

/* In the engine's environment: the number of its end of the socket. */
#define KEEPER_LINK_VARIABLE "DECODED_KEEPER_LINK"
/* Set only for the spare (spare.h): its back end's path or nothing, and the user's LD_PRELOAD. */
#define SPARE_VARIABLE "DECODED_KEEPER_SPARE"
#define SPARE_PRELOAD_VARIABLE "DECODED_KEEPER_PRELOAD"

/* Both make the engine drain. After the first, which it may refuse, it leaves its clients to the
 * next engine. */
#define SIGNAL_RESTART SIGHUP
#define SIGNAL_STOP SIGUSR1

enum {
    EXIT_USAGE = 2,   /* a setting is wrong */
    EXIT_RESTART = 75 /* the engine drained and wants a successor */
};

typedef enum frame_kind {
    FRAME_PUT,    /* adds a record, or replaces its bytes and keeps its descriptors */
    FRAME_DELETE, /* of `key` */
    FRAME_BEGIN,  /* the changes up to FRAME_COMMIT take effect together or not at all */
    FRAME_COMMIT, /* from the keeper: that was the last record */
    FRAME_READY,  /* the engine has loaded its checkpoints */
    FRAME_BEAT,   /* it serves, and makes progress */
    FRAME_FILE,   /* a file of its own, with its path and a file_role; to older keepers a beat */
} frame_kind;

typedef enum file_role { FILE_PROGRAM, FILE_LIBRARY, FILE_BACKEND } file_role;

typedef struct frame {
    frame_kind kind;
    uint64_t key;
    char *data;
    uint32_t size;
    int fds[MAX_PASSED_FDS]; /* -1 where unused */
} frame;

/* Both block, and return false once the other side is gone or a socket timeout passes. */
bool frame_send(int socket, const frame *message);
bool frame_receive(int socket, frame *message);
/* Frees a received frame's bytes and closes its descriptors. */
void frame_release(frame *message);

/* Sends many frames in few system calls. */
typedef struct frame_batch {
    int socket;
    size_t size;
    char bytes[1 << 16];
} frame_batch;

bool batch_add(frame_batch *batch, const frame *message);
bool batch_flush(frame_batch *batch);

static inline frame bare_frame(frame_kind kind, uint64_t key) {
    return (frame){.kind = kind, .key = key, .fds = {-1, -1}};
}

#endif
