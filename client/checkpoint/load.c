/* dcd_load: streams a checkpoint into the daemon, and then publishes all its names in one step.
 * Until then the memory is this client's own, and goes when it does. */
#include "client/checkpoint/plan.h"
#include "client/checkpoint/upload.h"
#include "proto/layout.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of each kind of note. A checkpoint in another format has thousands of refused layers. */
enum { MOST_NOTES = 20 };

typedef struct loader {
    dcd_client *client;
    dcd_load_options options;
    load_plan plan;
    upload *stream;
} loader;

/* The bits that are all set in a NaN; 0 for a tensor that is not one of scale bytes. */
static uint8_t nan_bits(const block *whole) {
    const dcd_dtype dtype = whole->layout.dtype;
    if (dtype == DCD_E8M0) return 0xFF;
    const bool scales = dtype == DCD_E4M3 && strstr(whole->members->name, "scale");
    return whole->has_scales || scales ? 0x7F : 0;
}

static dcd_code store_tensor(loader *load, const block *whole, const stored_tensor *tensor,
                             dcd_error *error) {
    nan_count nans = {.bits = nan_bits(whole)};
    TRY(upload_stored(load->stream, tensor, 0, tensor->size, &nans, error));
    if (nans.count > 0)
        observer_note(&load->options.observer,
                      "'%s' has NaN in %" PRIu64 " of its scale bytes, first at %" PRIu64
                      "; the outputs that use them will be NaN",
                      tensor->name, nans.count, nans.first);
    return DCD_OK;
}

static dcd_code store_factors(loader *load, const linear *layer, dcd_error *error) {
    const dcd_layout layout = linear_factor_layout(layer);
    const size_t size = (size_t)layout_bytes(&layout);
    float *values = malloc(size);
    if (!values) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    dcd_code code = linear_fill_factors(layer, values, error);
    if (code == DCD_OK) code = upload_bytes(load->stream, values, size, error);
    free(values);
    return code;
}

static dcd_code allocate_block(const loader *load, block *whole, dcd_error *error) {
    const uint64_t size = (uint64_t)layout_bytes(&whole->layout);
    const bool mappable = load->options.flags & DCD_PUBLISH_MAPPABLE;
    const dcd_code code =
        dcd_alloc(load->client, mappable ? DCD_MEMORY_MAPPABLE_WEIGHTS : DCD_MEMORY_WEIGHTS,
                  size ? size : 1, &whole->buffer, error);
    if (code != DCD_OK) error_prefix(error, "%.200s", whole->members->stack);
    return code;
}

static dcd_code store_block(loader *load, const block *whole, dcd_error *error) {
    TRY(upload_seek(load->stream, whole->buffer, 0, error));
    for (const member *one = whole->members; one < whole->members + whole->count; one++)
        TRY(one->tensor ? store_tensor(load, whole, one->tensor, error)
                        : store_factors(load, one->layer, error));
    return DCD_OK;
}

static dcd_code store_all(loader *load, uint64_t *bytes, dcd_error *error) {
    for (block *each = load->plan.blocks; each; each = each->next) {
        TRY(allocate_block(load, each, error));
        *bytes += (uint64_t)layout_bytes(&each->layout);
    }
    TRY(upload_open(load->client, &load->options.observer, *bytes, &load->stream, error));
    dcd_code code = DCD_OK;
    for (const block *each = load->plan.blocks; each && code == DCD_OK; each = each->next)
        code = store_block(load, each, error);
    return upload_close(load->stream, code, error);
}

typedef struct name_check {
    const load_plan *plan;
    dcd_code code;
    dcd_error *error;
} name_check;

static int check_name(const dcd_entry *entry, void *context) {
    name_check *check = context;
    if (plan_has_label(check->plan, entry->name))
        check->code = fail(check->error, DCD_EXISTS,
                           "'%s' is already published; use --replace or --prefix", entry->name);
    return check->code != DCD_OK;
}

/* The publish would refuse a taken name only after all the reading. */
static dcd_code check_names(const loader *load, dcd_error *error) {
    name_check check = {&load->plan, DCD_OK, error};
    TRY(dcd_list(load->client, load->plan.prefix, check_name, &check, error));
    return check.code;
}

static dcd_code publish(loader *load, dcd_error *error) {
    load_plan *plan = &load->plan;
    const char **names;
    dcd_tensor *tensors;
    ALLOCATE(&plan->memory, names, plan->label_count);
    ALLOCATE(&plan->memory, tensors, plan->label_count);
    for (size_t i = 0; i < plan->label_count; i++) {
        names[i] = plan->labels[i].name;
        tensors[i] = label_tensor(&plan->labels[i]);
    }
    return dcd_publish_with_refusals(load->client, names, tensors, plan->label_count,
                                     plan->refusals, plan->refusal_count, load->options.flags,
                                     error);
}

static void tell_what_is_left_out(const loader *load) {
    const dcd_observer *observer = &load->options.observer;
    const load_plan *plan = &load->plan;
    for (size_t i = 0; i < plan->refusal_count && i < MOST_NOTES; i++)
        observer_note(observer, "'%s' is no layer: %s", plan->refusals[i].name,
                      plan->refusals[i].cause);
    if (plan->refusal_count > MOST_NOTES)
        observer_note(observer, "%zu more layers are refused; a call by name gives the cause",
                      plan->refusal_count - MOST_NOTES);
    size_t strays = 0;
    for (size_t i = 0; i < plan->files->count; i++) {
        const stored_tensor *tensor = &plan->files->tensors[i];
        if (tensor->flaw && strays++ < MOST_NOTES)
            observer_note(observer, "'%s' %s", tensor->name, tensor->flaw);
    }
    if (strays > MOST_NOTES)
        observer_note(observer, "the index disagrees about %zu more tensors", strays - MOST_NOTES);
}

static dcd_code load_files(loader *load, dcd_load_summary *summary, dcd_error *error) {
    load_plan *plan = &load->plan;
    TRY(plan_tensors(plan, !load->options.raw, error));
    if (!load->options.raw) TRY(plan_layers(plan, error));
    TRY(plan_finish(plan, error));
    if (!(load->options.flags & DCD_PUBLISH_REPLACE)) TRY(check_names(load, error));
    tell_what_is_left_out(load);
    *summary = (dcd_load_summary){
        .layers = plan->layers, .refused_layers = plan->refusal_count, .stacks = plan->stacks};
    for (size_t i = 0; i < plan->files->count; i++)
        summary->tensors += plan->files->tensors[i].file != NULL;
    TRY(store_all(load, &summary->bytes, error));
    return publish(load, error);
}

dcd_code dcd_load(dcd_client *client, const char *path, const dcd_load_options *options,
                  dcd_load_summary *summary, dcd_error *error) {
    REQUIRE(client);
    REQUIRE(path);
    if (options && options->size != sizeof *options)
        return fail(error, DCD_BAD_ARGUMENT, "options: start from DCD_LOAD_OPTIONS()");
    checkpoint files;
    loader load = {.client = client, .plan.files = &files};
    if (options) load.options = *options;
    load.plan.prefix = load.options.prefix ? load.options.prefix : "";
    dcd_code code = checkpoint_open(path, &files, error);
    if (code == DCD_OK) code = load_files(&load, summary ? summary : &(dcd_load_summary){0}, error);
    for (const block *each = load.plan.blocks; each && each->buffer; each = each->next)
        if (dcd_free(client, each->buffer, NULL) != DCD_OK) break;
    plan_free(&load.plan);
    checkpoint_close(&files);
    return code;
}
