/* The two kinds of attention: grouped-query, and DeepSeek's multi-head latent attention. */
#include "client/models/network.h"

#include <math.h>

/* The eps of MLA's two inner norms, which transformers does not take from the config. */
#define LATENT_EPS 1e-6

enum { MOST_SCALES = 1024 };

static dcd_dtype cache_dtype(const network *net) { return net->fp8_cache ? DCD_E4M3 : DCD_BF16; }

static const stored_tensor *find_part(network *net, const char *name) {
    const char *part = arena_text(&net->store.memory, "self_attn.%s", name);
    return checkpoint_find(net->store.files, layer_name(net, part));
}

/* A cache has one scale. If each head has its own, the largest keeps every head within range. */
static float largest_scale(network *net, const stored_tensor *stored) {
    if (!stored) return 0;
    float scales[MOST_SCALES], largest = 0;
    const bool floats = stored->file && is_float(stored->layout.dtype);
    const uint64_t count = floats ? stored->size / dcd_dtype_size(stored->layout.dtype) : 0;
    if (count < 1 || count > MOST_SCALES)
        weights_fail(&net->store, DCD_UNSUPPORTED, "'%s' needs 1 to %d floats for an fp8 cache",
                     stored->name, MOST_SCALES);
    if (net->error.code != DCD_OK) return 1;
    if (read_floats(stored, 0, (int64_t)count, scales, &net->error) != DCD_OK) return 1;
    for (uint64_t i = 0; i < count; i++) {
        if (!(isnormal(scales[i]) && scales[i] > 0))
            weights_fail(&net->store, DCD_BAD_ARGUMENT,
                         "'%s' holds %g, which would spoil an fp8 cache", stored->name, scales[i]);
        largest = fmaxf(largest, scales[i]);
    }
    return largest;
}

/* An fp8 cache's scale: the largest of those with these names, or else 1. ModelOpt may calibrate
 * after it subtracts an `offset`. We subtract none, and add the range of a scale of 1 for it. */
#define CACHE_SCALE(net, offset, ...) cache_scale(net, offset, (const char *[]){__VA_ARGS__, NULL})

static dcd_tensor cache_scale(network *net, const char *offset, const char *const *names) {
    if (!net->fp8_cache) return (dcd_tensor){0};
    float scale = 0;
    for (; *names; names++) scale = fmaxf(scale, largest_scale(net, find_part(net, *names)));
    if (scale == 0 || (offset && find_part(net, offset))) scale += 1;
    return dcd_model_constant(net->builder, DCD_LAYOUT(DCD_F32, 1), &scale);
}

attention read_attention(network *net, int64_t kv_heads, int64_t head_size, double turned) {
    config *settings = net->config;
    attention shape = {.heads = config_size(settings, "num_attention_heads", NEEDED),
                       .biased = config_flag(settings, "attention_bias", false)};
    shape.kv_heads =
        config_size(settings, "num_key_value_heads", kv_heads ? kv_heads : shape.heads);
    shape.head_size =
        config_size(settings, "head_dim", head_size ? head_size : net->width / shape.heads);
    if (shape.heads % shape.kv_heads)
        config_refuse(settings, "num_key_value_heads", "a divisor of num_attention_heads");
    if (shape.head_size != 64 && shape.head_size != 128 && shape.head_size != 256)
        weights_fail(&net->store, DCD_UNSUPPORTED,
                     "config.json makes head_dim %lld, and decoded needs 64, 128 or 256",
                     (long long)shape.head_size);
    set_rope(net, shape.head_size, turned);
    return shape;
}

void add_attention(network *net, const attention *shape) {
    dcd_model_builder *builder = net->builder;
    const int64_t size = shape->head_size, width = shape->heads * size;
    const int64_t q_rows = shape->gated ? 2 * width : width, kv_rows = shape->kv_heads * size;
    const unsigned bias = shape->biased ? WITH_BIAS : 0;
    const piece inputs[] = {
        whole(layer_linear(net, "self_attn.q_proj", q_rows, net->width, bias)),
        whole(layer_linear(net, "self_attn.k_proj", kv_rows, net->width, bias)),
        whole(layer_linear(net, "self_attn.v_proj", kv_rows, net->width, bias))};
    const dcd_tensor qkv = project(net, net->hidden, layer_norm(net, "input_layernorm", net->width),
                                   inputs, COUNT_OF(inputs), DCD_BF16);
    const dcd_tensor heads = dcd_split(dcd_slice(qkv, 1, 0, q_rows), 1, shape->heads);
    const dcd_tensor q = dcd_slice(heads, 2, 0, size);
    const dcd_tensor gate = shape->gated ? dcd_slice(heads, 2, size, size) : (dcd_tensor){0};
    const dcd_tensor k = dcd_split(dcd_slice(qkv, 1, q_rows, kv_rows), 1, shape->kv_heads);
    const dcd_tensor v =
        dcd_split(dcd_slice(qkv, 1, q_rows + kv_rows, kv_rows), 1, shape->kv_heads);
    const norm q_norm = shape->normed ? layer_norm(net, "self_attn.q_norm", size) : (norm){0};
    const norm k_norm = shape->normed ? layer_norm(net, "self_attn.k_norm", size) : (norm){0};

    const dcd_layout pages =
        DCD_LAYOUT(cache_dtype(net), DCD_PAGES, net->page_tokens, shape->kv_heads, size);
    const dcd_model_argument keys = DCD_T("k_cache", dcd_model_pool(builder, pages));
    const dcd_model_argument values = DCD_T("v_cache", dcd_model_pool(builder, pages));
    const dcd_model_argument k_scale =
        DCD_T("k_scale", CACHE_SCALE(net, "k_proj.k_bias", "k_proj.k_scale", "k_scale"));
    const dcd_model_argument v_scale =
        DCD_T("v_scale", CACHE_SCALE(net, "v_proj.v_bias", "v_proj.v_scale", "v_scale"));
    const dcd_tensor mixed = token_rows(net, width);
    DCD_OP(builder, "gqa_append", DCD_T("q", q), DCD_T("k", k), DCD_T("v", v),
           DCD_T("q_norm", q_norm.weight), DCD_T("k_norm", k_norm.weight),
           DCD_N("norm_eps", net->norm_eps), DCD_N("norm_offset", net->norm_offset),
           DCD_T("positions", pass_input(net, DCD_PASS_POSITIONS)),
           DCD_T("frequencies", net->frequencies), DCD_N("rope_scale", net->rope_scale),
           DCD_T("slots", pass_input(net, DCD_PASS_CACHE_SLOTS)), keys, values, k_scale, v_scale,
           DCD_T("q_out", q));
    DCD_OP(builder, "gqa_decode", DCD_T("q", q), keys, values, k_scale, v_scale,
           DCD_T("block_table", pass_input(net, DCD_PASS_BLOCK_TABLE)),
           DCD_T("kv_lens", pass_input(net, DCD_PASS_LENGTHS)),
           DCD_T("qo_indptr", pass_input(net, DCD_PASS_STARTS)), DCD_T("output_gate", gate),
           DCD_T("out", dcd_split(mixed, 1, shape->heads)));
    project_back(net, layer_linear(net, "self_attn.o_proj", net->width, width, bias), mixed,
                 net->hidden);
}

/* Multiplies each head of x [T, H, *] by its own rows of kv_b_proj, `rows` from `first` on. */
static void multiply_heads(network *net, const linear *kv_b, int64_t first, int64_t rows,
                           bool transposed, dcd_tensor x, dcd_tensor out) {
    const int64_t heads = x.layout.shape[1];
    piece *pieces = arena_alloc(&net->store.memory, (size_t)heads, sizeof *pieces);
    if (!pieces || net->error.code != DCD_OK) return;
    for (int64_t head = 0; head < heads; head++)
        pieces[head] = (piece){kv_b, .row = head * (kv_b->rows / heads) + first, .rows = rows};
    const matrix w = place_matrix(
        &net->store, (recipe){pieces, heads, .experts = heads, .columns = MLA_LATENT_SIZE,
                              .transposed = transposed, .deviation = keeping(MLA_LATENT_SIZE)});
    multiply(net, &w, dcd_swap(x, 0, 1), (fusion){0}, dcd_swap(out, 0, 1));
}

static norm latent_norm(network *net, const char *name, int64_t size) {
    return (norm){layer_norm(net, name, size).weight, LATENT_EPS};
}

/* In the absorbed form: kv_b_proj's keys go into the queries, and its values come after the sum. */
void add_latent_attention(network *net, const latent_attention *shape) {
    enum { ROW = MLA_LATENT_SIZE + MLA_ROPE_SIZE };
    dcd_model_builder *builder = net->builder;
    const int64_t heads = shape->heads, key = shape->key_size, value = shape->value_size;
    const int64_t rank = shape->q_rank, q_rows = heads * (key + MLA_ROPE_SIZE);
    const unsigned bias = shape->biased ? WITH_BIAS : 0;
    const piece inputs[] = {
        whole(rank ? layer_linear(net, "self_attn.q_a_proj", rank, net->width, bias)
                   : layer_linear(net, "self_attn.q_proj", q_rows, net->width, 0)),
        whole(layer_linear(net, "self_attn.kv_a_proj_with_mqa", ROW, net->width, bias))};
    const dcd_tensor both =
        project(net, net->hidden, layer_norm(net, "input_layernorm", net->width), inputs,
                COUNT_OF(inputs), DCD_BF16);
    dcd_tensor q = dcd_slice(both, 1, 0, inputs[0].rows);
    if (rank) {
        const piece q_b = whole(layer_linear(net, "self_attn.q_b_proj", q_rows, rank, 0));
        q = project(net, q, latent_norm(net, "self_attn.q_a_layernorm", rank), &q_b, 1, DCD_BF16);
    }
    q = dcd_split(q, 1, heads);

    const linear *kv_b =
        layer_linear(net, "self_attn.kv_b_proj", heads * (key + value), MLA_LATENT_SIZE, 0);
    const dcd_tensor queries = dcd_split(token_rows(net, heads * ROW), 1, heads);
    multiply_heads(net, kv_b, 0, key, true, dcd_slice(q, 2, 0, key),
                   dcd_slice(queries, 2, 0, MLA_LATENT_SIZE));

    const norm kv_norm = latent_norm(net, "self_attn.kv_a_layernorm", MLA_LATENT_SIZE);
    const dcd_model_argument cache =
        DCD_T("kv", dcd_model_pool(builder,
                                   DCD_LAYOUT(cache_dtype(net), DCD_PAGES, net->page_tokens, ROW)));
    /* To transformers, the latent is the key and the part with RoPE is the value. */
    const dcd_model_argument scale =
        DCD_T("kv_scale", CACHE_SCALE(net, NULL, "kv_scale", "k_scale", "v_scale"));
    const dcd_tensor latents = dcd_split(token_rows(net, heads * MLA_LATENT_SIZE), 1, heads);
    DCD_OP(builder, "mla_append", DCD_T("rows", dcd_slice(both, 1, inputs[0].rows, ROW)),
           DCD_T("norm_weight", kv_norm.weight), DCD_N("norm_eps", kv_norm.eps),
           DCD_T("positions", pass_input(net, DCD_PASS_POSITIONS)),
           DCD_T("frequencies", net->frequencies), DCD_N("rope_scale", net->rope_scale),
           DCD_N("interleaved", shape->interleaved),
           DCD_T("slots", pass_input(net, DCD_PASS_CACHE_SLOTS)), cache, scale,
           DCD_T("q_rope", dcd_slice(q, 2, key, MLA_ROPE_SIZE)),
           DCD_T("q_out", dcd_slice(queries, 2, MLA_LATENT_SIZE, MLA_ROPE_SIZE)));
    DCD_OP(builder, "mla_decode", DCD_T("q", queries), cache, scale,
           DCD_T("block_table", pass_input(net, DCD_PASS_BLOCK_TABLE)),
           DCD_T("kv_lens", pass_input(net, DCD_PASS_LENGTHS)),
           DCD_T("qo_indptr", pass_input(net, DCD_PASS_STARTS)),
           DCD_N("sm_scale", dcd_mla_sm_scale(&net->rope, (int)key + MLA_ROPE_SIZE)),
           DCD_T("out", latents));

    const dcd_tensor mixed = token_rows(net, heads * value);
    multiply_heads(net, kv_b, key, value, false, latents, dcd_split(mixed, 1, heads));
    project_back(net, layer_linear(net, "self_attn.o_proj", net->width, heads * value, bias), mixed,
                 net->hidden);
}
