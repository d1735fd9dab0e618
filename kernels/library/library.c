/* libdecoded_kernels: checks a call, finds its plan and launches it on the caller's stream. */
#include "kernels/library/faults.h"
#include "kernels/program/calls.h"

#include <decoded/kernels.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_PLANS = 4096 };

struct dcd_kernels {
    const backend *api;
    device_info device;
    planner plans;
    plan_counts counts;
    pthread_mutex_t lock; /* of what follows */
    fault_table faults;
};

dcd_code dcd_kernels_open(const char *backend_name, int device, dcd_kernels **kernels,
                          dcd_error *error) {
    REQUIRE(kernels);
    *kernels = NULL;
    REQUIRE(backend_name);
    if (strcmp(backend_name, "auto") == 0)
        return fail(error, DCD_BAD_ARGUMENT, "name the back end that your memory is on, not auto");
    dcd_kernels *made = calloc(1, sizeof *made);
    if (!made) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    dcd_code code = backend_load(backend_name, &made->api, error);
    if (code == DCD_OK) code = made->api->open(device, &made->device, error);
    if (code == DCD_OK) code = faults_open(&made->faults, made->api, &made->device, error);
    if (code != DCD_OK) {
        free(made);
        return code;
    }
    planner_init(&made->plans, made->api, &made->device, MAX_PLANS, &made->counts);
    pthread_mutex_init(&made->lock, NULL);
    *kernels = made;
    return DCD_OK;
}

void dcd_kernels_close(dcd_kernels *kernels) {
    if (!kernels) return;
    planner_destroy(&kernels->plans);
    kernels->api->slab_destroy(&kernels->faults.words);
    pthread_mutex_destroy(&kernels->lock);
    free(kernels);
}

static dcd_code read_call(const dcd_kernel_call *call, op_call *read, dcd_error *error) {
    REQUIRE(call);
    REQUIRE(call->op);
    op_id op;
    int index;
    TRY(op_find(call->op, strlen(call->op), &op, error));
    op_call_init(read, op);
    for (const dcd_argument *tensor = call->tensors; tensor && tensor->name; tensor++) {
        TRY(op_find_tensor(op, tensor->name, strlen(tensor->name), &index, error));
        read->tensors[index] = (op_tensor){tensor->data, tensor->layout};
    }
    for (const dcd_setting *option = call->options; option && option->name; option++) {
        if (strcmp(option->name, DCD_CONSTANT_WEIGHTS) == 0 && !option->text) continue;
        TRY(op_find_option(op, option->name, strlen(option->name), &index, error));
        TRY(option->text ? op_set_text(read, index, option->text, strlen(option->text), error)
                         : op_set_number(read, index, option->number, error));
    }
    return DCD_OK;
}

dcd_code dcd_kernels_output_layout(const dcd_kernel_call *call, const char *argument,
                                   dcd_layout *layout, dcd_error *error) {
    REQUIRE(argument);
    REQUIRE(layout);
    op_call read;
    int index;
    dcd_layout outputs[OP_MAX_TENSORS];
    TRY(read_call(call, &read, error));
    TRY(op_find_tensor(read.op, argument, strlen(argument), &index, error));
    if (op_table[read.op].tensors[index].role != DCD_OUTPUT)
        return fail(error, DCD_BAD_ARGUMENT, "%s is not an output of %s", argument, call->op);
    TRY(op_output_layouts(&read, outputs, error));
    *layout = outputs[index];
    return DCD_OK;
}

/* The call's tensors that it promises are constant. */
static uint32_t constants_of(const dcd_kernel_call *call, op_id op) {
    uint32_t constants = 0;
    for (const dcd_setting *option = call->options; option && option->name; option++) {
        if (strcmp(option->name, DCD_CONSTANT_WEIGHTS) != 0 || option->number == 0) continue;
        for (int i = 0; i < op_table[op].tensor_count; i++)
            if (op_table[op].tensors[i].traits & DCD_TRAIT_WEIGHT) constants |= 1U << i;
    }
    return constants;
}

static dcd_code prepare(dcd_kernels *kernels, const dcd_kernel_call *call, planned_call *ready,
                        dcd_error *error) {
    REQUIRE(kernels);
    op_call read;
    *ready = (planned_call){0};
    TRY(read_call(call, &read, error));
    TRY(op_check(&read, &ready->checked, error));
    for (const dcd_argument *tensor = call->tensors; tensor && tensor->name; tensor++)
        if (!tensor->data && dcd_layout_span(&tensor->layout) > 0)
            return fail(error, DCD_BAD_ARGUMENT, "%s: its data is NULL", tensor->name);
    if (ready->checked.empty) return DCD_OK;
    ready->context.constants = constants_of(call, read.op);
    pthread_mutex_lock(&kernels->lock);
    ready->context.fault = faults_word(&kernels->faults, &ready->checked);
    pthread_mutex_unlock(&kernels->lock);
    return planner_find(&kernels->plans, &ready->checked, &ready->plan, error);
}

/* With room to align it, so that any memory will do. */
static uint64_t bytes_for(const op_plan *plan) {
    return plan->workspace_bytes ? plan->workspace_bytes + WORKSPACE_ALIGNMENT : 0;
}

dcd_code dcd_kernels_workspace(dcd_kernels *kernels, const dcd_kernel_call *call, uint64_t *bytes,
                               dcd_error *error) {
    REQUIRE(bytes);
    planned_call ready;
    TRY(prepare(kernels, call, &ready, error));
    *bytes = bytes_for(&ready.plan);
    return DCD_OK;
}

static dcd_code enqueue(const backend *api, const planned_call *ready, dcd_error *error) {
    const op_plan *plan = &ready->plan;
    TRY(api->zero_counters(ready->context.stream, ready->context.workspace, plan->zeroed_bytes,
                           error));
    return api->kernels[ready->checked.op]->launch(plan, &ready->checked.args, &ready->context,
                                                   error);
}

/* A stream for each call lets threads run side by side, and works in a forked child. */
static dcd_code run_on_cpu(const backend *api, planned_call *ready, dcd_error *error) {
    TRY(api->stream_create(&ready->context.stream, error));
    const dcd_code code = enqueue(api, ready, error);
    api->stream_destroy(ready->context.stream);
    return code;
}

dcd_code dcd_kernels_launch(dcd_kernels *kernels, const dcd_kernel_call *call, void *stream,
                            void *workspace, uint64_t workspace_bytes, dcd_error *error) {
    planned_call ready;
    TRY(prepare(kernels, call, &ready, error));
    if (ready.checked.empty) return DCD_OK;
    const uint64_t needed = bytes_for(&ready.plan), given = workspace ? workspace_bytes : 0;
    if (given < needed)
        return fail(error, DCD_BAD_ARGUMENT, "workspace: got %" PRIu64 " bytes, needs %" PRIu64,
                    given, needed);
    if (needed)
        ready.context.workspace = (char *)workspace + -(uintptr_t)workspace % WORKSPACE_ALIGNMENT;
    ready.context.stream = stream;
    if (strcmp(kernels->api->name, "cpu") == 0) return run_on_cpu(kernels->api, &ready, error);
    return enqueue(kernels->api, &ready, error);
}

dcd_code dcd_kernels_error(dcd_kernels *kernels, dcd_error *error) {
    REQUIRE(kernels);
    pthread_mutex_lock(&kernels->lock);
    const dcd_code code = faults_collect(&kernels->faults, error);
    pthread_mutex_unlock(&kernels->lock);
    return code;
}
