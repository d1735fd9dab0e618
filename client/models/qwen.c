/* Qwen3-Next, Qwen3.5 and Qwen3.6: layers of Gated DeltaNet, with gated attention in every fourth.
 * Norms multiply by 1 + their weight, and a quarter of a head turns. */
#include "client/models/network.h"

static delta_net read_delta_net(config *settings, bool interleaved) {
    const delta_net shape = {.key_heads = config_size(settings, "linear_num_key_heads", 16),
                             .value_heads = config_size(settings, "linear_num_value_heads", 32),
                             .interleaved = interleaved};
    if (shape.value_heads % shape.key_heads)
        config_refuse(settings, "linear_num_key_heads", "a divisor of linear_num_value_heads");
    config_choice(settings, "linear_key_head_dim", "128");
    config_choice(settings, "linear_value_head_dim", "128");
    config_choice(settings, "linear_conv_kernel_dim", "4");
    config_choice(settings, "output_gate_type", "silu swish");
    return shape;
}

static mixture read_mixture(config *settings, int64_t experts, bool normalize) {
    return (mixture){.experts = experts,
                     .top_k = config_size(settings, "num_experts_per_tok", NEEDED),
                     .width = config_size(settings, "moe_intermediate_size", NEEDED),
                     .normalize = normalize,
                     .scale = 1,
                     .shared = "mlp.shared_expert",
                     .shared_width =
                         config_size(settings, "shared_expert_intermediate_size", NEEDED),
                     .shared_gated = true};
}

static bool has_attention(network *net) {
    const int type = config_choice_at(net->config, "layer_types", net->layer, net->layers,
                                      "full_attention attention linear_attention mamba");
    if (type >= 0) return type < 2;
    return (net->layer + 1) % config_size(net->config, "full_attention_interval", 4) == 0;
}

/* `experts` is NULL in a dense model. */
static dcd_tensor build_qwen(network *net, const mixture *experts, bool interleaved) {
    config *settings = net->config;
    begin_network(net, 1, 1e-6);
    attention heads = read_attention(net, experts ? 2 : 4, 256, 0.25);
    heads.normed = heads.gated = true;
    config_choice(settings, "attn_output_gate", "true");
    const delta_net linear_heads = read_delta_net(settings, interleaved);
    const int64_t sparse_step = config_size(settings, "decoder_sparse_step", 1);

    while (next_layer(net)) {
        if (has_attention(net))
            add_attention(net, &heads);
        else
            add_delta_net(net, &linear_heads);
        if (!config_lists(settings, "mlp_only_layers", net->layer) && experts &&
            (net->layer + 1) % sparse_step == 0)
            add_experts(net, experts);
        else
            add_mlp(net, config_size(settings, "intermediate_size", NEEDED), false);
    }
    return end_network(net);
}

dcd_tensor build_qwen3_5(network *net) { return build_qwen(net, NULL, false); }

dcd_tensor build_qwen3_5_moe(network *net) {
    config *settings = net->config;
    config_choice(settings, "norm_topk_prob", "true");
    const mixture experts =
        read_mixture(settings, config_size(settings, "num_experts", NEEDED), true);
    return build_qwen(net, &experts, false);
}

dcd_tensor build_qwen3_next(network *net) {
    config *settings = net->config;
    const mixture experts = read_mixture(settings, config_count(settings, "num_experts", NEEDED),
                                         config_flag(settings, "norm_topk_prob", true));
    return build_qwen(net, experts.experts ? &experts : NULL, true);
}
