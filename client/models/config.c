#include "client/models/config.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

/* No size passes this, so that products of three cannot overflow. */
enum { MAX_SIZE = 1 << 20, MAX_LENGTH = 1 << 30 };

/* Shell patterns for the keys that leave a text model's arithmetic alone. */
static const char *const idle_keys[] = {
    /* bookkeeping */
    "_*", "architectures", "auto_map", "model_type", "*dtype", "*version", "*_name", "*_path",
    "comment*", "description", "license", "note*", "unsloth_*", "transformers*", "is_llama_config",
    "tokenizer_class", "id2label", "label2id", "num_labels", "problem_type", "finetuning_task",
    "task_specific_params", "return_dict", "output_attentions", "output_hidden_states", "use_cache",
    "torchscript", "use_bfloat16", "tf_legacy_loss", "chunk_size_feed_forward",
    "*attn_implementation", "experts_implementation",
    /* training and parallelism */
    "*dropout", "initializer_range", "pretraining_tp", "ep_size", "output_router_logits",
    "router_aux_loss_coef", "aux_loss_alpha", "seq_aux", "gradient_checkpointing",
    /* generation, whose settings older files have here */
    "*_token_id", "*_token_index", "max_length", "min_length", "do_sample", "num_beam*",
    "temperature", "top_k", "top_p", "typical_p", "*_penalty", "*no_repeat_ngram_size",
    "num_return_sequences",
    /* parts that are left on disk */
    "vision_config", "language_model_only", "mtp_*", "num_nextn_predict_layers", "num_mtp_layers",
    /* read by client/checkpoint */
    "quantization_config", "compression_config", "quantization",
    /* restate what other keys or the tensors say, or belong to parts that this model lacks */
    "head_dim", "qk_head_dim", "num_key_value_heads", "*intermediate_size", "num_experts",
    "num_experts_per_tok", "full_attention_interval", "first_k_dense_replace", "max_window_layers",
    "original_max_position_embeddings", "rope_theta",
    /* the three axes of position are one for text */
    "mrope_section", "mrope_interleaved"};

config config_open(json_t *object, const char *path, dcd_error *error) {
    config opened = {object, object ? json_copy(object) : NULL, path, error};
    if (error->code != DCD_OK || !object) return opened;
    if (!json_is_object(object))
        error_format(error, DCD_BAD_ARGUMENT, "config.json's %.*s is not an object",
                     (int)strlen(path) - 1, path);
    else if (!opened.unread)
        error_format(error, DCD_OUT_OF_MEMORY, "no host memory");
    return opened;
}

static void refuse_value(config *settings, const char *key, const json_t *value, const char *need) {
    if (settings->error->code != DCD_OK) return;
    char *text = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    if (!value)
        error_format(settings->error, DCD_BAD_ARGUMENT, "config.json has no %s%s", settings->path,
                     key);
    else
        error_format(settings->error, DCD_UNSUPPORTED,
                     "config.json has %s%.100s = %.100s, and decoded needs %s", settings->path, key,
                     text ? text : "?", need);
    free(text);
}

void config_refuse(config *settings, const char *key, const char *need) {
    refuse_value(settings, key, json_object_get(settings->object, key), need);
}

static bool is_off(const json_t *value) {
    return json_is_null(value) || json_is_false(value) ||
           (json_is_array(value) && json_array_size(value) == 0) ||
           (json_is_object(value) && json_object_size(value) == 0) ||
           (json_is_string(value) && json_string_length(value) == 0);
}

void config_finish(config *settings) {
    const char *key;
    json_t *value;
    config_choice(settings, "is_causal", "true"); /* any model may have it, and off is not idle */
    json_object_foreach (settings->unread, key, value) {
        bool idle = is_off(value);
        for (size_t i = 0; i < COUNT_OF(idle_keys); i++) idle |= fnmatch(idle_keys[i], key, 0) == 0;
        if (!idle)
            config_refuse(settings, key,
                          "to know every key. Take it out if it leaves the arithmetic alone");
    }
    json_decref(settings->unread);
    settings->unread = NULL;
}

json_t *config_get(config *settings, const char *key) {
    json_t *value = json_object_get(settings->object, key);
    json_object_del(settings->unread, key);
    return json_is_null(value) ? NULL : value;
}

bool config_is_null(config *settings, const char *key) {
    return json_is_null(json_object_get(settings->object, key));
}

static int64_t whole_number(config *settings, const char *key, int64_t otherwise, int64_t least) {
    const json_t *value = config_get(settings, key);
    if (!value && otherwise != NEEDED) return otherwise;
    const int64_t most = strstr(key, "position") ? MAX_LENGTH : MAX_SIZE;
    const double number = json_number_value(value);
    if (json_is_number(value) && number >= (double)least && number <= (double)most &&
        number == (double)(int64_t)number)
        return (int64_t)number;
    char need[64];
    snprintf(need, sizeof need, "a whole number from %d to %d", (int)least, (int)most);
    config_refuse(settings, key, need);
    return 1;
}

int64_t config_size(config *settings, const char *key, int64_t otherwise) {
    return whole_number(settings, key, otherwise, 1);
}

int64_t config_count(config *settings, const char *key, int64_t otherwise) {
    return whole_number(settings, key, otherwise, 0);
}

double config_number(config *settings, const char *key, double otherwise) {
    const json_t *value = config_get(settings, key);
    if (json_is_number(value) && json_number_value(value) >= 0) return json_number_value(value);
    if (value || otherwise == NEEDED) config_refuse(settings, key, "a number that is not negative");
    return otherwise == NEEDED ? 1 : otherwise;
}

/* Null is false, as it is to transformers. */
bool config_flag(config *settings, const char *key, bool otherwise) {
    const json_t *value = config_get(settings, key);
    if (value && !json_is_boolean(value)) config_refuse(settings, key, "true or false");
    return value || config_is_null(settings, key) ? json_is_true(value) : otherwise;
}

static int choose(config *settings, const char *key, const json_t *value, const char *words) {
    char text[64] = "", need[256];
    if (json_is_number(value))
        snprintf(text, sizeof text, "%.10g", json_number_value(value));
    else if (json_is_boolean(value))
        snprintf(text, sizeof text, "%s", json_is_true(value) ? "true" : "false");
    else if (json_is_string(value))
        snprintf(text, sizeof text, "%s", json_string_value(value));
    int place = 0;
    for (const char *at = words; *at; at += strspn(at, " "), place++) {
        const size_t length = strcspn(at, " ");
        if (strncmp(at, text, length) == 0 && text[length] == '\0') return place;
        at += length;
    }
    snprintf(need, sizeof need, "%s%s", place > 1 ? "one of " : "", words);
    refuse_value(settings, key, value, need);
    return 0;
}

int config_choice(config *settings, const char *key, const char *words) {
    const json_t *value = config_get(settings, key);
    if (config_is_null(settings, key) && strcmp(words, "true") == 0) /* null is false */
        config_refuse(settings, key, words);
    return value ? choose(settings, key, value, words) : 0;
}

int config_choice_at(config *settings, const char *key, int64_t index, int64_t length,
                     const char *words) {
    const json_t *list = config_get(settings, key);
    if (!list) return -1;
    if ((int64_t)json_array_size(list) == length)
        return choose(settings, key, json_array_get(list, (size_t)index), words);
    config_refuse(settings, key, "an entry for each of num_hidden_layers");
    return 0;
}

bool config_lists(config *settings, const char *key, int64_t number) {
    const json_t *list = config_get(settings, key);
    if (list && !json_is_array(list)) config_refuse(settings, key, "a list");
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_number_value(json_array_get(list, i)) == (double)number) return true;
    return false;
}
