#include "kernels/program/compile.h"

#include <string.h>

static bool may_share_bytes(const op_tensor *a, const op_tensor *b) {
    const uintptr_t first = (uintptr_t)a->data, second = (uintptr_t)b->data;
    return a->layout.dtype && b->layout.dtype &&
           first < second + (uint64_t)dcd_layout_span(&b->layout) &&
           second < first + (uint64_t)dcd_layout_span(&a->layout);
}

static bool is_independent(const program *p, int index, dcd_sizes sizes, char *temporaries) {
    if (index == 0) return false;
    const op_call before = program_call_at(p, index - 1, sizes, temporaries);
    const op_call call = program_call_at(p, index, sizes, temporaries);
    for (int i = 0; i < op_table[before.op].tensor_count; i++)
        for (int j = 0; j < op_table[call.op].tensor_count; j++)
            if (((p->written[index - 1] >> i | p->written[index] >> j) & 1) &&
                may_share_bytes(&before.tensors[i], &call.tensors[j]))
                return false;
    return true;
}

dcd_code program_list(const program *p, dcd_sizes sizes, char *temporaries, planner *plans,
                      call_list *list, int *failed_call, dcd_error *error) {
    TRY(program_check_sizes(p, sizes, error));
    for (int i = 0; i < p->count; i++) {
        op_checked checked;
        const dcd_code code = program_bind(p, i, sizes, temporaries, &checked, error);
        if (code != DCD_OK) *failed_call = i;
        TRY(code);
        TRY(call_list_append(list, &checked, p->constants[i], error));
        list->calls[i].independent = is_independent(p, i, sizes, temporaries);
    }
    list->needs.temporaries = p->temporary_bytes;
    return call_list_plan(list, plans, failed_call, error);
}

dcd_code program_measure(const program *p, dcd_sizes sizes, planner *plans, workspace_size *needs,
                         int *failed_call, dcd_error *error) {
    call_list list = {0};
    const dcd_code code = program_list(p, sizes, NULL, plans, &list, failed_call, error);
    if (code == DCD_OK) *needs = workspace_cover(*needs, list.needs);
    call_list_free(&list);
    return code;
}

static dcd_code record(call_list *list, const launch_site *site, uint32_t *flag, uint32_t value,
                       backend_graph **graph, int *failed_call, dcd_error *error) {
    const backend *api = site->api;
    if (!workspace_holds(site->workspace, list->needs))
        return fail(error, DCD_LIMIT, "the workspace is too small for the program");
    TRY(api->capture_begin(site->stream, error));
    dcd_code code = call_list_launch(list, site, failed_call, error);
    if (code == DCD_OK && flag) code = api->signal(site->stream, flag, value, error);
    const dcd_code ended = api->capture_end(site->stream, graph, code == DCD_OK ? error : NULL);
    if (code != DCD_OK && ended == DCD_OK) api->graph_destroy(*graph);
    return code == DCD_OK ? ended : code;
}

dcd_code program_compile(const program *p, dcd_sizes sizes, planner *plans, const launch_site *site,
                         uint32_t *flag, uint32_t value, compiled *result, int *failed_call,
                         dcd_error *error) {
    call_list list = {0};
    char *temporaries = workspace_temporaries(site->workspace);
    dcd_code code = program_list(p, sizes, temporaries, plans, &list, failed_call, error);
    if (code == DCD_OK) code = record(&list, site, flag, value, &result->graph, failed_call, error);
    result->totals = list.totals;
    if (list.count > 0) memcpy(&result->first, &list.calls->checked, sizeof result->first);
    call_list_free(&list);
    return code;
}
