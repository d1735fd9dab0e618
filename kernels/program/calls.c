#include "kernels/program/calls.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

dcd_code call_list_append(call_list *list, const op_checked *call, uint32_t constants,
                          dcd_error *error) {
    if (list->count == list->capacity) {
        const int capacity = 2 * list->capacity + 1;
        planned_call *grown = realloc(list->calls, (size_t)capacity * sizeof *grown);
        if (!grown) return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the calls");
        list->calls = grown;
        list->capacity = capacity;
    }
    planned_call *added = &list->calls[list->count++];
    memcpy(&added->checked, call, sizeof *call); /* with its padding, which is zero */
    added->independent = false;
    added->context = (op_context){.constants = constants};

    call_totals *totals = &list->totals;
    totals->calls++;
    totals->ops[call->op].calls++;
    if (call->empty) return DCD_OK;
    totals->ops[call->op].bytes += call->bytes;
    totals->bytes += call->bytes;
    totals->work += call->work;
    totals->largest_work = fmax(totals->largest_work, call->work);
    return DCD_OK;
}

dcd_code call_list_add(call_list *list, const op_call *call, uint32_t constants, dcd_error *error) {
    op_checked checked;
    TRY(op_check(call, &checked, error));
    return call_list_append(list, &checked, constants, error);
}

void call_list_free(call_list *list) {
    free(list->calls);
    *list = (call_list){0};
}

dcd_code call_list_plan(call_list *list, planner *plans, int *failed_call, dcd_error *error) {
    for (int i = 0; i < list->count; i++) {
        planned_call *call = &list->calls[i];
        if (call->checked.empty) continue;
        call->context.lone = list->count == 1;
        const dcd_code code = planner_find(plans, &call->checked, &call->plan, error);
        if (code != DCD_OK) {
            *failed_call = i;
            return code;
        }
        list->needs = workspace_cover(list->needs, workspace_size_of(&call->plan));
    }
    return DCD_OK;
}

/* Launches the first of the calls, or several. */
static dcd_code launch_some(const backend *api, const planned_call *calls, int count, int *launched,
                            dcd_error *error) {
    *launched = 0;
    if (api->join && !calls->checked.empty) TRY(api->join(calls, count, launched, error));
    if (*launched > 0) return DCD_OK;
    *launched = 1;
    if (calls->checked.empty) return DCD_OK;
    return api->kernels[calls->checked.op]->launch(&calls->plan, &calls->checked.args,
                                                   &calls->context, error);
}

dcd_code call_list_launch(call_list *list, const launch_site *site, int *failed_call,
                          dcd_error *error) {
    for (int i = 0; i < list->count; i++) {
        planned_call *call = &list->calls[i];
        if (call->checked.empty) continue;
        call->context.stream = site->stream;
        call->context.workspace = workspace_for(site->workspace, &call->plan);
        call->context.fault = site->faults + i;
    }
    for (int i = 0, launched; i < list->count; i += launched) {
        const dcd_code code =
            launch_some(site->api, list->calls + i, list->count - i, &launched, error);
        if (code == DCD_OK) continue;
        *failed_call = i;
        return code;
    }
    return DCD_OK;
}

int faults_take(uint64_t *faults, int count, uint64_t *word) {
    /* The words are zero if the first is and each equals the next: 0.1 us for a thousand. */
    if (count == 0 ||
        (faults[0] == 0 && memcmp(faults, faults + 1, (size_t)(count - 1) * sizeof *faults) == 0))
        return -1;
    int first = -1;
    for (int i = count - 1; i >= 0; i--) {
        const uint64_t taken = atomic_exchange((_Atomic uint64_t *)&faults[i], 0);
        if (taken == 0) continue;
        first = i;
        *word = taken;
    }
    return first;
}
