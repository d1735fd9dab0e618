/* The log: lines on standard error. */
#ifndef DECODED_DAEMON_LOG_H
#define DECODED_DAEMON_LOG_H

/* Keeps a pipe or terminal that nobody reads from blocking this process and its children. */
void log_open(void);

/* From any thread, and never waiting: a line that finds no room is dropped, and the next one says
 * so. Control characters are escaped, so text that came from a client cannot forge a line. */
void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
