#include "client/checkpoint/linear.h"

#include "proto/formats.h"
#include "proto/layout.h"

#include <inttypes.h>
#include <stdlib.h>

#define refuse(...) fail(error, DCD_BAD_ARGUMENT, __VA_ARGS__)

enum { WEIGHT, PACKED, SCALE, SCALE_INV, MULTIPLIER, DIVISOR, BIAS, ZERO_POINT, PART_COUNT };
static const char *const part_names[PART_COUNT] = {
    [WEIGHT] = "weight",
    [PACKED] = "weight_packed",
    [SCALE] = "weight_scale",
    [SCALE_INV] = "weight_scale_inv",
    [MULTIPLIER] = "weight_scale_2",
    [DIVISOR] = "weight_global_scale",
    [BIAS] = "bias",
    [ZERO_POINT] = "weight_zero_point",
};

/* For those who quantise activations or caches. */
#define IDLE_PARTS                                                                                 \
    "input_scale input_global_scale input_zero_point input_scale_ub activation_scale "             \
    "output_scale q_scale k_scale v_scale kv_scale prob_scale k_bias v_bias k_zero_point "         \
    "v_zero_point q_zero_point"

typedef struct parts {
    const stored_tensor *of[PART_COUNT]; /* NULL where absent, or once the layer has taken it */
    const stored_tensor *unknown, *flawed;
    bool looks_quantised;
} parts;

bool is_float(dcd_dtype dtype) { return dtype == DCD_F32 || dtype == DCD_BF16 || dtype == DCD_F16; }

bool is_idle_part(const char *tensor_name) {
    const char *dot = strrchr(tensor_name, '.');
    return is_one_of(dot ? dot + 1 : tensor_name, IDLE_PARTS);
}

const char *format_op(weight_format format) {
    return format == FORMAT_NVFP4 ? "nvfp4_gemv" : format == FORMAT_FP8 ? "fp8_gemv" : "gemv";
}

/* ---- Values ---- */

dcd_code read_floats(const stored_tensor *tensor, int64_t first, int64_t count, float *values,
                     dcd_error *error) {
    const dcd_dtype dtype = tensor->layout.dtype;
    const size_t size = dcd_dtype_size(dtype);
    TRY(safetensors_read(tensor, (uint64_t)first * size, values, (size_t)count * size, error));
    for (int64_t i = count - 1; i >= 0 && dtype != DCD_F32; i--) { /* widens in place */
        uint16_t code = 0;
        memcpy(&code, (char *)values + (size_t)i * size, size);
        values[i] = dtype == DCD_BF16  ? bf16_to_float(code)
                    : dtype == DCD_F16 ? f16_to_float(code)
                                       : e8m0_to_float((uint8_t)code);
    }
    return DCD_OK;
}

dcd_code linear_read_factors(const linear *layer, int64_t expert, float *values, dcd_error *error) {
    const factor_grid *grid = &layer->factors;
    const int64_t count = grid->down * grid->across;
    TRY(read_floats(grid->tensor, grid->shared ? 0 : expert * count, count, values, error));
    for (int64_t i = 0; grid->divides && i < count; i++) values[i] = 1 / values[i];
    return DCD_OK;
}

const char *linear_factor_argument(const linear *layer) {
    return layer->factors.across > 1 ? "w_scale" : "alpha";
}

dcd_layout linear_factor_layout(const linear *layer) {
    const factor_grid *grid = &layer->factors;
    const bool blocks = grid->across > 1;
    const int64_t rows = blocks || grid->down == 1 ? grid->down : layer->rows;
    const int64_t shape[] = {layer->experts, rows, grid->across};
    const int skipped = !layer->experts || (grid->shared && !blocks);
    return dcd_dense(DCD_F32, 2 + blocks - skipped, shape + skipped);
}

dcd_code linear_fill_factors(const linear *layer, float *values, dcd_error *error) {
    const factor_grid *grid = &layer->factors;
    const dcd_layout layout = linear_factor_layout(layer);
    const int64_t matrices = layer->experts && !grid->shared ? layer->experts : 1;
    const int64_t each = layout_count(&layout) / matrices;
    for (int64_t expert = 0; expert < matrices; expert++, values += each) {
        TRY(linear_read_factors(layer, expert, values, error));
        if (each > grid->down * grid->across)
            for (int64_t row = each - 1; row >= 0; row--) values[row] = values[row / grid->rows];
    }
    return DCD_OK;
}

/* Whether no byte of a range has any of the bits of `mask`. */
static dcd_code test_bytes(const stored_tensor *tensor, int64_t start, int64_t size, uint8_t mask,
                           bool *clear, dcd_error *error) {
    uint8_t bytes[4096];
    for (int64_t done = 0; done < size && *clear; done += (int64_t)sizeof bytes) {
        const size_t count =
            size - done < (int64_t)sizeof bytes ? (size_t)(size - done) : sizeof bytes;
        TRY(safetensors_read(tensor, (uint64_t)(start + done), bytes, count, error));
        for (size_t i = 0; i < count; i++) *clear &= !(bytes[i] & mask);
    }
    return DCD_OK;
}

/* Whether the weights under one factor are all zero, as those of a padding row are. */
static dcd_code covers_zeros(const linear *layer, int64_t expert, int64_t index, bool *zeros,
                             dcd_error *error) {
    const factor_grid *grid = &layer->factors;
    const int64_t row_bytes = format_row_bytes(layer->format, layer->columns);
    const int64_t first = index / grid->across * grid->rows,
                  left = index % grid->across * FP8_BLOCK;
    const int64_t width =
        grid->across > 1 && left + FP8_BLOCK < row_bytes ? FP8_BLOCK : row_bytes - left;
    *zeros = true;
    for (int64_t row = first; row < first + grid->rows && row < layer->rows && *zeros; row++)
        TRY(test_bytes(layer->weights, (expert * layer->rows + row) * row_bytes + left, width,
                       layer->format == FORMAT_NVFP4 ? 0x77 : 0x7F, zeros, error));
    return DCD_OK;
}

static dcd_code check_factors_in(const linear *layer, float *values, dcd_error *error) {
    const factor_grid *grid = &layer->factors;
    for (int64_t expert = 0; expert == 0 || expert < layer->experts; expert++) {
        TRY(linear_read_factors(layer, expert, values, error));
        for (int64_t i = 0; i < grid->down * grid->across; i++) {
            bool good = isnormal(values[i]);
            if (!good && isfinite(values[i])) TRY(covers_zeros(layer, expert, i, &good, error));
            if (good) continue;
            const double stored = grid->divides ? 1 / values[i] : values[i];
            return refuse("'%.200s' %s %g, which would spoil the layer's outputs",
                          grid->tensor->name,
                          layout_count(&grid->tensor->layout) > 1 ? "holds" : "is",
                          isnan(stored) ? NAN : stored);
        }
    }
    return DCD_OK;
}

static dcd_code check_factors(const linear *layer, dcd_error *error) {
    float *values = calloc((size_t)(layer->factors.down * layer->factors.across), sizeof *values);
    if (!values) return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    const dcd_code code = check_factors_in(layer, values, error);
    free(values);
    return code;
}

/* ---- Shapes ---- */

static dcd_code refuse_part(const stored_tensor *part, const char *need, dcd_error *error) {
    return refuse("'%.200s' is %.80s, and the layer needs %s", part->name,
                  layout_to_text(&part->layout).text, need);
}

/* Whether the part has these extents, after an axis of experts if the layer has one. */
#define HAS_SHAPE(layer, part, ...)                                                                \
    has_shape(layer, part, COUNT_OF(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

static bool has_shape(const linear *layer, const stored_tensor *part, size_t ndim,
                      const int64_t *shape) {
    const dcd_layout *layout = &part->layout;
    const int stacked = layer->experts > 0;
    return layout->ndim == (int)ndim + stacked &&
           (!stacked || layout->shape[0] == layer->experts) &&
           memcmp(layout->shape + stacked, shape, ndim * sizeof *shape) == 0;
}

static const stored_tensor *take(parts *found, int part) {
    const stored_tensor *taken = found->of[part];
    found->of[part] = NULL;
    return taken;
}

static dcd_code shape_weights(linear *layer, dcd_error *error) {
    const dcd_layout *layout = &layer->weights->layout;
    const bool packed = layer->format == FORMAT_NVFP4;
    if (layout->ndim == 2 || layout->ndim == 3) {
        layer->experts = layout->ndim == 3 ? layout->shape[0] : 0;
        layer->rows = layout->shape[layout->ndim - 2];
        layer->columns = layout->shape[layout->ndim - 1] * (packed ? 2 : 1);
    }
    if (layer->columns && layer->columns % NVFP4_GROUP == 0 && layout_count(layout)) return DCD_OK;
    return refuse_part(layer->weights,
                       packed ? "bytes [M, K/2], with K a multiple of 16"
                              : "[M, K], with K a multiple of 16",
                       error);
}

/* One factor for each matrix, or for each half of fused gate and up projections. */
static bool fits_matrices(linear *layer) {
    factor_grid *grid = &layer->factors;
    const dcd_layout *layout = &grid->tensor->layout;
    const int64_t count = layout_count(layout);
    const bool halves = layer->fused && layer->rows % 2 == 0 && HAS_SHAPE(layer, grid->tensor, 2);
    grid->shared = count == 1;
    grid->across = 1;
    grid->down = halves ? 2 : 1;
    grid->rows = layer->rows / grid->down;
    return grid->shared || halves ||
           (count > 0 && count == layer->experts && layout->shape[0] == count);
}

/* ModelOpt writes blocks as [down, 1, across, 1]. */
static bool fits_rows_or_blocks(linear *layer) {
    factor_grid *grid = &layer->factors;
    const int64_t heights[] = {1, 1, FP8_BLOCK}, blocks = (layer->columns - 1) / FP8_BLOCK + 1;
    for (size_t i = 0; i < COUNT_OF(heights); i++) {
        grid->rows = heights[i];
        grid->down = (layer->rows - 1) / grid->rows + 1;
        grid->across = i == 0 ? 1 : blocks;
        if (HAS_SHAPE(layer, grid->tensor, grid->down, grid->across) ||
            HAS_SHAPE(layer, grid->tensor, grid->down, 1, grid->across, 1) ||
            (i == 0 && HAS_SHAPE(layer, grid->tensor, grid->down)))
            return true;
    }
    return false;
}

static dcd_code take_nvfp4(parts *found, linear *layer, dcd_error *error) {
    if (found->of[MULTIPLIER] && found->of[DIVISOR])
        return refuse("it has both a weight_scale_2 and a weight_global_scale");
    const bool divides = !found->of[MULTIPLIER] && (found->of[DIVISOR] || found->of[PACKED]);
    const int needed[] = {divides ? PACKED : WEIGHT, SCALE, divides ? DIVISOR : MULTIPLIER};
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        if (!found->of[needed[i]])
            return refuse("it is NVFP4 and has no %s", part_names[needed[i]]);
    layer->format = FORMAT_NVFP4;
    layer->weights = take(found, needed[0]);
    layer->scales = take(found, SCALE);
    layer->factors = (factor_grid){.tensor = take(found, needed[2]), .divides = divides};
    const dcd_layout *weights = &layer->weights->layout, *scales = &layer->scales->layout;
    if (weights->dtype != DCD_U8 && weights->dtype != DCD_E2M1)
        return refuse_part(layer->weights, "NVFP4's packed bytes", error);
    if (weights->ndim == 3 && scales->ndim == 3 && scales->shape[2] == weights->shape[2] &&
        scales->shape[1] * (NVFP4_GROUP / 2) == weights->shape[1]) /* as Llama 4's and GPT-OSS's */
        return refuse("'%.200s' is stored transposed, which nvfp4_gemv cannot read",
                      layer->weights->name);
    TRY(shape_weights(layer, error));
    if ((scales->dtype != DCD_E4M3 && scales->dtype != DCD_U8) ||
        !HAS_SHAPE(layer, layer->scales, layer->rows, layer->columns / NVFP4_GROUP)) {
        char need[80];
        snprintf(need, sizeof need, "e4m3 [%" PRId64 ", %" PRId64 "] for each matrix", layer->rows,
                 layer->columns / NVFP4_GROUP);
        return refuse_part(layer->scales, need, error);
    }
    if (!is_float(layer->factors.tensor->layout.dtype) || !fits_matrices(layer))
        return refuse_part(layer->factors.tensor, "one float for each matrix", error);
    return DCD_OK;
}

static dcd_code take_fp8(parts *found, linear *layer, dcd_error *error) {
    layer->format = FORMAT_FP8;
    layer->weights = take(found, WEIGHT);
    layer->factors.tensor = take(found, found->of[SCALE] ? SCALE : SCALE_INV);
    if (!layer->factors.tensor)
        return refuse("it is e4m3 and has no weight_scale or weight_scale_inv");
    TRY(shape_weights(layer, error));
    const dcd_dtype dtype = layer->factors.tensor->layout.dtype;
    if ((is_float(dtype) || dtype == DCD_E8M0) &&
        (fits_matrices(layer) || fits_rows_or_blocks(layer)))
        return DCD_OK;
    return refuse_part(layer->factors.tensor,
                       "a float for the matrix, for each row or for each block of 128 x 128",
                       error);
}

static dcd_dtype dtype_of(const stored_tensor *part) {
    return part ? part->layout.dtype : DCD_NO_DTYPE;
}

static dcd_code take_weights(parts *found, linear *layer, dcd_error *error) {
    const stored_tensor *weights = found->of[found->of[PACKED] ? PACKED : WEIGHT];
    const dcd_dtype dtype = dtype_of(weights);
    const bool bytes = dtype == DCD_U8 || dtype == DCD_E2M1;
    if (found->of[MULTIPLIER] || found->of[DIVISOR] ||
        (bytes && dtype_of(found->of[SCALE]) == DCD_E4M3))
        return take_nvfp4(found, layer, error);
    if (!weights) return refuse("it has no weight");
    if (found->of[WEIGHT] == weights && dtype == DCD_E4M3) return take_fp8(found, layer, error);
    if (found->of[WEIGHT] != weights || (dtype != DCD_BF16 && dtype != DCD_F16))
        return refuse("'%.200s' is %.80s%s, a format that decoded does not serve: it reads bf16, "
                      "f16, e4m3 and NVFP4",
                      weights->name, layout_to_text(&weights->layout).text,
                      bytes && found->of[SCALE] ? " with no global scale, as in MXFP4" : "");
    layer->format = dtype == DCD_BF16 ? FORMAT_BF16 : FORMAT_F16;
    layer->weights = take(found, WEIGHT);
    return shape_weights(layer, error);
}

/* ---- Finding ---- */

static void add_part(parts *found, const stored_tensor *tensor, const char *suffix) {
    if (is_one_of(suffix, IDLE_PARTS " " ROUTER_BIAS)) return;
    int part = 0;
    while (part < PART_COUNT && strcmp(suffix, part_names[part]) != 0) part++;
    if (tensor->flaw) found->flawed = tensor;
    if (part < PART_COUNT && !found->of[part])
        found->of[part] = tensor;
    else if (!found->unknown)
        found->unknown = tensor;
    found->looks_quantised |=
        has_prefix(suffix, "weight_") || is_one_of(suffix, FOREIGN_WEIGHTS " blocks");
}

static dcd_code gather(const checkpoint *files, const char *name, linear *layer, parts *found,
                       dcd_error *error) {
    const stored_tensor *whole = checkpoint_find(files, name);
    layer->fused = whole && (whole->layout.ndim == 3 || whole->flaw);
    if (layer->fused) add_part(found, whole, "weight");
    for (const char *joint = layer->fused ? "._" : "."; *joint; joint++) {
        char *start;
        if (asprintf(&start, "%s%.*s", name, *name ? 1 : 0, joint) < 0)
            return fail(error, DCD_OUT_OF_MEMORY, "no host memory");
        for (size_t i = checkpoint_seek(files, start);
             i < files->count && has_prefix(files->tensors[i].name, start); i++) {
            const char *suffix = files->tensors[i].name + strlen(start);
            if (!*name && *suffix == '.') suffix++;
            if (layer->fused && strcmp(suffix, "scale_inv") == 0) suffix = part_names[SCALE_INV];
            add_part(found, &files->tensors[i], suffix);
        }
        free(start);
    }
    return DCD_OK;
}

/* Norms and convolutions have a `weight` too. */
static bool is_matrix(const parts *found, bool fused) {
    const stored_tensor *weight = found->of[WEIGHT];
    if (found->looks_quantised || !weight) return found->looks_quantised;
    const int ndim = weight->layout.ndim;
    return weight->flaw || fused || ndim == 2 ||
           (ndim == 3 && dcd_dtype_size(weight->layout.dtype) == 1);
}

static dcd_code refuse_extra(const stored_tensor *tensor, dcd_error *error) {
    return refuse("it has '%.200s', which decoded does not apply", tensor->name);
}

dcd_code linear_find(const checkpoint *files, const char *name, linear *layer, dcd_error *error) {
    parts found = {0};
    *layer = (linear){0};
    TRY(gather(files, name, layer, &found, error));
    if (!is_matrix(&found, layer->fused))
        return fail(error, DCD_NOT_FOUND, "there is no linear layer '%.200s'", name);
    if (found.flawed) return refuse("'%.200s' %s", found.flawed->name, found.flawed->flaw);
    if (found.unknown) return refuse_extra(found.unknown, error);
    const char *doubt = quantization_doubt(&files->quantization, name, found.looks_quantised);
    if (doubt) return refuse("%s", doubt);
    TRY(take_weights(&found, layer, error));

    layer->bias = take(&found, BIAS);
    if (layer->bias &&
        !(is_float(layer->bias->layout.dtype) && HAS_SHAPE(layer, layer->bias, layer->rows)))
        return refuse_part(layer->bias, "floats [M]", error);
    const stored_tensor *zero_point = found.of[ZERO_POINT];
    bool symmetric = zero_point && layer->factors.tensor;
    if (symmetric)
        TRY(test_bytes(zero_point, 0, (int64_t)zero_point->size, 0xFF, &symmetric, error));
    if (symmetric) take(&found, ZERO_POINT);
    for (int part = 0; part < PART_COUNT; part++)
        if (found.of[part]) return refuse_extra(found.of[part], error);
    return layer->factors.tensor ? check_factors(layer, error) : DCD_OK;
}

/* Their fused experts may be stored as [E, K, M]. */
#define TRANSPOSING_FAMILIES "qwen3_vl_moe qwen3_vl_moe_text llama4 llama4_text gpt_oss"

dcd_code linear_find_alone(const checkpoint *files, const char *name, linear *layer,
                           dcd_error *error) {
    TRY(linear_find(files, name, layer, error));
    const char *family = json_string_value(json_object_get(files->config, "model_type"));
    if (layer->fused && layer->format == FORMAT_FP8 &&
        (layer->factors.across == 1 || is_one_of(family, TRANSPOSING_FAMILIES)))
        return refuse("nothing tells whether its fused e4m3 experts are stored transposed");
    return DCD_OK;
}
