#include "client/models/describe.h"

#include <limits.h>
#include <stdlib.h>

static dcd_code name_model(const checkpoint *files, const char *name, dcd_model_spec *spec,
                           dcd_error *error) {
    char path[PATH_MAX];
    if (!realpath(files->folder, path)) return fail_errno(error, "cannot open %s", files->folder);
    if (strlen(path) < sizeof spec->source) memcpy(spec->source, path, strlen(path) + 1);
    if (!name) { /* a link's own name is the one that its user knows */
        const char *given = strrchr(files->folder, '/');
        given = given ? given + 1 : files->folder;
        name = is_one_of(given, ". ..") || !*given ? strrchr(path, '/') + 1 : given;
    }
    if (strlen(name) >= sizeof spec->name)
        return fail(error, DCD_BAD_ARGUMENT, "the model's name has %zu bytes, and needs 1 to %d",
                    strlen(name), DCD_MAX_MODEL_NAME);
    memcpy(spec->name, name, strlen(name) + 1);
    return DCD_OK;
}

/* One token or a list. A number past the vocabulary can never be generated, and is left out. */
static dcd_code add_end_tokens(const json_t *tokens, dcd_model_spec *spec, dcd_error *error) {
    const size_t count = json_is_array(tokens) ? json_array_size(tokens) : tokens != NULL;
    for (size_t i = 0; i < count; i++) {
        const json_t *token = json_is_array(tokens) ? json_array_get(tokens, i) : tokens;
        const json_int_t id = json_integer_value(token);
        if (!json_is_integer(token) || count > DCD_MAX_STOP_TOKENS)
            return fail(error, DCD_BAD_ARGUMENT, "eos_token_id needs 1 to %d token numbers",
                        DCD_MAX_STOP_TOKENS);
        if (id >= 0 && id < spec->vocabulary)
            spec->end_tokens[spec->end_token_count++] = (int32_t)id;
    }
    return DCD_OK;
}

static float setting(const json_t *generation, const char *key, float otherwise) {
    const json_t *value = json_object_get(generation, key);
    return json_is_number(value) ? (float)json_number_value(value) : otherwise;
}

static dcd_code read_generation(checkpoint *files, const json_t *text, dcd_model_spec *spec,
                                dcd_error *error) {
    json_t *generation = NULL;
    TRY(checkpoint_read_json(files, "generation_config.json", &generation, error));
    const json_t *const places[] = {generation, files->config, text}, *tokens = NULL;
    for (size_t i = 0; i < COUNT_OF(places) && !tokens; i++) {
        tokens = json_object_get(places[i], "eos_token_id");
        if (json_is_null(tokens)) tokens = NULL;
    }
    const json_t *advice = generation ? generation : files->config;
    const float top_k = setting(advice, "top_k", 0);
    if (json_is_true(json_object_get(advice, "do_sample")))
        spec->sampling = (dcd_sampling){
            .temperature = setting(advice, "temperature", 1),
            .top_k = top_k > 0 && top_k < (float)spec->vocabulary ? (int32_t)top_k : 0,
            .top_p = setting(advice, "top_p", 0),
            .min_p = setting(advice, "min_p", 0)};
    spec->sampling.repetition_penalty = setting(advice, "repetition_penalty", 0);
    const dcd_code code = add_end_tokens(tokens, spec, error);
    json_decref(generation);
    return code;
}

void describe_model(checkpoint *files, config *text, const dcd_add_options *options,
                    dcd_model_spec *spec) {
    dcd_error *error = text->error;
    spec->vocabulary = (int32_t)config_size(text, "vocab_size", NEEDED);
    spec->context = (int32_t)config_size(text, "max_position_embeddings", NEEDED);
    spec->pool_tokens = options->pool_tokens;
    spec->pool_sequences = options->pool_sequences;
    if (error->code != DCD_OK) return;
    if (options->context < 0 || options->context > spec->context) {
        error_format(error, DCD_BAD_ARGUMENT,
                     "context: got %d, needs at most the config's max_position_embeddings, %d",
                     options->context, spec->context);
        return;
    }
    if (options->context) spec->context = options->context;
    if (name_model(files, options->name, spec, error) == DCD_OK)
        read_generation(files, text->object, spec, error);
}
