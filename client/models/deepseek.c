/* DeepSeek-V2 and V3, and GLM-4.7-Flash: latent attention, and experts after the first layers. */
#include "client/models/network.h"

/* What differs between the three, and transformers' defaults for each. */
typedef struct variant {
    double norm_eps;
    latent_attention heads;
    mixture experts;
    int64_t shared_experts, dense_layers;
} variant;

static latent_attention read_heads(network *net, latent_attention usual) {
    config *settings = net->config;
    config_choice(settings, "kv_lora_rank", "512");
    config_choice(settings, "qk_rope_head_dim", "64");
    set_rope(net, MLA_ROPE_SIZE, 1);
    return (latent_attention){
        .heads = config_size(settings, "num_attention_heads", NEEDED),
        .q_rank = config_size(settings, "q_lora_rank",
                              config_is_null(settings, "q_lora_rank") ? 0 : usual.q_rank),
        .key_size = config_size(settings, "qk_nope_head_dim", usual.key_size),
        .value_size = config_size(settings, "v_head_dim", usual.value_size),
        .biased = config_flag(settings, "attention_bias", false),
        .interleaved = config_flag(settings, "rope_interleave", true)};
}

static mixture read_mixture(config *settings, const variant *usual) {
    mixture shape = usual->experts;
    config_choice(settings, "scoring_func", shape.sigmoid ? "sigmoid" : "softmax");
    shape.experts = config_size(settings, "n_routed_experts", NEEDED);
    shape.top_k = config_size(settings, "num_experts_per_tok", NEEDED);
    shape.width = config_size(settings, "moe_intermediate_size", NEEDED);
    shape.scale = config_number(settings, "routed_scaling_factor", shape.scale);
    shape.shared = "mlp.shared_experts";
    shape.shared_width =
        shape.width * config_count(settings, "n_shared_experts", usual->shared_experts);
    /* transformers' DeepSeek-V2 has this key, and never normalises. */
    shape.normalize = config_flag(settings, "norm_topk_prob", true) && shape.sigmoid;
    const int64_t groups = config_size(settings, "n_group", shape.groups);
    shape.top_groups = config_size(settings, "topk_group", shape.top_groups);
    if (!shape.groups) return shape;
    shape.groups = groups;
    if (shape.experts % groups) config_refuse(settings, "n_group", "a divisor of n_routed_experts");
    if (shape.top_groups > groups || shape.top_groups * (shape.experts / groups) < shape.top_k)
        config_refuse(settings, "topk_group", "at most n_group, and room for num_experts_per_tok");
    return shape;
}

static dcd_tensor build_deepseek(network *net, const variant *usual) {
    config *settings = net->config;
    begin_network(net, 0, usual->norm_eps);
    const latent_attention heads = read_heads(net, usual->heads);
    const mixture experts = read_mixture(settings, usual);
    const int64_t dense_layers =
        config_count(settings, "first_k_dense_replace", usual->dense_layers);
    config_choice(settings, "moe_layer_freq", "1");

    while (next_layer(net)) {
        const int sparse =
            config_choice_at(settings, "mlp_layer_types", net->layer, net->layers, "dense sparse");
        config_choice_at(settings, "layer_types", net->layer, net->layers, "full_attention");
        add_latent_attention(net, &heads);
        if (sparse >= 0 ? sparse : net->layer >= dense_layers)
            add_experts(net, &experts);
        else
            add_mlp(net, config_size(settings, "intermediate_size", NEEDED), experts.shared_biased);
    }
    return end_network(net);
}

dcd_tensor build_deepseek_v2(network *net) {
    config *settings = net->config;
    const int64_t grouped = config_choice(settings, "topk_method", "greedy group_limited_greedy");
    config_choice(settings, "rope_interleave", "true");
    const mixture experts = {.groups = grouped,
                             .top_groups = grouped,
                             .scale = 1,
                             .shared_biased = config_flag(settings, "mlp_bias", false)};
    return build_deepseek(net, &(variant){1e-6,
                                          {.q_rank = 1536, .key_size = 128, .value_size = 128},
                                          experts,
                                          .shared_experts = 2,
                                          .dense_layers = 0});
}

dcd_tensor build_deepseek_v3(network *net) {
    config_choice(net->config, "topk_method", "noaux_tc");
    const mixture experts = {.sigmoid = true, .groups = 8, .top_groups = 4, .scale = 2.5};
    return build_deepseek(net, &(variant){1e-6,
                                          {.q_rank = 1536, .key_size = 128, .value_size = 128},
                                          experts,
                                          .shared_experts = 1,
                                          .dense_layers = 3});
}

dcd_tensor build_glm4_moe_lite(network *net) {
    config_choice(net->config, "topk_method", "noaux_tc");
    const mixture experts = {.sigmoid = true, .groups = 1, .top_groups = 1, .scale = 1.8};
    return build_deepseek(net, &(variant){1e-5,
                                          {.q_rank = 768, .key_size = 192, .value_size = 256},
                                          experts,
                                          .shared_experts = 1,
                                          .dense_layers = 1});
}
