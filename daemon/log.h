/* One line to standard error, from any thread. Control characters are escaped, so text that came
 * from a client cannot forge a line. */
#ifndef DECODED_DAEMON_LOG_H
#define DECODED_DAEMON_LOG_H

void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

#endif
