/* A config's rotary position embedding, under its present keys or its older ones. */
#include "client/models/network.h"

enum { MOST_FREQUENCIES = 128 };

static void read_scaling(network *net, config *given, dcd_rope *rope) {
    config *outer = net->config;
    const int64_t context = config_size(outer, "max_position_embeddings", NEEDED);
    const char *key = "original_max_position_embeddings";
    rope->original_context = (double)config_size(outer, key, config_size(given, key, context));
    rope->factor = config_number(
        given, "factor",
        rope->kind == DCD_ROPE_YARN ? (double)context / rope->original_context : NEEDED);
    rope->mscale_all_dim = config_number(given, "mscale_all_dim", 0);
    if (rope->kind == DCD_ROPE_YARN) {
        rope->beta_fast = config_number(given, "beta_fast", 0);
        rope->beta_slow = config_number(given, "beta_slow", 0);
        rope->mscale = config_number(given, "mscale", 0);
        rope->attention_factor = config_number(given, "attention_factor", 0);
        if (rope->attention_factor == 0 && config_get(given, "attention_factor"))
            config_refuse(given, "attention_factor", "a positive number");
        rope->exact_bounds = !config_flag(given, "truncate", true);
    } else if (rope->kind == DCD_ROPE_LLAMA3) {
        rope->low_freq_factor = config_number(given, "low_freq_factor", NEEDED);
        rope->high_freq_factor = config_number(given, "high_freq_factor", NEEDED);
    }
}

void set_rope(network *net, int64_t head_size, double turned) {
    config *outer = net->config;
    json_t *older = config_get(outer, "rope_scaling"),
           *newer = config_get(outer, "rope_parameters");
    config given = older && (!json_is_object(older) || json_object_size(older) > 0)
                       ? config_open(older, "rope_scaling.", &net->error)
                       : config_open(newer, "rope_parameters.", &net->error);
    const char *kind = config_get(&given, "rope_type") ? "rope_type" : "type";
    const char *fraction = "partial_rotary_factor";
    config_get(&given, "type");
    if (turned == 1) { /* a family that turns whole heads knows no other way */
        config_choice(outer, fraction, "1");
        config_choice(&given, fraction, "1");
    }
    if (config_is_null(outer, fraction)) turned = 1; /* the family's default is for a missing key */
    turned = config_number(&given, fraction, config_number(outer, fraction, turned));
    const int64_t dims = turned <= 1 ? (int64_t)((double)head_size * turned) : 0;
    if (dims < 2 || dims % 2 || dims > 2 * MOST_FREQUENCIES)
        weights_fail(
            &net->store, DCD_UNSUPPORTED,
            "config.json has %s = %g, and decoded needs it to leave an even part of a head",
            fraction, turned);
    net->rope = (dcd_rope){
        .kind = (dcd_rope_kind)config_choice(&given, kind, "default linear yarn llama3"),
        .dims = (int32_t)dims,
        .theta = config_number(&given, "rope_theta", config_number(outer, "rope_theta", 10000))};
    if (net->rope.kind != DCD_ROPE_DEFAULT) read_scaling(net, &given, &net->rope);
    config_finish(&given);

    float frequencies[MOST_FREQUENCIES];
    if (net->error.code != DCD_OK) return;
    if (dcd_rope_frequencies(&net->rope, frequencies, &net->rope_scale, &net->error) == DCD_OK)
        net->frequencies =
            dcd_model_constant(net->builder, DCD_LAYOUT(DCD_F32, dims / 2), frequencies);
    else
        error_prefix(&net->error, "config.json");
}
