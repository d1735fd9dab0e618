/* Embedding, head, norms and projections. */
#include "client/models/network.h"

#include "proto/layout.h"

#include <math.h>

/* Rows of activations start on 16 bytes. */
enum { ROW_UNIT = 8 };

const char *layer_name(network *net, const char *name) {
    return arena_text(&net->store.memory, "%slayers.%lld.%s", net->prefix, (long long)net->layer,
                      name);
}

const linear *layer_linear(network *net, const char *name, int64_t rows, int64_t columns,
                           unsigned flags) {
    return take_linear(&net->store, layer_name(net, name), 0, rows, columns, flags);
}

static norm take_norm(network *net, const char *name, int64_t size, spread factor) {
    factor.mean -= (float)net->norm_offset;
    name = arena_text(&net->store.memory, "%s.weight", name);
    return (norm){take_vector(&net->store, name, DCD_LAYOUT(DCD_BF16, size), factor),
                  net->norm_eps};
}

norm layer_norm(network *net, const char *name, int64_t size) {
    return take_norm(net, layer_name(net, name), size, (spread){1, 0.1f});
}

dcd_tensor pass_input(network *net, dcd_pass_input input) {
    return dcd_model_input(net->builder, input);
}

dcd_tensor token_rows(network *net, int64_t width) {
    return dcd_model_temporary(net->builder, DCD_LAYOUT(DCD_BF16, DCD_TOKENS, width));
}

/* ---- Projections ---- */

float keeping(int64_t columns) { return 1 / sqrtf((float)columns); }

/* That of a random embedding and head, which gives logits a deviation of 2. */
static float token_deviation(const network *net) { return 2 * keeping(net->width); }

/* All layers together add about as much as the embedding holds. So a token stays itself to the last
 * layer, and different tokens choose different experts. */
float adding(const network *net, int64_t columns) {
    return token_deviation(net) * keeping(columns * net->layers);
}

void multiply(network *net, const matrix *w, dcd_tensor x, fusion fused, dcd_tensor out) {
    DCD_OP(net->builder, format_op(w->format), DCD_T("w", w->w), DCD_T("w_scale", w->w_scale),
           DCD_T("alpha", w->alpha), DCD_T("bias", w->bias), DCD_T("x", x),
           DCD_T("norm_weight", fused.before.weight), DCD_N("norm_eps", fused.before.eps),
           DCD_N("norm_offset", net->norm_offset),
           DCD_S("activation", fused.swiglu ? "swiglu" : "none"), DCD_T("residual", fused.residual),
           DCD_T("out", out));
}

dcd_tensor project(network *net, dcd_tensor x, norm before, const piece *pieces, int64_t count,
                   dcd_dtype dtype) {
    int64_t rows = 0, done = 0;
    for (int64_t i = 0; i < count; i++) rows += pieces[i].rows;
    const dcd_tensor out = dcd_model_temporary(
        net->builder, DCD_LAYOUT(dtype, DCD_TOKENS, (int64_t)round_up((uint64_t)rows, ROW_UNIT)));
    for (int64_t first = 0, end = 0; first < count; first = end) {
        const linear *layer = pieces[first].layer;
        while (end < count && pieces[end].layer->format == layer->format) end++;
        const matrix w = place_matrix(&net->store, (recipe){pieces + first, end - first,
                                                            .columns = layer->columns,
                                                            .deviation = keeping(layer->columns)});
        multiply(net, &w, x, (fusion){.before = before}, dcd_slice(out, 1, done, w.rows));
        done += w.rows;
    }
    return dcd_slice(out, 1, 0, rows);
}

static matrix place_layer(network *net, const linear *layer, bool in_16_bits, float deviation) {
    return place_matrix(&net->store, (recipe){(piece[]){whole(layer)}, 1, .columns = layer->columns,
                                              .in_16_bits = in_16_bits, .deviation = deviation});
}

void project_back(network *net, const linear *layer, dcd_tensor x, dcd_tensor residual) {
    const matrix w = place_layer(net, layer, false, adding(net, layer->columns));
    multiply(net, &w, x, (fusion){.residual = residual}, net->hidden);
}

/* ---- The frame ---- */

static const char *part_name(network *net, const char *name) {
    return arena_text(&net->store.memory, "%s%s", net->prefix, name);
}

/* The head lies beside the innermost "model", or at the top. */
static const char *head_name(network *net) {
    return strcmp(net->prefix, "language_model.model.") == 0 ? "language_model.lm_head" : "lm_head";
}

static bool has_layer(const network *net, const char *name) {
    const checkpoint *files = net->store.files;
    const size_t at = checkpoint_seek(files, name);
    return at < files->count && has_prefix(files->tensors[at].name, name);
}

void begin_network(network *net, double norm_offset, double eps) {
    config *settings = net->config;
    net->width = config_size(settings, "hidden_size", NEEDED);
    net->layers = config_size(settings, "num_hidden_layers", NEEDED);
    net->layer = -1;
    net->norm_eps = config_number(settings, "rms_norm_eps", eps);
    net->norm_offset = norm_offset;
    config_choice(settings, "hidden_act", "silu swish");
    config_choice(settings, "use_sliding_window", "false");
    if (config_get(settings, "use_sliding_window")) config_get(settings, "sliding_window");

    const char *name = part_name(net, "embed_tokens");
    if (net->tied && !has_layer(net, name) && has_layer(net, head_name(net))) name = head_name(net);
    const linear *table =
        take_linear(&net->store, name, 0, net->vocabulary, net->width, NEVER_QUANTISED);
    net->embedding = place_layer(net, table, true, token_deviation(net));
    net->embedded = table;
    net->hidden = token_rows(net, net->width);
    DCD_OP(net->builder, "embed", DCD_T("table", net->embedding.w),
           DCD_T("ids", pass_input(net, DCD_PASS_TOKEN_IDS)), DCD_T("out", net->hidden));
}

bool next_layer(network *net) { return ++net->layer < net->layers && net->error.code == DCD_OK; }

/* False too if they cannot be read, which the fill then reports. */
static bool are_copies(const linear *a, const linear *b) {
    enum { STEP = 1 << 15 };
    if (!a->weights || !b->weights || a->format != b->format || a->factors.tensor) return false;
    char one[STEP], other[STEP];
    for (uint64_t done = 0, size; (size = a->weights->size - done) > 0; done += size) {
        if (size > STEP) size = STEP;
        if (safetensors_read(a->weights, done, one, size, NULL) != DCD_OK ||
            safetensors_read(b->weights, done, other, size, NULL) != DCD_OK ||
            memcmp(one, other, size) != 0)
            return false;
    }
    return true;
}

/* As in transformers, a stored head that differs from the embedding wins over tying. */
static matrix take_head(network *net) {
    const char *name = head_name(net);
    if (net->tied && !has_layer(net, name)) return net->embedding;
    const linear *head = take_linear(&net->store, name, 0, net->vocabulary, net->width, 0);
    if (net->error.code == DCD_OK && net->tied && are_copies(head, net->embedded))
        return net->embedding;
    return place_layer(net, head, false, token_deviation(net));
}

/* A random final norm has both signs, or a tied head would always choose the token it was fed. */
dcd_tensor end_network(network *net) {
    dcd_model_builder *builder = net->builder;
    const norm last = take_norm(net, part_name(net, "norm"), net->width, (spread){0, 1});
    const matrix head = take_head(net);
    const dcd_tensor rows =
        dcd_model_temporary(builder, DCD_LAYOUT(DCD_BF16, DCD_SEQUENCES, net->width));
    const dcd_tensor logits =
        dcd_model_temporary(builder, DCD_LAYOUT(DCD_F32, DCD_SEQUENCES, net->vocabulary));
    DCD_OP(builder, "embed", DCD_T("table", net->hidden),
           DCD_T("ids", pass_input(net, DCD_PASS_ROWS)), DCD_T("out", rows));
    multiply(net, &head, rows, (fusion){.before = last}, logits);
    return logits;
}
