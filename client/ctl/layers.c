/* Recognising linear layers among a checkpoint's tensors, and labelling them LAYER:ARGUMENT.
 *
 *                        weights         block scales    global scale
 *   ModelOpt             weight          weight_scale    weight_scale_2, which multiplies
 *   its fused experts    LAYER itself    _weight_scale   _weight_scale_2, which multiplies
 *   compressed-tensors   weight_packed   weight_scale    weight_global_scale, which divides
 *   16 bits              weight
 *
 * Input scales are for callers who quantise their activations, and are no part of a layer. Layers
 * in other formats, such as fp8, keep their tensors' own names only. */
#include "client/ctl/command.h"
#include "client/ctl/plan.h"
#include "proto/formats.h"
#include "proto/layout.h"
#include "proto/ops/args.h"

enum { WEIGHT, PACKED, SCALE, MULTIPLIER, DIVISOR, BIAS, PART_COUNT };
static const char *const part_names[PART_COUNT] = {
    [WEIGHT] = ".weight",
    [PACKED] = ".weight_packed",
    [SCALE] = ".weight_scale",
    [MULTIPLIER] = ".weight_scale_2",
    [DIVISOR] = ".weight_global_scale",
    [BIAS] = ".bias",
};

#define FUSED_MULTIPLIER "_weight_scale_2"

typedef struct layer {
    char *name;
    bool fused;               /* all experts are in one tensor, which has the layer's name */
    block *parts[PART_COUNT]; /* NULL where absent */
} layer;

#define refuse(format, ...)                                                                        \
    fail(error, DCD_BAD_ARGUMENT, format "; --raw loads the tensors as they are", __VA_ARGS__)

static int part_of(const char *name) {
    int part = 0;
    while (part < PART_COUNT && !ends_with(name, part_names[part])) part++;
    return part;
}

bool is_layer_part(const char *name) { return part_of(name) < PART_COUNT; }

static block *find_part(const load_plan *plan, const layer *found, const char *suffix) {
    char *name = format_text("%s%s", found->name, suffix);
    block *part = plan_find_block(plan, name);
    free(name);
    return part;
}

static bool has_dtype(const block *part, dcd_dtype one, dcd_dtype other) {
    return part && (part->layout.dtype == one || part->layout.dtype == other);
}

static bool is_float(const block *part) {
    return has_dtype(part, DCD_BF16, DCD_F16) || part->layout.dtype == DCD_F32;
}

static bool has_shape(const block *part, int ndim, const int64_t *shape) {
    return part->layout.ndim == ndim &&
           memcmp(part->layout.shape, shape, (size_t)ndim * sizeof *shape) == 0;
}

static bool bias_fits(const block *bias, const block *weights) {
    return !bias ||
           (is_float(bias) && has_shape(bias, weights->layout.ndim - 1, weights->layout.shape));
}

/* A stack is blamed through its first member, whose name is the one in the file. */
static dcd_code refuse_part(const block *part, const char *need, dcd_error *error) {
    const stored_tensor *tensor = part->members[0].tensor;
    return refuse("'%.200s' is %.80s, and an NVFP4 layer needs %s", tensor->name,
                  layout_to_text(&tensor->layout).text, need);
}

/* Fused gate and up projections may have a global scale each, for one half of the rows. */
static bool scales_halves(const layer *found, const block *weights, const block *global) {
    const dcd_layout *layout = &weights->layout;
    return found->fused && layout->ndim == 3 && layout->shape[1] % 2 == 0 &&
           has_shape(global, 2, (int64_t[]){layout->shape[0], 2});
}

static dcd_code check_nvfp4(const layer *found, const block *weights, const block *global,
                            dcd_error *error) {
    const block *scales = found->parts[SCALE], *bias = found->parts[BIAS];
    dcd_layout expected = weights->layout;
    const int last = expected.ndim - 1, group_bytes = GEMV_GROUP / 2;
    if (!has_dtype(weights, DCD_U8, DCD_E2M1) || last < (weights->split ? 2 : 1) || last > 2 ||
        expected.shape[last] == 0 || expected.shape[last] % group_bytes)
        return refuse_part(weights, "bytes [M, K/2], with K a multiple of 16", error);
    expected.shape[last] /= group_bytes;
    if (!has_dtype(scales, DCD_E4M3, DCD_U8) || !has_shape(scales, expected.ndim, expected.shape)) {
        const int first = weights->split ? 1 : 0;
        char need[sizeof(layout_text) + 8];
        snprintf(need, sizeof need, "e4m3 %s",
                 dims_to_text(expected.ndim - first, expected.shape + first).text);
        return refuse_part(scales, need, error);
    }
    const int64_t count = layout_count(&global->layout);
    const bool one_each = count == 1 || (last == 2 && count == expected.shape[0]);
    if (!is_float(global) || count == 0 || !(one_each || scales_halves(found, weights, global)))
        return refuse_part(global, "one float for each matrix", error);
    return bias_fits(bias, weights) ? DCD_OK : refuse_part(bias, "floats [M]", error);
}

static dcd_code read_float(const stored_tensor *tensor, uint64_t index, float *value,
                           dcd_error *error) {
    if (tensor->layout.dtype == DCD_F32)
        return safetensors_read(tensor, index * sizeof *value, value, sizeof *value, error);
    uint16_t code = 0;
    TRY(safetensors_read(tensor, index * sizeof code, &code, sizeof code, error));
    *value = tensor->layout.dtype == DCD_BF16 ? bf16_to_float(code) : f16_to_float(code);
    return DCD_OK;
}

static dcd_code fill_alpha(block *alpha, const block *global, bool divides, dcd_error *error) {
    const int64_t count = layout_count(&global->layout);
    alpha->split = global->split;
    alpha->layout =
        count > 1 || global->split ? DCD_LAYOUT(DCD_F32, count, 1) : DCD_LAYOUT(DCD_F32, 1);
    alpha->count = (size_t)count;
    alpha->values = allocate((size_t)count, sizeof *alpha->values);
    for (int64_t i = 0; i < count; i++) {
        const stored_tensor *tensor = global->members[global->split ? i : 0].tensor;
        float value = 0;
        TRY(read_float(tensor, global->split ? 0 : (uint64_t)i, &value, error));
        alpha->values[i] = divides ? 1 / value : value;
        if (!isfinite(alpha->values[i]))
            return refuse("'%.200s' is %g, which would spoil every output of its layer",
                          tensor->name, value);
    }
    return DCD_OK;
}

static dcd_code label_argument(load_plan *plan, const layer *found, const char *argument,
                               const block *part, dcd_error *error) {
    if (!part) return DCD_OK;
    char *name = format_text("%s:%s", found->name, argument);
    const dcd_code code = plan_label(plan, part, name, error);
    free(name);
    return code;
}

static dcd_code label_weights(load_plan *plan, const layer *found, const block *weights,
                              dcd_error *error) {
    plan->layers++;
    TRY(label_argument(plan, found, "w", weights, error));
    return label_argument(plan, found, "bias", found->parts[BIAS], error);
}

static dcd_code add_nvfp4(load_plan *plan, const layer *found, dcd_error *error) {
    block *const *parts = found->parts;
    if (parts[MULTIPLIER] && parts[DIVISOR])
        return refuse("layer '%.200s' has both a weight_scale_2 and a weight_global_scale",
                      found->name);
    const bool divides = !parts[MULTIPLIER] && (parts[DIVISOR] || parts[PACKED]);
    const int needed[] = {divides ? PACKED : WEIGHT, SCALE, divides ? DIVISOR : MULTIPLIER};
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        if (!parts[needed[i]])
            return refuse("the NVFP4 layer '%.200s' has no %s", found->name,
                          part_names[needed[i]] + 1);
    const block *weights = parts[needed[0]], *global = parts[needed[2]];
    TRY(check_nvfp4(found, weights, global, error));
    parts[SCALE]->has_scales = true;
    if (find_part(plan, found, ".pre_quant_scale"))
        warn("layer '%s' has a pre_quant_scale: multiply x by it before each call", found->name);

    block *alpha = plan_add_block(plan, format_text("%s:alpha", found->name));
    if (!alpha) return refuse("a tensor already has the name '%.200s:alpha'", found->name);
    TRY(fill_alpha(alpha, global, divides, error));
    if (scales_halves(found, weights, global))
        alpha->layout = dcd_dense(DCD_F32, 2, weights->layout.shape);
    TRY(label_argument(plan, found, "alpha", alpha, error));
    TRY(label_argument(plan, found, "w_scale", parts[SCALE], error));
    return label_weights(plan, found, weights, error);
}

static bool is_nvfp4(const layer *found) {
    block *const *parts = found->parts;
    const block *weights = parts[PACKED] ? parts[PACKED] : parts[WEIGHT];
    return parts[MULTIPLIER] || parts[DIVISOR] ||
           (has_dtype(weights, DCD_U8, DCD_E2M1) && has_dtype(parts[SCALE], DCD_E4M3, DCD_E4M3));
}

static bool is_16_bit(const layer *found) {
    const block *weights = found->parts[WEIGHT];
    if (!has_dtype(weights, DCD_BF16, DCD_F16) || weights->layout.ndim != (weights->split ? 3 : 2))
        return false;
    const int64_t k = weights->layout.shape[weights->layout.ndim - 1];
    return k > 0 && k % GEMV_GROUP == 0 && !found->parts[SCALE] &&
           bias_fits(found->parts[BIAS], weights);
}

/* A layer is visited once, at the first of its parts. */
static dcd_code add_layer(load_plan *plan, layer *found, int visited_part, dcd_error *error) {
    const block *first = NULL;
    for (int part = 0; part < PART_COUNT; part++) {
        block *candidate = find_part(plan, found, part_names[part]);
        if (candidate && part < visited_part) return DCD_OK;
        found->parts[part] = candidate;
        if (!first) first = candidate;
        if (candidate && candidate->split != first->split)
            return refuse("only some tensors of layer '%.200s' are per expert", found->name);
    }
    if (is_nvfp4(found)) return add_nvfp4(plan, found, error);
    return is_16_bit(found) ? label_weights(plan, found, found->parts[WEIGHT], error) : DCD_OK;
}

/* Llama 4 and GPT-OSS have [E, K/2, M] and [E, K/16, M]. */
static bool is_transposed(const block *weights, const block *scales) {
    const int64_t *shape = weights->layout.shape;
    return weights->layout.ndim == 3 &&
           has_shape(scales, 3, (int64_t[]){shape[0], shape[1] / (GEMV_GROUP / 2), shape[2]});
}

static dcd_code add_fused_layer(load_plan *plan, layer *found, dcd_error *error) {
    block **parts = found->parts;
    parts[WEIGHT] = find_part(plan, found, "");
    parts[SCALE] = find_part(plan, found, "_weight_scale");
    parts[BIAS] = find_part(plan, found, "_bias");
    if (!parts[WEIGHT] || !parts[SCALE] || !is_transposed(parts[WEIGHT], parts[SCALE]))
        return add_nvfp4(plan, found, error);
    warn("'%s' is stored transposed, which nvfp4_gemv cannot read: it is no layer", found->name);
    return DCD_OK;
}

dcd_code plan_layers(load_plan *plan, dcd_error *error) {
    for (block *each = plan->blocks; each; each = each->hh.next) {
        const bool fused = !each->split && ends_with(each->name, FUSED_MULTIPLIER);
        const int part = fused ? MULTIPLIER : part_of(each->name);
        if (part == PART_COUNT) continue;
        const size_t length =
            strlen(each->name) - strlen(fused ? FUSED_MULTIPLIER : part_names[part]);
        layer found = {.name = format_text("%.*s", (int)length, each->name), .fused = fused};
        found.parts[part] = each;
        const dcd_code code =
            fused ? add_fused_layer(plan, &found, error) : add_layer(plan, &found, part, error);
        free(found.name);
        TRY(code);
    }
    return DCD_OK;
}
