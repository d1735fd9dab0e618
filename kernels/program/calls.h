/* A list of checked calls with their addresses and sizes: what a back end launches. */
#ifndef DECODED_KERNELS_PROGRAM_CALLS_H
#define DECODED_KERNELS_PROGRAM_CALLS_H

#include "kernels/program/planner.h"
#include "kernels/program/workspace.h"

/* Sums over a list, so that accounting for it need not visit each call. */
typedef struct call_totals {
    int calls;
    double bytes, work, largest_work; /* see op_checked */
    struct {
        int calls;
        double bytes;
    } ops[OP_COUNT];
} call_totals;

/* All zeros is an empty one. */
typedef struct call_list {
    planned_call *calls;
    int count, capacity;
    call_totals totals;
    workspace_size needs; /* once it is planned */
} call_list;

/* Checks the call and appends it. `constants` is for op_context. */
dcd_code call_list_add(call_list *list, const op_call *call, uint32_t constants, dcd_error *error);
dcd_code call_list_append(call_list *list, const op_checked *call, uint32_t constants,
                          dcd_error *error);
void call_list_free(call_list *list); /* and makes it empty */

/* Here and below, `*failed_call` is set only if a call fails. */
dcd_code call_list_plan(call_list *list, planner *plans, int *failed_call, dcd_error *error);

/* Where a list runs. */
typedef struct launch_site {
    const backend *api;
    backend_stream *stream;
    const stream_workspace *workspace; /* holds the list's needs */
    uint64_t *faults;                  /* a fault word for each call */
} launch_site;

/* Puts a planned list on the stream, which may be capturing. */
dcd_code call_list_launch(call_list *list, const launch_site *site, int *failed_call,
                          dcd_error *error);

/* Clears the host's view of `count` fault words. Gives the first call that had set its word, and
 * that word; -1 if none had. */
int faults_take(uint64_t *faults, int count, uint64_t *word);

#endif
