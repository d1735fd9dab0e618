/* Gated DeltaNet. */
#include "client/models/network.h"

#include "proto/ops/gdn.h"

enum { LOGGED_HEADS = 512 }; /* in a pass; with fewer, the log costs more time than it saves */
enum { KINDS = 6 };          /* of rows: q, k, v, z, b and a */

/* The pieces that give q, k, v, z, b and a one after the other. Gives how many. */
static int64_t sort_rows(network *net, const delta_net *shape, piece *pieces) {
    const int64_t keys = shape->key_heads * GDN_HEAD, values = shape->value_heads * GDN_HEAD;
    const int64_t heads = shape->value_heads, width = net->width;
    if (!shape->interleaved) {
        pieces[0] =
            whole(layer_linear(net, "linear_attn.in_proj_qkv", 2 * keys + values, width, 0));
        pieces[1] = whole(layer_linear(net, "linear_attn.in_proj_z", values, width, 0));
        pieces[2] = whole(layer_linear(net, "linear_attn.in_proj_b", heads, width, 0));
        pieces[3] = whole(layer_linear(net, "linear_attn.in_proj_a", heads, width, 0));
        return 4;
    }
    const linear *qkvz =
        layer_linear(net, "linear_attn.in_proj_qkvz", 2 * (keys + values), width, 0);
    const linear *ba = layer_linear(net, "linear_attn.in_proj_ba", 2 * heads, width, 0);
    const int64_t share = heads / shape->key_heads, wide = share * GDN_HEAD;
    const piece of_first_head[KINDS] = {{qkvz, 0, .rows = GDN_HEAD},
                                        {qkvz, GDN_HEAD, .rows = GDN_HEAD},
                                        {qkvz, 2 * GDN_HEAD, .rows = wide},
                                        {qkvz, 2 * GDN_HEAD + wide, .rows = wide},
                                        {ba, 0, .rows = share},
                                        {ba, share, .rows = share}};
    for (int kind = 0; kind < KINDS; kind++)
        for (int64_t head = 0; head < shape->key_heads; head++, pieces++) {
            *pieces = of_first_head[kind];
            pieces->row += head * (pieces->layer->rows / shape->key_heads);
        }
    return KINDS * shape->key_heads;
}

static dcd_tensor vector(network *net, const char *name, dcd_layout shape, spread drawn) {
    return take_vector(&net->store, layer_name(net, name), shape, drawn);
}

void add_delta_net(network *net, const delta_net *shape) {
    dcd_model_builder *builder = net->builder;
    const int64_t heads = shape->value_heads, width = heads * GDN_HEAD;
    const int64_t channels = 2 * shape->key_heads * GDN_HEAD + width;
    piece *pieces =
        arena_alloc(&net->store.memory, KINDS * (size_t)shape->key_heads, sizeof *pieces);
    if (!pieces) return;
    const int64_t count = sort_rows(net, shape, pieces);
    const dcd_tensor all = project(net, net->hidden, layer_norm(net, "input_layernorm", net->width),
                                   pieces, count, DCD_BF16);
    const dcd_tensor conv =
        vector(net, "linear_attn.conv1d.weight", DCD_LAYOUT(DCD_BF16, channels, 1, CONV_WIDTH),
               (spread){0, 0.5f});
    const dcd_layout each = DCD_LAYOUT(DCD_BF16, heads);
    const dcd_tensor a_log = vector(net, "linear_attn.A_log", each, (spread){1, 1});
    const dcd_tensor dt_bias = vector(net, "linear_attn.dt_bias", each, (spread){-4, 1});
    const dcd_tensor out_norm =
        vector(net, "linear_attn.norm.weight", DCD_LAYOUT(DCD_BF16, GDN_HEAD), (spread){1, 0.1f});
    const dcd_tensor state =
        dcd_model_pool(builder, DCD_LAYOUT(DCD_F32, DCD_SLOTS, heads, GDN_HEAD, GDN_HEAD));
    const dcd_tensor conv_state =
        dcd_model_pool(builder, DCD_LAYOUT(DCD_BF16, DCD_SLOTS, CONV_WIDTH - 1, channels));
    const dcd_tensor log =
        dcd_model_pool(builder, DCD_LAYOUT(DCD_BF16, DCD_SLOTS, heads, LOG_ROWS, GDN_HEAD));
    const int64_t log_batch = (LOGGED_HEADS + heads - 1) / heads;
    const dcd_tensor mixed = token_rows(net, width);
    DCD_OP(builder, "gdn_decode", DCD_T("mixed_qkv", dcd_slice(all, 1, 0, channels)),
           DCD_T("output_gate", dcd_split(dcd_slice(all, 1, channels, width), 1, heads)),
           DCD_T("b", dcd_slice(all, 1, channels + width, heads)),
           DCD_T("a", dcd_slice(all, 1, channels + width + heads, heads)),
           DCD_T("conv_weight", conv), DCD_T("a_log", a_log), DCD_T("dt_bias", dt_bias),
           DCD_T("norm_weight", out_norm), DCD_N("norm_eps", net->norm_eps), DCD_T("state", state),
           DCD_T("conv_state", conv_state), DCD_T("log", log),
           DCD_N("log_batch", (double)log_batch),
           DCD_T("state_indices", pass_input(net, DCD_PASS_STATE_SLOTS)),
           DCD_N("first_live_slot", 0), DCD_T("cu_seqlens", pass_input(net, DCD_PASS_STARTS)),
           DCD_T("out", dcd_split(mixed, 1, heads)));
    project_back(net, layer_linear(net, "linear_attn.out_proj", net->width, width, 0), mixed,
                 net->hidden);
}
