#include "client/models/weights.h"

#include "proto/layout.h"

#include <stdarg.h>

void weights_fail(weights *store, dcd_code code, const char *format, ...) {
    if (store->error->code != DCD_OK) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(store->error->message, sizeof store->error->message, format, arguments);
    va_end(arguments);
    store->error->code = code;
}

static void *allocate(weights *store, size_t count, size_t size) {
    void *memory = store->error->code == DCD_OK ? arena_alloc(&store->memory, count, size) : NULL;
    if (!memory) weights_fail(store, DCD_OUT_OF_MEMORY, "no host memory");
    return memory;
}

/* ---- Finding ---- */

/* A router's bias lies under its name, and is for the family to take. */
void take_all(weights *store, const char *name, char joint) {
    const checkpoint *files = store->files;
    const size_t length = strlen(name);
    for (size_t i = checkpoint_seek(files, name);
         i < files->count && has_prefix(files->tensors[i].name, name); i++) {
        const char *rest = files->tensors[i].name + length;
        if ((*rest == '\0' || *rest == joint) && !has_suffix(rest, ROUTER_BIAS))
            store->taken[i] = true;
    }
}

/* The layer that an exporter would have written. Its bias stands for one of any values. */
static void imagine(weights *store, const char *name, unsigned flags, linear *layer) {
    static const stored_tensor any;
    const quantization *settings = &store->files->quantization;
    const declared_format declared =
        flags & NEVER_QUANTISED ? DECLARED_16_BIT : quantization_format(settings, name);
    const char *doubt = quantization_doubt(settings, name, !(flags & NEVER_QUANTISED));
    if (doubt) weights_fail(store, DCD_UNSUPPORTED, "layer '%s': %s", name, doubt);
    if (layer->columns % NVFP4_GROUP)
        weights_fail(store, DCD_UNSUPPORTED,
                     "layer '%s' has %lld columns, and needs a multiple of 16", name,
                     (long long)layer->columns);
    layer->format = declared == DECLARED_16_BIT  ? store->plain
                    : declared == DECLARED_NVFP4 ? FORMAT_NVFP4
                                                 : FORMAT_FP8;
    const bool blocks = declared == DECLARED_FP8_BLOCKS;
    const int64_t rows = blocks ? FP8_BLOCK : declared == DECLARED_FP8_ROWS ? 1 : layer->rows;
    layer->factors = (factor_grid){.rows = rows,
                                   .down = (layer->rows - 1) / rows + 1,
                                   .across = blocks ? (layer->columns - 1) / FP8_BLOCK + 1 : 1};
    layer->bias = flags & WITH_BIAS ? &any : NULL;
}

static void find(weights *store, const char *name, unsigned flags, linear *layer) {
    const linear wanted = *layer;
    dcd_error cause;
    const dcd_code code = linear_find(store->files, name, layer, &cause);
    if (code == DCD_NOT_FOUND)
        weights_fail(store, DCD_BAD_ARGUMENT, "the checkpoint has no matrix '%s.weight'", name);
    else if (code != DCD_OK)
        weights_fail(store, code == DCD_BAD_ARGUMENT ? DCD_UNSUPPORTED : code, "layer '%s': %s",
                     name, cause.message);
    else if (layer->experts != wanted.experts || layer->rows != wanted.rows ||
             layer->columns != wanted.columns)
        weights_fail(store, DCD_BAD_ARGUMENT, "'%s' is %s, but config.json makes it %s values",
                     layer->weights->name, layout_to_text(&layer->weights->layout).text,
                     dims_to_text(2 + (wanted.experts > 0),
                                  (int64_t[]){wanted.experts, wanted.rows, wanted.columns} +
                                      (wanted.experts == 0))
                         .text);
    else if (!layer->bias != !(flags & WITH_BIAS))
        weights_fail(store, DCD_BAD_ARGUMENT, "the checkpoint has %s'%s.bias', but config.json %s",
                     layer->bias ? "" : "no ", name,
                     layer->bias ? "asks for none" : "asks for one");
    else
        take_all(store, name, layer->fused ? '_' : '.');
}

const linear *take_linear(weights *store, const char *name, int64_t experts, int64_t rows,
                          int64_t columns, unsigned flags) {
    static const linear nothing;
    linear *layer = allocate(store, 1, sizeof *layer);
    if (!layer) return &nothing;
    *layer = (linear){.experts = experts, .rows = rows, .columns = columns};
    (store->random ? imagine : find)(store, name, flags, layer);
    return layer;
}

/* ---- Placing ---- */

static dcd_tensor reserve(weights *store, dcd_layout layout) {
    const int64_t bytes = dcd_layout_span(&layout);
    store->bytes += bytes > 0 ? (uint64_t)bytes : 0;
    return dcd_model_weight(store->builder, layout);
}

static pending *add_pending(weights *store) {
    pending *added = allocate(store, 1, sizeof *added);
    if (added) store->last = *(store->last ? &store->last->next : &store->first) = added;
    return added;
}

dcd_tensor take_vector(weights *store, const char *name, dcd_layout shape, spread drawn) {
    const stored_tensor *stored = checkpoint_find(store->files, name);
    if (stored) store->taken[stored - store->files->tensors] = true;
    if (stored && stored->flaw)
        weights_fail(store, DCD_BAD_ARGUMENT, "'%s' %s", name, stored->flaw);
    else if (stored && (!is_float(stored->layout.dtype) || stored->layout.ndim != shape.ndim ||
                        memcmp(stored->layout.shape, shape.shape, sizeof shape.shape) != 0))
        weights_fail(store, DCD_BAD_ARGUMENT, "'%s' is %s, but config.json makes it floats %s",
                     name, layout_to_text(&stored->layout).text,
                     dims_to_text(shape.ndim, shape.shape).text);
    else if (!stored && !store->random)
        weights_fail(store, DCD_BAD_ARGUMENT, "the checkpoint has no tensor '%s'", name);
    pending *added = add_pending(store);
    if (!added) return (dcd_tensor){0};
    added->stored = stored;
    added->drawn = drawn;
    return added->made.w = reserve(store, stored ? stored->layout : shape);
}

/* A tensor with this shape for each matrix. `across` is 0 for one value a row. */
static dcd_tensor reserve_each(weights *store, const recipe *how, dcd_dtype dtype, int64_t down,
                               int64_t across) {
    const int64_t shape[] = {how->experts, down, across};
    const int single = how->experts == 0;
    return reserve(store, dcd_dense(dtype, 2 + (across > 0) - single, shape + single));
}

/* As few factors as the pieces allow: one for a matrix or for a block, or else for each row. */
static void reserve_factors(weights *store, const recipe *how, matrix *made) {
    bool in_blocks = false, one_each = true, aligned = true;
    int64_t row = 0;
    for (const piece *part = how->pieces; part < how->pieces + how->count; part++) {
        const factor_grid *grid = &part->layer->factors;
        in_blocks |= grid->across > 1 && how->columns > FP8_BLOCK;
        one_each &= grid->down == 1 && part->rows == made->rows;
        aligned &= row % FP8_BLOCK == 0 &&
                   (grid->down == 1 || (grid->rows % FP8_BLOCK == 0 && part->row % FP8_BLOCK == 0));
        row = (row + part->rows) % made->rows;
    }
    if (in_blocks)
        made->w_scale = reserve_each(store, how, DCD_F32,
                                     aligned ? (made->rows - 1) / FP8_BLOCK + 1 : made->rows,
                                     (how->columns - 1) / FP8_BLOCK + 1);
    else
        made->alpha = reserve_each(store, how, DCD_F32, one_each ? 1 : made->rows, 0);
}

matrix place_matrix(weights *store, recipe how) {
    static const dcd_dtype dtypes[] = {[FORMAT_BF16] = DCD_BF16,
                                       [FORMAT_F16] = DCD_F16,
                                       [FORMAT_NVFP4] = DCD_E2M1,
                                       [FORMAT_FP8] = DCD_E4M3};
    piece *kept = allocate(store, (size_t)how.count, sizeof *kept);
    pending *added = add_pending(store);
    if (!kept || !added) return (matrix){0};
    how.pieces = memcpy(kept, how.pieces, (size_t)how.count * sizeof *kept);
    matrix made = {.format = kept->layer->format};
    bool biased = false;
    for (const piece *part = kept; part < kept + how.count; part++) {
        if (part->layer->format != made.format) made.format = FORMAT_BF16;
        made.rows += part->rows;
        biased |= part->layer->bias != NULL;
    }
    if ((how.in_16_bits || how.transposed) && made.format != FORMAT_F16) made.format = FORMAT_BF16;
    made.rows = how.transposed ? how.columns : made.rows / (how.experts ? how.experts : 1);
    const int64_t columns = how.transposed ? kept->rows : how.columns;
    const bool packed = made.format == FORMAT_NVFP4;
    made.w =
        reserve_each(store, &how, dtypes[made.format], made.rows, packed ? columns / 2 : columns);
    if (packed)
        made.w_scale = reserve_each(store, &how, DCD_E4M3, made.rows, columns / NVFP4_GROUP);
    if (packed || made.format == FORMAT_FP8) reserve_factors(store, &how, &made);
    if (biased) made.bias = reserve_each(store, &how, DCD_F32, made.rows, 0);
    added->how = how;
    return added->made = made;
}
