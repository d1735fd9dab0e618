#include "client/checkpoint/safetensors.h"

#include "proto/layout.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 };

#define METADATA_KEY "__metadata__"
#define refuse(...) fail(error, DCD_BAD_ARGUMENT, __VA_ARGS__)
#define fail_no_memory() fail(error, DCD_OUT_OF_MEMORY, "no host memory for a header")

static const char *const dtype_names[] = {[DCD_U8] = "U8",
                                          [DCD_I32] = "I32",
                                          [DCD_F32] = "F32",
                                          [DCD_F16] = "F16",
                                          [DCD_BF16] = "BF16",
                                          [DCD_E4M3] = "F8_E4M3",
                                          [DCD_E2M1] = "F4",
                                          [DCD_E8M0] = "F8_E8M0",
                                          [DCD_E5M2] = "F8_E5M2",
                                          [DCD_BOOL] = "BOOL",
                                          [DCD_I8] = "I8",
                                          [DCD_I16] = "I16",
                                          [DCD_U16] = "U16",
                                          [DCD_U32] = "U32",
                                          [DCD_I64] = "I64",
                                          [DCD_U64] = "U64",
                                          [DCD_F64] = "F64",
                                          [DCD_C64] = "C64",
                                          [DCD_E2M3] = "F6_E2M3",
                                          [DCD_E3M2] = "F6_E3M2",
                                          [DCD_E4M3FNUZ] = "F8_E4M3FNUZ",
                                          [DCD_E5M2FNUZ] = "F8_E5M2FNUZ"};

static dcd_code read_dtype(const json_t *entry, dcd_dtype *dtype, dcd_error *error) {
    const char *name = json_string_value(json_object_get(entry, "dtype"));
    if (!name) return refuse("it has no dtype");
    for (size_t i = DCD_NO_DTYPE + 1; i < COUNT_OF(dtype_names); i++) {
        *dtype = (dcd_dtype)i;
        if (strcmp(name, dtype_names[i]) == 0) return DCD_OK;
    }
    return refuse("its dtype, '%.40s', is not one that decoded knows", name);
}

static dcd_code read_numbers(const json_t *entry, const char *key, int least, int most,
                             int64_t *numbers, int *count, dcd_error *error) {
    const json_t *list = json_object_get(entry, key);
    const size_t size = json_array_size(list);
    if (!json_is_array(list) || size < (size_t)least || size > (size_t)most)
        return refuse("its %s must be a list of %s%d numbers", key, least < most ? "at most " : "",
                      most);
    for (*count = 0; *count < (int)size; ++*count) {
        const json_t *number = json_array_get(list, (size_t)*count);
        numbers[*count] = json_integer_value(number);
        if (!json_is_integer(number) || numbers[*count] < 0)
            return refuse("its %s must hold whole numbers that are not negative", key);
    }
    return DCD_OK;
}

/* 0 for a dtype of whole bytes. */
static int packed_bits(dcd_dtype dtype) {
    if (dtype == DCD_E2M1) return 4;
    return dtype == DCD_E2M3 || dtype == DCD_E3M2 ? 6 : 0;
}

/* Makes the last axis count bytes. A tensor whose rows end within a byte becomes one row. */
static dcd_code count_bytes(dcd_layout *layout, dcd_error *error) {
    const int64_t bits = packed_bits(layout->dtype), count = layout_count(layout);
    if (count * bits % 8) return refuse("its %" PRId64 " values do not fill whole bytes", count);
    if (layout->shape[layout->ndim - 1] * bits % 8) *layout = DCD_LAYOUT(layout->dtype, count);
    layout->shape[layout->ndim - 1] = layout->shape[layout->ndim - 1] * bits / 8;
    *layout = dcd_dense(layout->dtype, layout->ndim, layout->shape);
    return DCD_OK;
}

static dcd_code read_entry(const json_t *entry, uint64_t data_start, stored_tensor *tensor,
                           dcd_error *error) {
    dcd_dtype dtype = DCD_NO_DTYPE;
    int64_t shape[DCD_MAX_DIMS] = {0}, range[2] = {0};
    int ndim = 0, ends = 0;
    TRY(read_dtype(entry, &dtype, error));
    TRY(read_numbers(entry, "shape", 0, DCD_MAX_DIMS, shape, &ndim, error));
    TRY(read_numbers(entry, "data_offsets", 2, 2, range, &ends, error));
    tensor->layout = dcd_dense(dtype, ndim, shape);
    TRY(layout_check(&tensor->layout, error));
    if (packed_bits(dtype)) TRY(count_bytes(&tensor->layout, error));
    if (range[1] - range[0] != layout_bytes(&tensor->layout))
        return refuse("%s takes %" PRId64 " bytes, but its data_offsets span %" PRId64,
                      layout_to_text(&tensor->layout).text, layout_bytes(&tensor->layout),
                      range[1] - range[0]);
    tensor->offset = data_start + (uint64_t)range[0];
    tensor->size = (uint64_t)(range[1] - range[0]);
    return DCD_OK;
}

static dcd_code read_metadata(json_t *metadata, safetensors *file, dcd_error *error) {
    if (json_is_null(metadata)) return DCD_OK;
    if (!json_is_object(metadata)) return refuse(METADATA_KEY " is not an object");
    const char *key;
    json_t *value;
    json_object_foreach (metadata, key, value) {
        if (!json_is_string(value)) return refuse(METADATA_KEY ": '%.100s' is not a string", key);
    }
    file->metadata = json_incref(metadata);
    return DCD_OK;
}

static dcd_code read_entries(json_t *header, uint64_t data_start, safetensors *file,
                             dcd_error *error) {
    if (!json_is_object(header)) return refuse("the header is not a JSON object");
    file->tensors = calloc(json_object_size(header) + 1, sizeof *file->tensors);
    if (!file->tensors) return fail_no_memory();
    const char *name;
    json_t *entry;
    json_object_foreach (header, name, entry) {
        if (strcmp(name, METADATA_KEY) == 0) {
            TRY(read_metadata(entry, file, error));
            continue;
        }
        stored_tensor *tensor = &file->tensors[file->count++];
        tensor->file = file;
        tensor->name = strdup(name);
        if (!tensor->name) return fail_no_memory();
        const dcd_code code = read_entry(entry, data_start, tensor, error);
        if (code == DCD_OK) continue;
        error_prefix(error, "tensor '%.200s'", name);
        return code;
    }
    return DCD_OK;
}

static int by_position(const void *left, const void *right) {
    const stored_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

static dcd_code check_coverage(safetensors *file, uint64_t data_start, uint64_t file_size,
                               dcd_error *error) {
    if (file->count > 1) qsort(file->tensors, file->count, sizeof *file->tensors, by_position);
    uint64_t end = data_start;
    for (size_t i = 0; i < file->count; i++) {
        const stored_tensor *tensor = &file->tensors[i];
        if (tensor->offset < end)
            return refuse("tensors '%.150s' and '%.150s' overlap", tensor[-1].name, tensor->name);
        if (tensor->offset + tensor->size > file_size)
            return refuse("truncated: tensor '%.200s' ends at byte %" PRIu64
                          ", and the file has %" PRIu64,
                          tensor->name, tensor->offset + tensor->size, file_size);
        if (tensor->offset > end)
            return refuse("%" PRIu64 " bytes before tensor '%.200s' belong to no tensor",
                          tensor->offset - end, tensor->name);
        end += tensor->size;
    }
    if (end < file_size)
        return refuse("%" PRIu64 " bytes at the end belong to no tensor", file_size - end);
    return DCD_OK;
}

static dcd_code read_length(const char *bytes, size_t size, uint64_t file_size, size_t *data_start,
                            dcd_error *error) {
    uint64_t length;
    if (size < LENGTH_BYTES || file_size < LENGTH_BYTES)
        return refuse("truncated: %zu bytes cannot hold a header", size);
    if (memcmp(bytes, LFS_POINTER, LENGTH_BYTES) == 0) return refuse(LFS_ADVICE);
    memcpy(&length, bytes, sizeof length);
    length = le64toh(length);
    if (length > MAX_HEADER_BYTES)
        return refuse("not a safetensors file: its header would have %" PRIu64 " bytes", length);
    if (length > file_size - LENGTH_BYTES)
        return refuse("truncated: the header has %" PRIu64 " bytes, and the file %" PRIu64, length,
                      file_size);
    *data_start = LENGTH_BYTES + length;
    return DCD_OK;
}

static dcd_code parse(const char *bytes, size_t size, uint64_t file_size, safetensors *file,
                      dcd_error *error) {
    size_t data_start = 0;
    TRY(read_length(bytes, size, file_size, &data_start, error));
    if (data_start > size) return refuse("truncated: the header ends after byte %zu", size);
    json_error_t flaw;
    json_t *header =
        json_loadb(bytes + LENGTH_BYTES, data_start - LENGTH_BYTES, JSON_REJECT_DUPLICATES, &flaw);
    if (!header) return refuse("the header is not valid JSON: %s", flaw.text);
    const dcd_code code = read_entries(header, data_start, file, error);
    json_decref(header);
    return code == DCD_OK ? check_coverage(file, data_start, file_size, error) : code;
}

dcd_code safetensors_parse(const void *bytes, size_t size, uint64_t file_size, safetensors *file,
                           dcd_error *error) {
    *file = (safetensors){.fd = -1};
    return parse(bytes, size, file_size, file, error);
}

static dcd_code read_exactly(int fd, uint64_t offset, char *data, size_t size, dcd_error *error) {
    while (size > 0) {
        const ssize_t got = TEMP_FAILURE_RETRY(pread(fd, data, size, (off_t)offset));
        if (got < 0) return fail_errno(error, "cannot read");
        if (got == 0) return fail(error, DCD_IO, "truncated while it was being read");
        data += got;
        offset += (uint64_t)got;
        size -= (size_t)got;
    }
    return DCD_OK;
}

static dcd_code read_header(safetensors *file, dcd_error *error) {
    struct stat status;
    if (fstat(file->fd, &status) != 0) return fail_errno(error, "cannot examine it");
    if (!S_ISREG(status.st_mode)) return refuse("not a regular file");
    const uint64_t file_size = (uint64_t)status.st_size;
    char length[LENGTH_BYTES] = {0};
    size_t size = file_size < sizeof length ? file_size : sizeof length;
    TRY(read_exactly(file->fd, 0, length, size, error));
    TRY(read_length(length, size, file_size, &size, error));
    char *bytes = malloc(size);
    if (!bytes) return fail_no_memory();
    dcd_code code = read_exactly(file->fd, 0, bytes, size, error);
    if (code == DCD_OK) code = parse(bytes, size, file_size, file, error);
    free(bytes);
    return code;
}

dcd_code safetensors_open(const char *path, safetensors *file, dcd_error *error) {
    *file = (safetensors){.fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (file->fd < 0) return fail_errno(error, "cannot open %s", path);
    file->path = strdup(path);
    const dcd_code code = file->path ? read_header(file, error) : fail_no_memory();
    if (code != DCD_OK) error_prefix(error, "%s", path);
    return code;
}

void safetensors_close(safetensors *file) {
    for (size_t i = 0; i < file->count; i++) free(file->tensors[i].name);
    free(file->tensors);
    free(file->path);
    json_decref(file->metadata);
    if (file->fd >= 0) close(file->fd);
    *file = (safetensors){.fd = -1};
}

dcd_code safetensors_read(const stored_tensor *tensor, uint64_t start, void *data, size_t size,
                          dcd_error *error) {
    if (tensor->file->read)
        return tensor->file->read(tensor->offset, start, data, size, tensor->file->context) == 0
                   ? DCD_OK
                   : fail(error, DCD_IO, "cannot read '%.200s'", tensor->name);
    const dcd_code code = read_exactly(tensor->file->fd, tensor->offset + start, data, size, error);
    if (code != DCD_OK) error_prefix(error, "%s", tensor->file->path);
    return code;
}

static json_t *describe(const dcd_layout *layout, int64_t start) {
    json_t *shape = json_array();
    for (int axis = 0; axis < layout->ndim; axis++) {
        const int bits = axis == layout->ndim - 1 ? packed_bits(layout->dtype) : 0;
        const int64_t extent = bits ? layout->shape[axis] * 8 / bits : layout->shape[axis];
        if (json_array_append_new(shape, json_integer(extent)) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{ss so s[II]}", "dtype", dtype_names[layout->dtype], "shape", shape,
                     "data_offsets", (json_int_t)start, (json_int_t)start + layout_bytes(layout));
}

dcd_code safetensors_write_header(FILE *stream, const stored_tensor *tensors, size_t count,
                                  dcd_error *error) {
    json_t *header = json_object();
    int64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        json_object_set_new(header, tensors[i].name, describe(&tensors[i].layout, end));
        end += layout_bytes(&tensors[i].layout);
    }
    char *text = json_object_size(header) == count ? json_dumps(header, JSON_COMPACT) : NULL;
    json_decref(header);
    if (!text) return fail_no_memory();
    const size_t padded = round_up(strlen(text), LENGTH_BYTES);
    const uint64_t length = htole64(padded);
    const bool written = fwrite(&length, sizeof length, 1, stream) == 1 &&
                         fprintf(stream, "%-*s", (int)padded, text) >= 0;
    free(text);
    return written ? DCD_OK : fail_errno(error, "cannot write the header");
}
