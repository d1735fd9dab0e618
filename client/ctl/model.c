/* decodectl model add, ls and rm. */
#include "client/ctl/command.h"
#include "client/ctl/progress.h"

#include <inttypes.h>
#include <string.h>

enum { NAME, RANDOM, CACHE, CONTEXT, POOL_TOKENS, POOL_SEQUENCES, IF_ABSENT, JSON };

static dcd_code read_options(const invocation *given, dcd_add_options *options, dcd_error *error) {
    const char *cache = given->flags[CACHE] ? given->flags[CACHE] : "bf16";
    if (strcmp(cache, "bf16") != 0 && strcmp(cache, "fp8") != 0)
        return fail(error, DCD_BAD_ARGUMENT, "--cache: got '%s', needs bf16 or fp8", cache);
    int64_t context = 0, sequences = 0;
    TRY(read_whole("context", given->flags[CONTEXT], 1, INT32_MAX, &context, error));
    TRY(read_whole("pool-tokens", given->flags[POOL_TOKENS], 1, INT32_MAX, &options->pool_tokens,
                   error));
    TRY(read_whole("pool-sequences", given->flags[POOL_SEQUENCES], 1, INT32_MAX, &sequences,
                   error));
    options->name = given->flags[NAME];
    options->flags = (given->flags[RANDOM] ? DCD_ADD_RANDOM : 0) |
                     (strcmp(cache, "fp8") == 0 ? DCD_ADD_FP8_CACHE : 0);
    options->context = (int32_t)context;
    options->pool_sequences = (int32_t)sequences;
    return DCD_OK;
}

static int print_added(const dcd_model_entry *entry, void *seconds) {
    const dcd_model_spec *spec = entry->spec;
    fputs("Added '", stdout);
    print_safely(stdout, spec->name);
    printf("' in %.1f s: %s of weights, and a pool of %s for %" PRId64 " tokens of %d sequences.\n",
           *(double *)seconds, size_to_text(entry->weight_bytes).text,
           size_to_text(entry->pool_bytes).text, spec->pool_tokens, spec->pool_sequences);
    return 0;
}

static dcd_code add_model(const invocation *given, dcd_client *client, dcd_error *error) {
    char name[DCD_MAX_MODEL_NAME + 1] = "";
    progress_bar bar;
    dcd_add_options options = DCD_ADD_OPTIONS(.observer = progress_start(&bar), .added_name = name);
    TRY(read_options(given, &options, error));
    const dcd_code code = dcd_model_add(client, given->arguments[1], &options, error);
    double seconds = progress_end(&bar);
    if (code == DCD_EXISTS && given->flags[IF_ABSENT]) return DCD_OK;
    TRY(code);
    return dcd_model_list(client, name, print_added, &seconds, error);
}

static int print_row(const dcd_model_entry *entry, void *rows) {
    const dcd_model_spec *spec = entry->spec;
    if (++*(int *)rows == 1)
        puts("   WEIGHTS       POOL  POOL TOKENS  SEQUENCES  CONTEXT  NAME (FAMILY)");
    printf("%10s %10s %12" PRId64 " %10d %8d  ", size_to_text(entry->weight_bytes).text,
           size_to_text(entry->pool_bytes).text, spec->pool_tokens, spec->pool_sequences,
           spec->context);
    print_safely(stdout, spec->name);
    fputs(" (", stdout);
    print_safely(stdout, spec->family[0] ? spec->family : "custom");
    return puts(")") == EOF;
}

static int append_object(const dcd_model_entry *entry, void *list) {
    const dcd_model_spec *spec = entry->spec;
    json_t *end_tokens = json_array();
    for (int i = 0; i < spec->end_token_count; i++)
        json_array_append_new(end_tokens, json_integer(spec->end_tokens[i]));
    return json_array_append_new(
        list, json_pack("{ss ss so? si si so sI sI sI si sI}", "name", spec->name, "family",
                        spec->family, "source", json_string(spec->source), "vocabulary",
                        spec->vocabulary, "context", spec->context, "end_tokens", end_tokens,
                        "weight_bytes", (json_int_t)entry->weight_bytes, "pool_bytes",
                        (json_int_t)entry->pool_bytes, "pool_tokens", (json_int_t)spec->pool_tokens,
                        "pool_sequences", spec->pool_sequences, "uid", (json_int_t)entry->uid));
}

static dcd_code list_models(const invocation *given, dcd_client *client, dcd_error *error) {
    if (!given->flags[JSON]) return dcd_model_list(client, NULL, print_row, &(int){0}, error);
    json_t *list = json_array();
    const dcd_code code = dcd_model_list(client, NULL, append_object, list, error);
    if (code == DCD_OK && json_dumpf(list, stdout, JSON_INDENT(1)) == 0) putchar('\n');
    json_decref(list);
    return code;
}

static dcd_code run_model(const invocation *given, dcd_client *client, dcd_error *error) {
    const char *verb = given->arguments[0];
    if (strcmp(verb, "add") == 0 && given->count == 2) return add_model(given, client, error);
    if (strcmp(verb, "ls") == 0 && given->count == 1) return list_models(given, client, error);
    if (strcmp(verb, "rm") == 0 && given->count == 2)
        return dcd_model_remove(client, given->arguments[1], error);
    return fail(error, DCD_BAD_ARGUMENT, "usage: decodectl model %s", model_command.usage);
}

const command model_command = {
    .name = "model",
    .usage = "add FOLDER | ls | rm NAME",
    .summary = "Add, list or remove whole models",
    .details =
        "'add' reads a folder as transformers saves it, in this process, and gives the model\n"
        "to the daemon for every client. Whatever in it is not understood refuses the model,\n"
        "by name. All flags but --json are for 'add'.",
    .least = 1,
    .most = 2,
    .flags = {[NAME] = {"name", "NAME", "what clients call it; default the folder's name"},
              [RANDOM] = {"random", NULL, "read only config.json, and draw the weights"},
              [CACHE] = {"cache", "TYPE", "of attention's caches: bf16, the default, or fp8"},
              [CONTEXT] = {"context", "TOKENS", "the longest sequence; default the config's"},
              [POOL_TOKENS] = {"pool-tokens", "N",
                               "cached tokens of all sequences; default by free memory"},
              [POOL_SEQUENCES] = {"pool-sequences", "N", "sequences in the pool at once; likewise"},
              [IF_ABSENT] = {"if-absent", NULL, "do nothing if a model has that name"},
              [JSON] = {"json", NULL, "with 'ls', print a JSON list"}},
    .run_connected = run_model,
};
