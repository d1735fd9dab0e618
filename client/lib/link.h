/* An nng socket to a daemon, and what every entry point needs before it may touch one. */
#ifndef DECODED_CLIENT_LINK_H
#define DECODED_CLIENT_LINK_H

#include "proto/error.h"

#include <decoded/decoded.h>
#include <nng/nng.h>
#include <pthread.h>

enum { NS_PER_US = 1000, NS_PER_MS = 1000000, NS_PER_S = 1000000000 };

#define fail_no_memory(error) fail((error), DCD_OUT_OF_MEMORY, "the client is out of host memory")

/* DCD_FORKED in the child of a process that has opened a link: nng would abort there. */
dcd_code refuse_if_forked(dcd_error *error);

/* Copies into zeros a struct that begins with its size, from any version of the header. It had
 * `first_size` in the first, and the macro `start` begins one. */
dcd_code copy_sized(void *own, size_t own_size, size_t first_size, const void *given,
                    const char *what, const char *start, dcd_error *error);
#define SIZE_UP_TO(type, last) (offsetof(type, last) + sizeof((type){0}.last))

/* The caller's options, from any version of the header, with the defaults filled in. */
dcd_code options_complete(const dcd_options *given, dcd_options *options, dcd_error *error);

/* On the clock of now_ns; UINT64_MAX for a negative timeout. */
uint64_t deadline_after(int timeout_ms);
void sleep_ms(int milliseconds);
/* A condition whose deadlines are on that clock too. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, uint64_t deadline);
/* Starts a thread that takes none of the program's signals. */
dcd_code start_thread(pthread_t *thread, void *(*run)(void *), void *argument, dcd_error *error);

/* A REQ socket that has no timeouts and never repeats a request merely because time has passed. */
dcd_code link_open(nng_socket *socket, dcd_error *error);
/* Returns once connected. With `redial`, nng tries to restore a lost connection. */
dcd_code link_dial(nng_socket socket, const char *url, const dcd_options *options, bool redial,
                   nng_dialer *dialer, dcd_error *error);
/* Whether a local daemon has sockets that no engine listens on. Never blocks. */
bool link_between_engines(const char *url);
/* Swaps the dialer for a new one, which connects in the background. A failure keeps the old one. */
void link_replace_dialer(nng_socket socket, const char *url, const char *tls_ca_file,
                         nng_dialer *dialer);

#endif
