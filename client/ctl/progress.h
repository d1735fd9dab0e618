/* Shows a long job on standard error: its notes, and on a terminal a progress bar. */
#ifndef DECODED_CTL_PROGRESS_H
#define DECODED_CTL_PROGRESS_H

#include <decoded/checkpoint.h>
#include <stdbool.h>

typedef struct progress_bar {
    bool shown;
    uint64_t started_ns, drawn_ns;
} progress_bar;

dcd_observer progress_start(progress_bar *bar);
/* Erases the bar, and gives the seconds since the start. */
double progress_end(const progress_bar *bar);

#endif
