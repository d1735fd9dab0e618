#include "client/ctl/checkpoint.h"

#include "client/ctl/command.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define FILE_SUFFIX ".safetensors"
#define INDEX_SUFFIX FILE_SUFFIX ".index.json"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

/* Sets `shards` to the file names that the index uses, as the keys of an object. */
static dcd_code list_shards(json_t *weight_map, json_t *shards, dcd_error *error) {
    if (json_object_size(weight_map) == 0)
        return fail(error, DCD_BAD_ARGUMENT, "the index has no weight_map");
    const char *name;
    json_t *value;
    json_object_foreach (weight_map, name, value) {
        const char *shard = json_string_value(value);
        if (!shard || strchr(shard, '/'))
            return fail(error, DCD_BAD_ARGUMENT,
                        "the index must give '%.200s' the name of a file in its own folder", name);
        if (json_object_set_new(shards, shard, json_true()) != 0)
            return fail(error, DCD_OUT_OF_MEMORY, "no host memory for the index");
    }
    return DCD_OK;
}

/* Takes the shard's tensors out of `weight_map`. */
static dcd_code open_shard(const char *index_path, const char *shard, json_t *weight_map,
                           safetensors *file, dcd_error *error) {
    const char *slash = strrchr(index_path, '/');
    char *path =
        format_text("%.*s%s", slash ? (int)(slash + 1 - index_path) : 0, index_path, shard);
    const dcd_code code = safetensors_open(path, file, error);
    free(path);
    for (size_t i = 0; code == DCD_OK && i < file->count; i++) {
        const char *name = file->tensors[i].name;
        const char *listed = json_string_value(json_object_get(weight_map, name));
        if (listed && strcmp(listed, shard) == 0) json_object_del(weight_map, name);
    }
    return code;
}

static dcd_code open_shards(const char *path, json_t *weight_map, json_t *shards,
                            checkpoint *opened, dcd_error *error) {
    TRY(list_shards(weight_map, shards, error));
    opened->files = allocate(json_object_size(shards), sizeof *opened->files);
    for (void *at = json_object_iter(shards); at; at = json_object_iter_next(shards, at))
        TRY(open_shard(path, json_object_iter_key(at), weight_map, &opened->files[opened->count++],
                       error));
    void *missing = json_object_iter(weight_map);
    if (!missing) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT,
                "the index puts '%.200s' in %.200s, which does not hold it",
                json_object_iter_key(missing), json_string_value(json_object_iter_value(missing)));
}

/* Editors on Windows put a byte order mark before the JSON. */
static dcd_code read_index(const char *path, json_t **index, dcd_error *error) {
    FILE *file = fopen(path, "re");
    if (!file) return fail_errno(error, "cannot open %s", path);
    char start[sizeof BYTE_ORDER_MARK] = "";
    if (!fgets(start, sizeof start, file) || strcmp(start, BYTE_ORDER_MARK) != 0)
        fseek(file, 0, SEEK_SET);
    json_error_t flaw;
    *index = json_loadf(file, JSON_REJECT_DUPLICATES, &flaw);
    fclose(file);
    if (*index) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "%s is not JSON in UTF-8: line %d: %s", path, flaw.line,
                flaw.text);
}

static dcd_code open_index(const char *path, checkpoint *opened, dcd_error *error) {
    json_t *index = NULL;
    TRY(read_index(path, &index, error));
    json_t *shards = json_object();
    const dcd_code code =
        open_shards(path, json_object_get(index, "weight_map"), shards, opened, error);
    json_decref(shards);
    json_decref(index);
    return code;
}

static dcd_code open_file(const char *path, checkpoint *opened, dcd_error *error) {
    if (ends_with(path, ".json")) return open_index(path, opened, error);
    opened->files = allocate(1, sizeof *opened->files);
    opened->count = 1;
    return safetensors_open(path, opened->files, error);
}

/* Counts the folder's files with this suffix, and gives the path of one. */
static int find_by_suffix(DIR *folder, const char *path, const char *suffix, char **found) {
    int count = 0;
    rewinddir(folder);
    for (const struct dirent *entry = readdir(folder); entry; entry = readdir(folder))
        if (entry->d_name[0] != '.' && ends_with(entry->d_name, suffix) && count++ == 0)
            *found = format_text("%s/%s", path, entry->d_name);
    return count;
}

static dcd_code choose_file(const char *path, char **found, dcd_error *error) {
    DIR *folder = opendir(path);
    if (!folder) return fail_errno(error, "cannot open %s", path);
    const int indexes = find_by_suffix(folder, path, INDEX_SUFFIX, found);
    const int files = indexes ? 0 : find_by_suffix(folder, path, FILE_SUFFIX, found);
    closedir(folder);
    if (indexes > 1)
        return fail(error, DCD_BAD_ARGUMENT, "%s has %d indexes; name one of them", path, indexes);
    if (indexes == 0 && files != 1)
        return fail(error, DCD_BAD_ARGUMENT,
                    "%s has no *" INDEX_SUFFIX ", and %d *" FILE_SUFFIX " files", path, files);
    return DCD_OK;
}

dcd_code checkpoint_open(const char *path, checkpoint *opened, dcd_error *error) {
    *opened = (checkpoint){0};
    struct stat status;
    if (stat(path, &status) != 0) return fail_errno(error, "cannot open %s", path);
    if (!S_ISDIR(status.st_mode)) return open_file(path, opened, error);
    char *found = NULL;
    dcd_code code = choose_file(path, &found, error);
    if (code == DCD_OK && found) code = open_file(found, opened, error);
    free(found);
    return code;
}

void checkpoint_close(checkpoint *opened) {
    for (size_t i = 0; i < opened->count; i++) safetensors_close(&opened->files[i]);
    free(opened->files);
}
