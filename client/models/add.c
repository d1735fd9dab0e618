/* dcd_model_add: finds the family, lets it build the model, checks that nothing of the checkpoint
 * was passed over, and only then sends the weights. The model is built twice, first with no daemon,
 * so that one which is wrong or too large never takes memory from others. */
#include "client/models/describe.h"
#include "client/models/network.h"

#include <stdlib.h>

enum { PAGE_TOKENS = 64 };

typedef struct family {
    const char *types; /* its values of model_type */
    dcd_tensor (*build)(network *net);
} family;

static const family families[] = {
    {"llama", build_llama},
    {"qwen3_5 qwen3_5_text", build_qwen3_5},
    {"qwen3_5_moe qwen3_5_moe_text", build_qwen3_5_moe},
    {"qwen3_next", build_qwen3_next},
    {"deepseek_v2", build_deepseek_v2},
    {"deepseek_v3", build_deepseek_v3},
    {"glm4_moe_lite", build_glm4_moe_lite},
};

static const family *find_family(config *settings, dcd_model_spec *spec) {
    const char *type = json_string_value(config_get(settings, "model_type"));
    char need[DCD_MESSAGE_SIZE] = "one of", *end = need + strlen(need);
    for (const family *each = families; each < families + COUNT_OF(families); each++) {
        if (is_one_of(type, each->types)) {
            snprintf(spec->family, sizeof spec->family, "%s", type);
            return each;
        }
        end = stpcpy(stpcpy(end, " "), each->types);
    }
    config_refuse(settings, "model_type", need);
    return NULL;
}

/* ---- What a checkpoint holds besides the text model ---- */

static bool is_within(const char *name, const char *module) {
    const char *at = strstr(name, module);
    return at && (at == name || at[-1] == '.');
}

/* "model.", or in a model that also sees, such as "model.language_model.". */
static const char *find_prefix(network *net, bool wrapped) {
    static const char mark[] = "layers.0.input_layernorm.weight";
    const checkpoint *files = net->store.files;
    for (size_t i = 0; i < files->count; i++) {
        const char *name = files->tensors[i].name;
        if (has_suffix(name, mark) && !is_within(name, "mtp.") && !is_within(name, "visual."))
            return arena_text(&net->store.memory, "%.*s", (int)(strlen(name) - strlen(mark)), name);
    }
    return wrapped ? "model.language_model." : "model.";
}

/* Qwen names its multi-token prediction; DeepSeek and GLM append it as further layers. */
static bool is_for_drafts(network *net, const char *name) {
    if (is_within(name, "mtp.")) return true;
    if (!has_prefix(name, net->prefix) || !has_prefix(name + strlen(net->prefix), "layers."))
        return false;
    const long layer = strtol(name + strlen(net->prefix) + strlen("layers."), NULL, 10);
    const int64_t more = config_count(net->config, "num_nextn_predict_layers",
                                      config_count(net->config, "num_mtp_layers", 0));
    return layer >= net->layers && layer < net->layers + more;
}

static void check_leftovers(network *net, const dcd_observer *observer) {
    const checkpoint *files = net->store.files;
    size_t vision = 0, drafts = 0;
    for (size_t i = 0; i < files->count && net->error.code == DCD_OK; i++) {
        const stored_tensor *tensor = &files->tensors[i];
        if (net->store.taken[i]) continue;
        if (is_within(tensor->name, "visual."))
            vision++;
        else if (is_for_drafts(net, tensor->name))
            drafts++;
        else if (!(is_idle_part(tensor->name) || has_suffix(tensor->name, "rotary_emb.inv_freq") ||
                   (tensor->file && tensor->size == 0)))
            weights_fail(&net->store, DCD_UNSUPPORTED,
                         "the checkpoint has '%.200s', which is no part of the model that "
                         "config.json describes",
                         tensor->name);
    }
    if (net->error.code != DCD_OK) return;
    if (vision)
        observer_note(observer, "text only: the vision tower's %zu tensors are left on disk",
                      vision);
    if (drafts)
        observer_note(observer, "the %zu tensors of multi-token prediction (mtp) are left on disk",
                      drafts);
}

/* ---- Adding ---- */

static bool is_f16(const json_t *settings) {
    const json_t *dtype = json_object_get(settings, "dtype");
    return is_one_of(json_string_value(dtype ? dtype : json_object_get(settings, "torch_dtype")),
                     "float16");
}

static void network_open(network *net, checkpoint *files, unsigned flags) {
    *net = (network){.page_tokens = PAGE_TOKENS, .fp8_cache = flags & DCD_ADD_FP8_CACHE};
    weights *store = &net->store;
    *store = (weights){.files = files, .random = flags & DCD_ADD_RANDOM, .error = &net->error};
    store->taken = arena_alloc(&store->memory, files->count, sizeof *store->taken);
    arena_check(&store->memory, &net->error);
}

static void network_close(network *net) {
    dcd_model_builder_free(net->builder);
    arena_free(&net->store.memory);
}

/* With no `client` it only checks the model, and counts its bytes. */
static dcd_tensor build(network *net, dcd_client *client, checkpoint *files,
                        const dcd_add_options *options, uint64_t weight_bytes) {
    dcd_model_spec spec = DCD_MODEL_SPEC(.page_tokens = PAGE_TOKENS, .weight_bytes = weight_bytes);
    config outer = config_open(files->config, "", &net->error), inner;
    json_t *text = config_get(&outer, "text_config");
    inner = config_open(text, "text_config.", &net->error);
    net->config = text ? &inner : &outer;
    const family *chosen = find_family(&outer, &spec);
    describe_model(files, net->config, options, &spec);
    if (options->added_name) memcpy(options->added_name, spec.name, strlen(spec.name) + 1);
    net->tied = config_flag(&outer, "tie_word_embeddings", false);
    net->tied |= config_flag(&inner, "tie_word_embeddings", false);
    if (text) { /* some exporters repeat these at the top */
        config_get(&outer, "hidden_size");
        config_get(&outer, "vocab_size");
    }
    if (client && net->error.code == DCD_OK) {
        net->builder = net->store.builder = dcd_model_builder_new(client, &spec);
        dcd_model_builder_error(net->builder, &net->error);
    }
    net->prefix = find_prefix(net, text != NULL);
    net->vocabulary = spec.vocabulary;
    net->store.plain = is_f16(net->config->object) ? FORMAT_F16 : FORMAT_BF16;
    dcd_tensor logits = {0};
    if (chosen && net->error.code == DCD_OK) logits = chosen->build(net);
    config_finish(&inner);
    config_finish(&outer);
    if (net->store.memory.exhausted) arena_check(&net->store.memory, &net->error);
    check_leftovers(net, client ? &options->observer : &(dcd_observer){0});
    net->config = NULL;
    return logits;
}

static dcd_code publish(network *net, dcd_client *client, dcd_tensor logits,
                        const dcd_observer *observer, dcd_error *error) {
    weights *store = &net->store;
    if (net->error.code != DCD_OK) return fail(error, net->error.code, "%s", net->error.message);
    if (dcd_model_builder_error(net->builder, NULL) == DCD_OK) { /* else publishing tells why */
        upload *stream = NULL;
        TRY(upload_open(client, observer, store->bytes, &stream, error));
        const dcd_code code = store->random ? draw_weights(store, client, stream, error)
                                            : fill_weights(store, stream, error);
        TRY(upload_close(stream, code, error));
    }
    return dcd_model_publish(net->builder, logits, error);
}

static dcd_code add(dcd_client *client, checkpoint *files, const dcd_add_options *options,
                    dcd_error *error) {
    if (!files->config)
        return fail(error, DCD_BAD_ARGUMENT, "%s has no config.json", files->folder);
    network net;
    network_open(&net, files, options->flags);
    dcd_tensor logits = build(&net, NULL, files, options, 0);
    if (net.error.code == DCD_OK) {
        const uint64_t weight_bytes = net.store.bytes;
        network_close(&net);
        network_open(&net, files, options->flags);
        logits = build(&net, client, files, options, weight_bytes);
    }
    const dcd_code code = publish(&net, client, logits, &options->observer, error);
    network_close(&net);
    return code;
}

dcd_code dcd_model_add(dcd_client *client, const char *folder, const dcd_add_options *options,
                       dcd_error *error) {
    static const dcd_add_options defaults = DCD_ADD_OPTIONS();
    REQUIRE(client);
    REQUIRE(folder);
    if (!options) options = &defaults;
    if (options->size != sizeof *options)
        return fail(error, DCD_BAD_ARGUMENT, "options: start from DCD_ADD_OPTIONS()");
    if (options->flags & ~(unsigned)(DCD_ADD_RANDOM | DCD_ADD_FP8_CACHE))
        return fail(error, DCD_UNSUPPORTED, "unknown flags in %#x", options->flags);
    checkpoint files;
    dcd_code code = checkpoint_open_config(folder, &files, error);
    if (code == DCD_OK && !(options->flags & DCD_ADD_RANDOM))
        code = checkpoint_open_tensors(&files, error);
    if (code == DCD_OK) code = add(client, &files, options, error);
    checkpoint_close(&files);
    return code;
}
