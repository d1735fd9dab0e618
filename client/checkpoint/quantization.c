#include "client/checkpoint/quantization.h"

#include "client/checkpoint/selector.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct scheme {
    declared_format format;
    const char *doubt;
} scheme;

/* Gives a scheme to the layers that are among its targets and are not ignored. */
typedef struct rule {
    struct rule *next;
    selector targets, ignored;
    const char *doubt;    /* one of its schemes' doubts, if any has one */
    bool concerns_16_bit; /* a doubt holds even if the layer's tensors look plain */
} rule;

/* A setting that is understood, with the values that are, as JSON without quotes. A setting that
 * is null or empty always is. */
typedef struct setting {
    const char *keys;
    const char *values; /* NULL: any */
} setting;

/* Activations and caches are ours to round or not, so their settings never matter. */
static const setting top_settings[] = {
    {"quant_method quant_algo config_groups quantized_layers transform_config sparsity_config",
     NULL},
    {"ignore exclude_modules modules_to_not_convert ignored_layers modules_to_convert", NULL},
    {"producer version global_compression_ratio format group_size weight_block_size", NULL},
    {"kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version", NULL},
    {"activation_scheme activation_scale_ub act_per_tensor dequantize", NULL},
    {"pre_quant_scale weight_per_tensor", NULL}, /* these show in the tensors */
    {"quantization_status", "compressed frozen"},
    {"has_zero_point", "false"},
    {"fmt", "e4m3 float8_e4m3fn"},
    {"scale_fmt", "float ue8m0"},
    {0}};
static const setting group_settings[] = {
    {"targets weights input_activations output_activations", NULL},
    {"format", "nvfp4-pack-quantized float-quantized naive-quantized dense"},
    {0}};
static const setting weight_settings[] = {
    {"observer observer_kwargs zp_dtype", NULL},
    {"type", "float"},
    {"num_bits", "4 8"},
    {"symmetric", "true"},
    {"dynamic", "false"},
    {"actorder", "false weight static"}, /* these leave the columns in their order */
    {"strategy", "tensor channel block group tensor_group"},
    {"block_structure", "[128,128] 128x128"},
    {"group_size scale_dtype", NULL}, /* depend on the bits */
    {0}};
static const setting nvfp4_settings[] = {
    {"group_size", "16"}, {"scale_dtype", "torch.float8_e4m3fn float8_e4m3fn"}, {0}};
static const setting fp8_settings[] = {
    {"group_size", "-1 128"},
    {"weight_block_size", "[128,128] [1,128]"},
    {"scale_dtype", "torch.float32 torch.bfloat16 torch.float16"},
    {0}};
static const setting layer_settings[] = {
    {"quant_algo group_size pre_quant_scale", NULL}, {"has_zero_point", "false"}, {0}};
/* A sparse matrix that is stored whole is a matrix like any other. */
static const setting sparsity_settings[] = {
    {"format", "dense"},
    {"targets ignore global_sparsity sparsity_structure registry_requires_subclass", NULL},
    {0}};

/* Methods whose own layers we cannot read, and which leave a 16-bit layer as it was. */
#define FOREIGN_METHODS "gptq awq bitsandbytes mxfp4 auto-round hqq eetq"

static bool is_empty(const json_t *value) {
    return !value || json_is_null(value) ||
           (json_is_object(value) && json_object_size(value) == 0) ||
           (json_is_array(value) && json_array_size(value) == 0);
}

static const char *text_of(arena *memory, const json_t *value) {
    if (json_is_string(value)) return json_string_value(value);
    if (json_is_number(value)) return arena_text(memory, "%.10g", json_number_value(value));
    char *dumped = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    const char *text = arena_text(memory, "%s", dumped ? dumped : "null");
    free(dumped);
    return text;
}

static const char *doubt_about(arena *memory, const char *key, const json_t *value) {
    return arena_text(memory,
                      "the quantisation config has %.80s = %.80s, which decoded does not implement",
                      key, text_of(memory, value));
}

/* A doubt about the first setting that is not understood. Keys that the list lacks are left to
 * another list unless it is `complete`. */
static const char *examine(arena *memory, const char *name, json_t *object, const setting *known,
                           bool complete) {
    if (!is_empty(object) && !json_is_object(object)) return doubt_about(memory, name, object);
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value) {
        const setting *found = known;
        while (found->keys && !is_one_of(key, found->keys)) found++;
        if (is_empty(value) || (found->keys ? !found->values : !complete)) continue;
        if (!found->keys || !is_one_of(text_of(memory, value), found->values))
            return doubt_about(memory, arena_text(memory, "%s%s%s", name, *name ? "." : "", key),
                               value);
    }
    return NULL;
}

static const char *text_at(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

/* ---- Rules ---- */

/* Ignores the layers that `config` exempts, under any of the names that such a list has. */
static rule *add_rule(quantization *settings, json_t *config, bool concerns_16_bit) {
    static const char *const lists[] = {"ignore", "exclude_modules", "modules_to_not_convert",
                                        "ignored_layers"};
    rule *added = arena_alloc(&settings->memory, 1, sizeof *added), **end = &settings->rules;
    if (!added) return NULL;
    added->concerns_16_bit = concerns_16_bit;
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        size_t at;
        json_t *entry, *list = json_object_get(config, lists[i]);
        json_array_foreach(list, at, entry) {
            if (json_is_string(entry))
                selector_add(&added->ignored, &settings->memory, json_string_value(entry), added,
                             UNSURE_PICKS_NONE);
        }
    }
    while (*end) end = &(*end)->next;
    return *end = added;
}

/* A NULL `entry` is every layer. */
static void add_target(quantization *settings, rule *to, const char *entry, scheme given) {
    scheme *kept = to ? arena_alloc(&settings->memory, 1, sizeof *kept) : NULL;
    if (!kept) return;
    *kept = given;
    if (given.doubt) to->doubt = given.doubt;
    selector_add(&to->targets, &settings->memory, entry ? entry : "*", kept,
                 given.doubt ? UNSURE_PICKS_ALL : UNSURE_PICKS_NONE);
}

static void add_targets(quantization *settings, rule *to, json_t *group, scheme given) {
    json_t *targets = json_object_get(group, "targets");
    if (json_array_size(targets) == 0) add_target(settings, to, json_string_value(targets), given);
    for (size_t i = 0; i < json_array_size(targets); i++)
        add_target(settings, to, json_string_value(json_array_get(targets, i)), given);
}

/* About every layer that `config` does not exempt. */
static void add_doubt(quantization *settings, json_t *config, bool concerns_16_bit,
                      const char *doubt) {
    if (doubt)
        add_target(settings, add_rule(settings, config, concerns_16_bit), NULL,
                   (scheme){.doubt = doubt});
}

void quantization_doubt_all(quantization *settings, const char *format, ...) {
    char text[DCD_MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    add_doubt(settings, NULL, true, arena_text(&settings->memory, "%s", text));
}

/* ---- compressed-tensors, whose groups ModelOpt writes too ---- */

static scheme scheme_of_group(arena *memory, json_t *group) {
    json_t *weights = json_object_get(group, "weights");
    const char *strategy = text_at(weights, "strategy");
    const bool is_4_bit = json_number_value(json_object_get(weights, "num_bits")) == 4;
    const char *doubt = examine(memory, "weights", weights, weight_settings, true);
    if (!doubt)
        doubt =
            examine(memory, "weights", weights, is_4_bit ? nvfp4_settings : fp8_settings, false);
    if (!doubt) doubt = examine(memory, "config_groups", group, group_settings, true);
    if (is_empty(weights)) return (scheme){DECLARED_16_BIT, doubt};
    if (is_4_bit) return (scheme){DECLARED_NVFP4, doubt};
    if (is_one_of(strategy, "block group")) return (scheme){DECLARED_FP8_BLOCKS, doubt};
    return (scheme){is_one_of(strategy, "channel") ? DECLARED_FP8_ROWS : DECLARED_FP8_TENSOR,
                    doubt};
}

static void read_groups(quantization *settings, json_t *config) {
    static const setting formats[] = {
        {"format", "nvfp4-pack-quantized float-quantized naive-quantized mixed-precision dense"},
        {0}};
    arena *memory = &settings->memory;
    json_t *groups = json_object_get(config, "config_groups"), *group;
    const char *name;
    if (!is_empty(groups) && !json_is_object(groups))
        add_doubt(settings, NULL, false, doubt_about(memory, "config_groups", groups));
    rule *added = add_rule(settings, config, false);
    json_object_foreach (groups, name, group) {
        add_targets(settings, added, group, scheme_of_group(memory, group));
    }
    add_doubt(settings, NULL, false, examine(memory, "", config, formats, false));
    add_doubt(settings, NULL, true,
              examine(memory, "sparsity_config", json_object_get(config, "sparsity_config"),
                      sparsity_settings, true));
}

/* A transform of the weights alone was made at the export. Any other is left for run time. */
static void read_transform(quantization *settings, json_t *transform) {
    arena *memory = &settings->memory;
    json_t *steps = json_object_get(transform, "apply");
    if (!json_is_array(steps))
        add_doubt(settings, NULL, true, doubt_about(memory, "transform_config", transform));
    for (size_t i = 0; i < json_array_size(steps); i++) {
        json_t *step = json_array_get(steps, i);
        if (is_one_of(text_at(step, "location"), "weight_input weight_output")) continue;
        const char *doubt = arena_text(
            memory,
            "the quantisation config's transform_config applies a %.40s rotation at run time "
            "(location %.40s), which decoded does not implement",
            text_of(memory, json_object_get(transform, "type")),
            text_of(memory, json_object_get(step, "location")));
        rule *added = add_rule(settings, step, true);
        if (added) added->ignored.whole_names = true; /* or it would spare more than its writer */
        add_targets(settings, added, step, (scheme){.doubt = doubt});
    }
}

static void read_transforms(quantization *settings, json_t *config) {
    static const setting known[] = {{"config_groups", NULL}, {0}};
    json_t *all = json_object_get(config, "transform_config"), *transform;
    json_t *groups = json_object_get(all, "config_groups");
    const char *name, *doubt = examine(&settings->memory, "transform_config", all, known, true);
    if (!is_empty(groups) && !json_is_object(groups))
        doubt = doubt_about(&settings->memory, "transform_config", all);
    add_doubt(settings, NULL, true, doubt);
    json_object_foreach (groups, name, transform) {
        read_transform(settings, transform);
    }
}

/* ---- ModelOpt ---- */

static scheme scheme_of_algorithm(arena *memory, json_t *object) {
    const char *algorithm = text_at(object, "quant_algo");
    if (is_one_of(algorithm, "NVFP4 W4A16_NVFP4 NVFP4_AWQ"))
        return (scheme){DECLARED_NVFP4, examine(memory, "", object, nvfp4_settings, false)};
    if (is_one_of(algorithm, "FP8")) return (scheme){.format = DECLARED_FP8_TENSOR};
    if (is_one_of(algorithm, "FP8_PER_CHANNEL_PER_TOKEN"))
        return (scheme){.format = DECLARED_FP8_ROWS};
    if (is_one_of(algorithm, "FP8_PB_WO FP8_BLOCK_SCALES"))
        return (scheme){DECLARED_FP8_BLOCKS, examine(memory, "", object, fp8_settings, false)};
    return (scheme){.doubt =
                        doubt_about(memory, "quant_algo", json_object_get(object, "quant_algo"))};
}

static void read_algorithms(quantization *settings, json_t *config) {
    arena *memory = &settings->memory;
    rule *added = add_rule(settings, config, false);
    if (!is_empty(json_object_get(config, "quant_algo")) &&
        !is_one_of(text_at(config, "quant_algo"), "MIXED_PRECISION"))
        add_target(settings, added, "Linear", scheme_of_algorithm(memory, config));
    json_t *layers = json_object_get(config, "quantized_layers"), *layer;
    const char *name;
    json_object_foreach (layers, name, layer) {
        scheme given = scheme_of_algorithm(memory, layer);
        if (!given.doubt) given.doubt = examine(memory, name, layer, layer_settings, true);
        add_target(settings, added, name, given);
    }
}

/* ---- The whole ---- */

/* transformers' own e4m3 methods, which leave the head alone. */
static void read_fp8(quantization *settings, json_t *config, declared_format format) {
    if (!is_empty(json_object_get(config, "weight_block_size"))) format = DECLARED_FP8_BLOCKS;
    rule *added = add_rule(settings, config, false);
    add_target(settings, added, "lm_head", (scheme){.format = DECLARED_16_BIT});
    add_target(settings, added, "Linear", (scheme){.format = format});
}

static void read_section(quantization *settings, json_t *config) {
    static const setting blocks[] = {{"weight_block_size", "[128,128] [1,128]"}, {0}};
    arena *memory = &settings->memory;
    if (is_empty(config)) return;
    const json_t *named = json_object_get(config, "quant_method");
    const char *method = json_string_value(named);
    if (named && !is_one_of(method, "compressed-tensors modelopt modelopt_fp4 modelopt_mixed fp8 "
                                    "fbgemm_fp8")) {
        add_doubt(settings, NULL, false, doubt_about(memory, "quant_method", named));
        if (!is_one_of(method, FOREIGN_METHODS))
            add_doubt(settings, config, true, doubt_about(memory, "quant_method", named));
        return;
    }
    read_transforms(settings, config);
    read_algorithms(settings, config);
    read_groups(settings, config);
    if (is_one_of(method, "fp8")) read_fp8(settings, config, DECLARED_FP8_TENSOR);
    if (is_one_of(method, "fbgemm_fp8")) read_fp8(settings, config, DECLARED_FP8_ROWS);
    add_doubt(settings, NULL, false, examine(memory, "", config, blocks, false));
    add_doubt(settings, config, true, examine(memory, "", config, top_settings, true));
}

/* A model of several parts has a config within its config for each, such as text_config. */
static void read_sections(quantization *settings, json_t *config) {
    const char *key;
    json_t *value;
    read_transforms(settings, config);
    json_object_foreach (config, key, value) {
        if (!is_one_of(key, "quantization_config compression_config quantization")) {
            if (has_suffix(key, "_config")) read_sections(settings, value);
        } else if (json_is_object(value)) {
            read_section(settings, value);
        } else if (!is_empty(value)) {
            add_doubt(settings, NULL, true, doubt_about(&settings->memory, key, value));
        }
    }
}

dcd_code quantization_read(quantization *settings, json_t *config, json_t *modelopt,
                           dcd_error *error) {
    static const setting outer[] = {{"producer quantization", NULL}, {0}};
    read_sections(settings, config);
    json_t *inner = json_object_get(modelopt, "quantization");
    read_section(settings, inner ? inner : modelopt);
    if (inner)
        add_doubt(settings, inner, true, examine(&settings->memory, "", modelopt, outer, true));
    return arena_check(&settings->memory, error);
}

void quantization_read_metadata(quantization *settings, json_t *metadata) {
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value) {
        if (is_one_of(key, "_quantization_metadata quantization_config"))
            add_doubt(settings, NULL, false,
                      arena_text(&settings->memory,
                                 "the file's metadata has %s, which decoded does not read", key));
    }
}

/* A layer that is quantised although the config exempts or omits it gets no benefit of a doubt. */
const char *quantization_doubt(const quantization *settings, const char *layer, bool is_quantised) {
    if (settings->memory.exhausted) return "no host memory for the quantisation config";
    for (const rule *each = settings->rules; each; each = each->next) {
        if (!each->doubt || !(is_quantised || each->concerns_16_bit)) continue;
        if (!*layer) return each->doubt; /* without a name, it may be any of the targets */
        const scheme *found = selector_find(&each->targets, layer);
        if (!each->concerns_16_bit && (!found || found->doubt))
            return found ? found->doubt : each->doubt;
        if (found && found->doubt && !selector_find(&each->ignored, layer)) return found->doubt;
    }
    return NULL;
}

declared_format quantization_format(const quantization *settings, const char *layer) {
    for (const rule *each = settings->rules; each; each = each->next) {
        const scheme *found = selector_find(&each->targets, layer);
        if (found && !selector_find(&each->ignored, layer)) return found->format;
    }
    return DECLARED_16_BIT;
}

void quantization_free(quantization *settings) {
    for (rule *each = settings->rules; each; each = each->next) {
        selector_free(&each->targets);
        selector_free(&each->ignored);
    }
    arena_free(&settings->memory);
}
