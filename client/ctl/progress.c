#include "client/ctl/progress.h"

#include "client/ctl/command.h"

#include <string.h>
#include <unistd.h>

enum { BAR_WIDTH = 30, REDRAW_NS = 100000000 };

static void erase(const progress_bar *bar) {
    if (bar->shown) fputs("\r\033[K", stderr);
}

static int draw(uint64_t done, uint64_t total, void *context) {
    progress_bar *bar = context;
    const uint64_t now = now_ns();
    if (!bar->shown || (now - bar->drawn_ns < REDRAW_NS && done < total)) return 0;
    bar->drawn_ns = now;
    const double fraction = done < total ? (double)done / (double)total : 1;
    const double rate = (double)done * 1e9 / (double)(now - bar->started_ns + 1);
    char cells[BAR_WIDTH + 1] = "";
    memset(cells, '#', (size_t)(fraction * BAR_WIDTH));
    fprintf(stderr, "\r[%-*s] %3.0f%%  %s of %s  %s/s\033[K", BAR_WIDTH, cells, fraction * 100,
            size_to_text(done).text, size_to_text(total).text, size_to_text((uint64_t)rate).text);
    return 0;
}

static void note(const char *text, void *context) {
    erase(context);
    warn("%s", text);
}

dcd_observer progress_start(progress_bar *bar) {
    *bar = (progress_bar){.shown = isatty(STDERR_FILENO), .started_ns = now_ns()};
    return (dcd_observer){.progress = draw, .note = note, .context = bar};
}

double progress_end(const progress_bar *bar) {
    erase(bar);
    return (double)(now_ns() - bar->started_ns) / 1e9;
}
