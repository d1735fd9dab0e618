/* The vocabulary in which a family is written.
 *
 * A family reads its config and, for each layer, adds a mixer and a feed-forward part. Each of
 * those norms the residual stream `hidden`, and adds its result to it. Names of tensors are within
 * the current layer, as in "self_attn.q_proj". Nothing needs a check: the first mistake is kept in
 * `error`, and ends the loop over the layers. */
#ifndef DECODED_MODELS_NETWORK_H
#define DECODED_MODELS_NETWORK_H

#include "client/models/config.h"
#include "client/models/weights.h"

#include <decoded/rope.h>

typedef struct network {
    dcd_model_builder *builder;
    config *config; /* of the text model */
    weights store;
    dcd_error error;
    const char *prefix; /* of the text model's tensors, such as "model." */
    int64_t vocabulary, page_tokens;
    bool tied, fp8_cache;

    int64_t width, layers, layer;
    double norm_eps, norm_offset;
    dcd_tensor hidden;      /* [T, width] */
    const linear *embedded; /* the layer that `embedding` holds */
    matrix embedding;
    dcd_rope rope;
    dcd_tensor frequencies;
    double rope_scale;
} network;

/* ---- Families ---- */

/* Each gives the logits. */
dcd_tensor build_llama(network *net);
dcd_tensor build_qwen3_5(network *net);
dcd_tensor build_qwen3_5_moe(network *net);
dcd_tensor build_qwen3_next(network *net);
dcd_tensor build_deepseek_v2(network *net);
dcd_tensor build_deepseek_v3(network *net);
dcd_tensor build_glm4_moe_lite(network *net);

/* ---- The frame: network.c, rope.c ---- */

/* Embeds the tokens. Norms multiply by `norm_offset` + their weight. `eps` is the default. */
void begin_network(network *net, double norm_offset, double eps);
/* Reads the config's RoPE, for heads of which a fraction turns: by default, `turned`. */
void set_rope(network *net, int64_t head_size, double turned);
/* Moves on to the next layer, if there is one. */
bool next_layer(network *net);
/* The final norm and the head, on the tokens that need logits. */
dcd_tensor end_network(network *net);

/* ---- Mixers: attention.c, gdn.c ---- */

typedef struct attention {
    int64_t heads, kv_heads, head_size;
    bool biased;
    bool normed; /* q and k have a norm for each head */
    bool gated;  /* q_proj has each head's query and then its output gate */
} attention;

typedef struct latent_attention {
    int64_t heads, q_rank /* or 0 */, key_size, value_size;
    bool biased, interleaved;
} latent_attention;

typedef struct delta_net {
    int64_t key_heads, value_heads;
    bool interleaved; /* the projections are qkvz and ba, with their rows key head by key head */
} delta_net;

enum { MLA_LATENT_SIZE = 512, MLA_ROPE_SIZE = 64 };

/* Grouped-query attention with these defaults, 0 for llama's. Also sets the RoPE. */
attention read_attention(network *net, int64_t kv_heads, int64_t head_size, double turned);
void add_attention(network *net, const attention *shape);
void add_latent_attention(network *net, const latent_attention *shape);
void add_delta_net(network *net, const delta_net *shape);

/* ---- Feed-forward parts: feed_forward.c ---- */

typedef struct mixture {
    int64_t experts, top_k, width;
    bool sigmoid;               /* in place of softmax, and with a bias for the choice */
    int64_t groups, top_groups; /* 0 for none */
    bool normalize;
    double scale;
    const char *shared; /* the shared expert's name, which `shared_width` 0 leaves out */
    int64_t shared_width;
    bool shared_gated, shared_biased;
} mixture;

void add_mlp(network *net, int64_t width, bool biased);
void add_experts(network *net, const mixture *shape);

/* ---- What those are made of: network.c ---- */

typedef struct norm {
    dcd_tensor weight; /* all zeros: no norm */
    double eps;
} norm;

/* What a GEMV does besides the product. All zeros is nothing. */
typedef struct fusion {
    norm before;
    bool swiglu;
    dcd_tensor residual;
} fusion;

const char *layer_name(network *net, const char *name);
const linear *layer_linear(network *net, const char *name, int64_t rows, int64_t columns,
                           unsigned flags);
norm layer_norm(network *net, const char *name, int64_t size);
dcd_tensor pass_input(network *net, dcd_pass_input input);
/* bf16 [T, width]. */
dcd_tensor token_rows(network *net, int64_t width);

/* Deviations for random weights: of one that keeps its input's size, and one that adds to `hidden`.
 */
float keeping(int64_t columns);
float adding(const network *net, int64_t columns);

void multiply(network *net, const matrix *w, dcd_tensor x, fusion fused, dcd_tensor out);
/* The pieces times x, side by side as [T, their rows]. Neighbours of one format share a launch. */
dcd_tensor project(network *net, dcd_tensor x, norm before, const piece *pieces, int64_t count,
                   dcd_dtype dtype);
/* hidden = residual + the layer times x. */
void project_back(network *net, const linear *layer, dcd_tensor x, dcd_tensor residual);

#endif
