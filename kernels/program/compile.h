/* Compiling a program for given sizes, into one graph. It takes some microseconds for each call, so
 * it is not for a thread that others wait for. `*failed_call` is set only if a call fails. */
#ifndef DECODED_KERNELS_PROGRAM_COMPILE_H
#define DECODED_KERNELS_PROGRAM_COMPILE_H

#include "kernels/program/calls.h"
#include "kernels/program/program.h"

typedef struct compiled {
    backend_graph *graph;
    call_totals totals;
    op_checked first; /* its first call, if it has any */
} compiled;

/* Its calls, checked and planned. The caller frees the list, whatever the outcome. */
dcd_code program_list(const program *p, dcd_sizes sizes, char *temporaries, planner *plans,
                      call_list *list, int *failed_call, dcd_error *error);

/* Widens `*needs` to what the program needs at these sizes. */
dcd_code program_measure(const program *p, dcd_sizes sizes, planner *plans, workspace_size *needs,
                         int *failed_call, dcd_error *error);

/* The site's workspace must hold what was measured, and stay while the graph does. Unless `flag` is
 * NULL, the graph ends by signalling `value` there: 3 us sooner than a launch of its own would. */
dcd_code program_compile(const program *p, dcd_sizes sizes, planner *plans, const launch_site *site,
                         uint32_t *flag, uint32_t value, compiled *result, int *failed_call,
                         dcd_error *error);

#endif
