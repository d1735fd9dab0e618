/* Llama, and those built as it is, such as SmolLM2. */
#include "client/models/network.h"

dcd_tensor build_llama(network *net) {
    begin_network(net, 0, 1e-6);
    const attention heads = read_attention(net, 0, 0, 1);
    const int64_t width = config_size(net->config, "intermediate_size", NEEDED);
    const bool biased = config_flag(net->config, "mlp_bias", false);

    while (next_layer(net)) {
        config_choice_at(net->config, "layer_types", net->layer, net->layers, "full_attention");
        add_attention(net, &heads);
        add_mlp(net, width, biased);
    }
    return end_network(net);
}
