#include "client/checkpoint/files.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/stat.h>

#define FILE_SUFFIX ".safetensors"
#define INDEX_SUFFIX FILE_SUFFIX ".index.json"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"
#define refuse(...) fail(error, DCD_BAD_ARGUMENT, __VA_ARGS__)

static const char *path_of(checkpoint *opened, const char *name) {
    return arena_text(&opened->memory, "%s/%s", opened->folder, name);
}

/* A link that leads nowhere counts, so that opening it tells what is wrong. */
static bool has_file(checkpoint *opened, const char *name) {
    struct stat status;
    return lstat(path_of(opened, name), &status) == 0;
}

/* Python writes infinity as a bare word, which JSON lacks. Mamba's configs have one. */
static void spell_infinities(char *text) {
    static const char word[] = "Infinity", number[sizeof word] = "1.79e308";
    bool quoted = false;
    for (char *at = text; *at; at++) {
        if (*at == '\\' && at[1])
            at++;
        else if (*at == '"')
            quoted = !quoted;
        else if (!quoted && *at == *word && has_prefix(at, word))
            memcpy(at, number, sizeof word - 1);
    }
}

dcd_code checkpoint_parse_json(char *text, const char *source, json_t **object, dcd_error *error) {
    if (has_prefix(text, BYTE_ORDER_MARK)) text += strlen(BYTE_ORDER_MARK);
    if (has_prefix(text, LFS_POINTER)) return refuse("%s: " LFS_ADVICE, source);
    spell_infinities(text);
    json_error_t flaw;
    json_t *read = json_loads(text, JSON_REJECT_DUPLICATES, &flaw);
    if (!read) return refuse("%s is not JSON in UTF-8: line %d: %s", source, flaw.line, flaw.text);
    *object = json_is_object(read) ? json_incref(read) : NULL;
    json_decref(read);
    return *object ? DCD_OK : refuse("%s is not a JSON object", source);
}

dcd_code checkpoint_read_json(checkpoint *opened, const char *name, json_t **object,
                              dcd_error *error) {
    *object = NULL;
    if (!has_file(opened, name)) return arena_check(&opened->memory, error);
    const char *path = path_of(opened, name);
    FILE *file = fopen(path, "re");
    if (!file) return fail_errno(error, "cannot open %s", path);
    char *text = NULL;
    size_t room = 0;
    const dcd_code code = getdelim(&text, &room, '\0', file) >= 0
                              ? checkpoint_parse_json(text, path, object, error)
                          : feof(file) ? refuse("%s is empty", path)
                                       : fail_errno(error, "cannot read %s", path);
    free(text);
    fclose(file);
    return code;
}

/* ---- The table of tensors ---- */

static int by_name(const void *left, const void *right) {
    return strcmp(((const stored_tensor *)left)->name, ((const stored_tensor *)right)->name);
}

void checkpoint_sort(checkpoint *opened) {
    qsort(opened->tensors, opened->count, sizeof *opened->tensors, by_name);
}

size_t checkpoint_seek(const checkpoint *opened, const char *name) {
    size_t low = 0, high = opened->count;
    while (low < high) {
        const size_t middle = low + (high - low) / 2;
        if (strcmp(opened->tensors[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const stored_tensor *checkpoint_find(const checkpoint *opened, const char *name) {
    const size_t at = checkpoint_seek(opened, name);
    const bool found = at < opened->count && strcmp(opened->tensors[at].name, name) == 0;
    return found ? &opened->tensors[at] : NULL;
}

static const char *file_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* A name that several shards hold keeps the copy that the index means, and a flaw. */
static void merge_copies(checkpoint *opened) {
    size_t kept = 0;
    for (size_t i = 0; i < opened->count; i++) {
        const stored_tensor *next = &opened->tensors[i];
        stored_tensor *last = kept ? &opened->tensors[kept - 1] : NULL;
        if (!last || strcmp(last->name, next->name) != 0) {
            opened->tensors[kept++] = *next;
            continue;
        }
        const char *flaw = last->flaw ? last->flaw : next->flaw;
        if (next->file) *last = *next;
        last->flaw = flaw;
    }
    opened->count = kept;
}

/* `weight_map` is the index's, or NULL. `opened_files` has the open files' names as its keys. */
static dcd_code list_tensors(checkpoint *opened, json_t *weight_map, const json_t *opened_files,
                             dcd_error *error) {
    arena *memory = &opened->memory;
    size_t most = opened_files ? json_object_size(weight_map) : 0;
    for (size_t i = 0; i < opened->file_count; i++) most += opened->files[i].count;
    ALLOCATE(memory, opened->tensors, most);
    for (const safetensors *file = opened->files; file < opened->files + opened->file_count; file++)
        for (size_t i = 0; i < file->count; i++) {
            stored_tensor *tensor = &opened->tensors[opened->count++];
            *tensor = file->tensors[i];
            const char *listed = json_string_value(json_object_get(weight_map, tensor->name));
            if (!weight_map || (listed && strcmp(listed, file_name(file->path)) == 0)) continue;
            tensor->file = NULL;
            tensor->flaw = arena_text(memory, "is in %s, but the index gives it to %s",
                                      file_name(file->path), listed ? listed : "no shard");
        }
    const char *name;
    json_t *shard;
    json_object_foreach (weight_map, name, shard) {
        if (json_object_get(opened_files, json_string_value(shard))) continue;
        opened->tensors[opened->count++] = (stored_tensor){
            .name = arena_text(memory, "%s", name),
            .flaw = arena_text(memory, "is in another shard, %s: load the whole folder",
                               json_string_value(shard))};
    }
    checkpoint_sort(opened);
    merge_copies(opened);
    json_object_foreach (weight_map, name, shard) {
        const stored_tensor *tensor = checkpoint_find(opened, name);
        if (json_object_get(opened_files, json_string_value(shard)) && !(tensor && tensor->file))
            return refuse("the index puts '%.200s' in %.200s, which does not hold it", name,
                          json_string_value(shard));
    }
    return arena_check(memory, error);
}

/* ---- Files and indexes ---- */

/* Opens the files that are the keys of `names`. */
static dcd_code open_files(checkpoint *opened, json_t *names, json_t *weight_map,
                           dcd_error *error) {
    ALLOCATE(&opened->memory, opened->files, json_object_size(names));
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at)) {
        safetensors *file = &opened->files[opened->file_count++];
        TRY(safetensors_open(path_of(opened, json_object_iter_key(at)), file, error));
        quantization_read_metadata(&opened->quantization, file->metadata);
    }
    return list_tensors(opened, weight_map, names, error);
}

static dcd_code open_one(checkpoint *opened, const char *name, json_t *weight_map,
                         dcd_error *error) {
    json_t *names = json_object();
    const dcd_code code = json_object_set_new_nocheck(names, name, json_true()) == 0
                              ? open_files(opened, names, weight_map, error)
                              : fail(error, DCD_OUT_OF_MEMORY, "no host memory");
    json_decref(names);
    return code;
}

/* Sets `shards` to the file names that the index uses, as the keys of an object. */
static dcd_code list_shards(json_t *weight_map, json_t *shards, dcd_error *error) {
    if (json_object_size(weight_map) == 0) return refuse("the index has no weight_map");
    const char *name;
    json_t *value;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/'))
            return refuse("the index must give '%.200s' the name of a file in its own folder",
                          name);
        if (json_object_set_new(shards, shard, json_true()) != 0)
            return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the index");
    }
    return DCD_OK;
}

/* Opens every shard of the index, or the one that `only` names. Answers DCD_NOT_FOUND, and opens
 * nothing, if the index does not know that one. */
static dcd_code open_index(checkpoint *opened, const char *name, const char *only,
                           dcd_error *error) {
    json_t *index = NULL;
    TRY(checkpoint_read_json(opened, name, &index, error));
    json_t *shards = json_object(), *weight_map = json_object_get(index, "weight_map");
    dcd_code code = list_shards(weight_map, shards, error);
    if (code == DCD_OK && !only) code = open_files(opened, shards, weight_map, error);
    if (code == DCD_OK && only)
        code = json_object_get(shards, only) ? open_one(opened, only, weight_map, error)
                                             : DCD_NOT_FOUND;
    json_decref(shards);
    json_decref(index);
    return code;
}

/* Counts the folder's files with this suffix, and gives the name of one. */
static int find_by_suffix(checkpoint *opened, const char *suffix, const char **found) {
    DIR *folder = opendir(opened->folder);
    if (!folder) return 0;
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.' && has_suffix(entry->d_name, suffix) && count++ == 0)
            *found = arena_text(&opened->memory, "%s", entry->d_name);
    closedir(folder);
    return count;
}

/* Named as "model-00001-of-00002.safetensors" is. */
static bool is_one_shard_of_several(const char *name) {
    const char *total = strstr(name, "-of-");
    return total && fnmatch("*[0-9]-of-[0-9]*", name, 0) == 0 && strtol(total + 4, NULL, 10) > 1;
}

/* The rest of a shard's layers may lie in other shards, which only their index can tell. */
static dcd_code open_file(checkpoint *opened, const char *name, dcd_error *error) {
    if (has_file(opened, "adapter_config.json"))
        quantization_doubt_all(&opened->quantization,
                               "adapter_config.json adds an adapter, which decoded does not "
                               "apply: merge it into the weights");
    if (has_suffix(name, ".json")) return open_index(opened, name, NULL, error);
    const char *index = "model" INDEX_SUFFIX;
    const bool shard = is_one_shard_of_several(name);
    if (strcmp(name, "model" FILE_SUFFIX) != 0 &&
        (has_file(opened, index) || (shard && find_by_suffix(opened, INDEX_SUFFIX, &index) == 1))) {
        const dcd_code code = open_index(opened, index, name, error);
        if (code != DCD_NOT_FOUND) return code;
    }
    if (shard)
        quantization_doubt_all(&opened->quantization,
                               "%s is one shard of several, and no index says what the others hold",
                               name);
    return open_one(opened, name, NULL, error);
}

/* In transformers' order. After that, a folder's only index or only file will do. */
static dcd_code choose_file(checkpoint *opened, const char **name, dcd_error *error) {
    const char *folder = opened->folder;
    *name = json_string_value(json_object_get(opened->config, "transformers_weights"));
    if (*name)
        return !strchr(*name, '/') && has_file(opened, *name)
                   ? DCD_OK
                   : refuse("config.json gives '%.100s' as transformers_weights, and %s has no "
                            "such file",
                            *name, folder);
    *name = has_file(opened, "model" FILE_SUFFIX) ? "model" FILE_SUFFIX : "model" INDEX_SUFFIX;
    if (has_file(opened, *name)) return DCD_OK;
    const char *pickled = "pytorch_model.bin";
    if (!has_file(opened, pickled)) pickled = "pytorch_model.bin.index.json";
    if (has_file(opened, pickled))
        return refuse("transformers would load %s from %s, and decoded reads only safetensors. "
                      "Convert it, or give a safetensors file as transformers_weights in "
                      "config.json",
                      pickled, folder);
    const int indexes = find_by_suffix(opened, INDEX_SUFFIX, name);
    if (indexes > 1) return refuse("%s has %d indexes; name one of them", folder, indexes);
    const int files = indexes ? 0 : find_by_suffix(opened, FILE_SUFFIX, name);
    if (indexes == 0 && files != 1)
        return refuse("%s has no *" INDEX_SUFFIX ", and %d *" FILE_SUFFIX " files", folder, files);
    if (indexes == 0 && is_one_shard_of_several(*name))
        return refuse("%s has only %s, one shard of several, and no *" INDEX_SUFFIX, folder, *name);
    return DCD_OK;
}

static dcd_code read_configs(checkpoint *opened, dcd_error *error) {
    json_t *modelopt = NULL;
    TRY(checkpoint_read_json(opened, "config.json", &opened->config, error));
    TRY(checkpoint_read_json(opened, "hf_quant_config.json", &modelopt, error));
    const dcd_code code = quantization_read(&opened->quantization, opened->config, modelopt, error);
    json_decref(modelopt);
    return code;
}

dcd_code checkpoint_open_config(const char *folder, checkpoint *opened, dcd_error *error) {
    *opened = (checkpoint){0};
    DIR *listing = opendir(folder);
    if (!listing) return fail_errno(error, "cannot open %s", folder);
    closedir(listing);
    opened->folder = arena_text(&opened->memory, "%s", folder);
    return read_configs(opened, error);
}

dcd_code checkpoint_open_tensors(checkpoint *opened, dcd_error *error) {
    const char *name = NULL;
    TRY(choose_file(opened, &name, error));
    return open_file(opened, name, error);
}

dcd_code checkpoint_open(const char *path, checkpoint *opened, dcd_error *error) {
    *opened = (checkpoint){0};
    struct stat status;
    if (stat(path, &status) != 0) return fail_errno(error, "cannot open %s", path);
    const char *name = file_name(path);
    if (S_ISDIR(status.st_mode)) {
        TRY(checkpoint_open_config(path, opened, error));
        return checkpoint_open_tensors(opened, error);
    }
    opened->folder =
        name == path ? "." : arena_text(&opened->memory, "%.*s", (int)(name - 1 - path), path);
    dcd_error flaw;
    if (read_configs(opened, &flaw) != DCD_OK) /* the tensors themselves are still good */
        quantization_doubt_all(&opened->quantization, "%s", flaw.message);
    return open_file(opened, name, error);
}

void checkpoint_close(checkpoint *opened) {
    for (size_t i = 0; i < opened->file_count; i++) safetensors_close(&opened->files[i]);
    quantization_free(&opened->quantization);
    json_decref(opened->config);
    arena_free(&opened->memory);
}
