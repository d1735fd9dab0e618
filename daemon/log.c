#include "daemon/log.h"

#include "proto/error.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static atomic_uint dropped_lines;

/* O_NONBLOCK on the inherited descriptor would change it for whoever else has it, such as a shell.
 */
void log_open(void) {
    struct stat status;
    if (fstat(STDERR_FILENO, &status) != 0) return;
    if (!S_ISFIFO(status.st_mode) && !isatty(STDERR_FILENO)) return;
    const int own = open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    if (own < 0) return;
    dup2(own, STDERR_FILENO);
    close(own);
}

static int write_now(const char *line, size_t size) {
    const ssize_t sent = send(STDERR_FILENO, line, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0 || errno != ENOTSOCK) return sent >= 0;
    /* For another user's pipe, which log_open could not open anew. */
    struct pollfd room = {STDERR_FILENO, POLLOUT, 0};
    return poll(&room, 1, 0) > 0 && write(STDERR_FILENO, line, size) >= 0;
}

void log_line(const char *format, ...) {
    char text[960], line[PIPE_BUF]; /* which a pipe takes whole or not at all */
    const int caller_errno = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    const unsigned dropped = atomic_exchange(&dropped_lines, 0);
    int at = 0;
    if (dropped) at = sprintf(line, "decoded: %u lines were dropped: the log was full\n", dropped);
    at += sprintf(line + at, "decoded: ");
    for (const char *c = text, *plain = text; *c; c++) {
        if (c >= plain) plain = c + control_length(c);
        at += sprintf(line + at, c < plain ? "\\x%02x" : "%c", (unsigned char)*c);
    }
    line[at++] = '\n';
    if (!write_now(line, (size_t)at)) dropped_lines += dropped + 1;
    errno = caller_errno;
}
