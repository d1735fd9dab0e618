/* dcd_read_layer: a checkpoint of the caller's tensors, for the rules of linear.c. */
#include "client/checkpoint/linear.h"
#include "proto/layout.h"

static dcd_code list_parts(checkpoint *held, const safetensors *source, const dcd_part *parts,
                           size_t count, dcd_error *error) {
    ALLOCATE(&held->memory, held->tensors, count);
    for (; held->count < count; held->count++) {
        const dcd_part *part = &parts[held->count];
        REQUIRE(part->name);
        const dcd_layout layout =
            dcd_dense(part->layout.dtype, part->layout.ndim, part->layout.shape);
        TRY(layout_check(&layout, error));
        held->tensors[held->count] = (stored_tensor){.name = (char *)part->name,
                                                     .layout = layout,
                                                     .offset = held->count,
                                                     .size = (uint64_t)layout_bytes(&layout),
                                                     .file = source};
    }
    checkpoint_sort(held);
    return DCD_OK;
}

static dcd_code read_config(checkpoint *held, const char *text, dcd_error *error) {
    char *copy = arena_text(&held->memory, "%s", text);
    TRY(arena_check(&held->memory, error));
    TRY(checkpoint_parse_json(copy, "config", &held->config, error));
    return quantization_read(&held->quantization, held->config, NULL, error);
}

static dcd_code give_arguments(checkpoint *held, const linear *layer, dcd_argument_visitor *visit,
                               void *context, dcd_error *error) {
    const stored_tensor *const stored[] = {layer->weights, layer->scales, layer->bias};
    static const char *const names[] = {"w", "w_scale", "bias"};
    for (size_t i = 0; i < COUNT_OF(stored); i++)
        if (stored[i])
            visit(names[i], (int64_t)stored[i]->offset, &stored[i]->layout, NULL, context);
    if (!layer->factors.tensor) return DCD_OK;
    const dcd_layout layout = linear_factor_layout(layer);
    float *values;
    ALLOCATE(&held->memory, values, (size_t)layout_count(&layout));
    TRY(linear_fill_factors(layer, values, error));
    visit(linear_factor_argument(layer), -1, &layout, values, context);
    return DCD_OK;
}

dcd_code dcd_read_layer(const char *name, const dcd_part *parts, size_t count, const char *config,
                        dcd_part_reader *read, dcd_argument_visitor *visit, void *context,
                        const char **op, dcd_error *error) {
    REQUIRE(name);
    REQUIRE(read);
    REQUIRE(visit);
    REQUIRE(op);
    if (count > 0) REQUIRE(parts);
    const safetensors source = {.read = read, .context = context};
    checkpoint held = {0};
    linear layer = {0};
    dcd_code code = list_parts(&held, &source, parts, count, error);
    if (code == DCD_OK && config) code = read_config(&held, config, error);
    if (code == DCD_OK) code = linear_find_alone(&held, name, &layer, error);
    if (code == DCD_OK) code = give_arguments(&held, &layer, visit, context, error);
    if (code == DCD_BAD_ARGUMENT) error_prefix(error, "layer '%.150s'", name);
    *op = format_op(layer.format);
    checkpoint_close(&held);
    return code;
}
