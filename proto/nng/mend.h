/* What our copy of nng offers besides nng's own functions. */
#ifndef DECODED_PROTO_NNG_MEND_H
#define DECODED_PROTO_NNG_MEND_H

#include <nng/nng.h>

/* A pidfd of the process that made an ipc:// connection, in whichever PID namespace it runs. Else
 * -1, with errno ENOPROTOOPT before Linux 6.5. */
int pipe_peer_process(nng_pipe pipe);

#endif
