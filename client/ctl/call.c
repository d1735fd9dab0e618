/* decodectl call: one op, from a safetensors file to another. Each tensor gets a buffer and is
 * streamed in and out, so its size does not matter. */
#include "client/checkpoint/safetensors.h"
#include "client/ctl/command.h"
#include "proto/layout.h"
#include "proto/ops/ops.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { CHUNK_BYTES = 8 << 20, OP = 0, IN, OUT, FIRST_SETTING };

typedef struct job {
    dcd_client *client;
    dcd_call *call;
    op_id op;
    bool published[OP_MAX_TENSORS];
    dcd_tensor tensors[OP_MAX_TENSORS]; /* no buffer where the call has none of ours */
    char *chunk;
} job;

static size_t next_chunk(uint64_t done, uint64_t size) {
    return size - done < CHUNK_BYTES ? size - done : CHUNK_BYTES;
}

static dcd_code apply_metadata(job *work, const safetensors *in, dcd_error *error) {
    const op_info *op = &op_table[work->op];
    for (int i = 0; i < op->option_count; i++) {
        const char *name = op->options[i].name;
        const char *text = json_string_value(json_object_get(in->metadata, name));
        if (text) dcd_set_text(work->call, name, text);
    }
    return dcd_call_error(work->call, error);
}

static dcd_code apply_setting(job *work, const char *setting, dcd_error *error) {
    const char *equals = strchr(setting, '=');
    if (!equals) return fail(error, DCD_BAD_ARGUMENT, "got '%s', needs NAME=VALUE", setting);
    const size_t length = (size_t)(equals - setting);
    const op_info *op = &op_table[work->op];
    int index;
    if (equals[1] == '@') {
        TRY(op_find_tensor(work->op, setting, length, &index, error));
        dcd_set_published(work->call, op->tensors[index].name, equals + 2);
        work->published[index] = true;
    } else if (op_find_tensor(work->op, setting, length, &index, NULL) == DCD_OK) {
        return fail(error, DCD_BAD_ARGUMENT, "%s is a tensor: put it in the file, or give %s=@NAME",
                    op->tensors[index].name, op->tensors[index].name);
    } else {
        TRY(op_find_option(work->op, setting, length, &index, error));
        dcd_set_text(work->call, op->options[index].name, equals + 1);
    }
    return dcd_call_error(work->call, error);
}

static dcd_code add_tensor(job *work, int index, dcd_layout layout, dcd_error *error) {
    dcd_tensor *tensor = &work->tensors[index];
    const uint64_t size = (uint64_t)layout_bytes(&layout);
    tensor->layout = layout;
    TRY(dcd_alloc(work->client, DCD_MEMORY_DEVICE, size ? size : 1, &tensor->buffer, error));
    dcd_set_tensor(work->call, op_table[work->op].tensors[index].name, tensor);
    return dcd_call_error(work->call, error);
}

static bool holds_indices(const char *argument) {
    static const char *const endings[] = {"indptr", "indices", "lens",   "table",
                                          "slots",  "_ids",    "tokens", "_rows"};
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (ends_with(argument, endings[i])) return true;
    return false;
}

static dcd_code narrow_indices(const char *name, uint64_t first, char *values, size_t count,
                               dcd_error *error) {
    for (size_t i = 0; i < count; i++) {
        int64_t wide;
        memcpy(&wide, values + i * sizeof wide, sizeof wide);
        if (wide < INT32_MIN || wide > INT32_MAX)
            return fail(error, DCD_BAD_ARGUMENT,
                        "%s: entry %" PRIu64 " is %" PRId64 ", which does not fit an int32", name,
                        first + i, wide);
        const int32_t narrow = (int32_t)wide;
        memcpy(values + i * sizeof narrow, &narrow, sizeof narrow);
    }
    return DCD_OK;
}

static dcd_code upload(job *work, const stored_tensor *stored, dcd_error *error) {
    int index;
    TRY(op_find_tensor(work->op, stored->name, strlen(stored->name), &index, error));
    if (work->published[index]) return DCD_OK;
    dcd_layout layout = stored->layout;
    const bool narrows = layout.dtype == DCD_I64 && holds_indices(stored->name);
    const size_t shrink = narrows ? sizeof(int64_t) / sizeof(int32_t) : 1;
    if (narrows) layout.dtype = DCD_I32;
    TRY(add_tensor(work, index, layout, error));
    for (uint64_t done = 0; done < stored->size; done += CHUNK_BYTES) {
        const size_t size = next_chunk(done, stored->size);
        TRY(safetensors_read(stored, done, work->chunk, size, error));
        if (narrows)
            TRY(narrow_indices(stored->name, done / sizeof(int64_t), work->chunk,
                               size / sizeof(int64_t), error));
        TRY(dcd_write(work->client, work->tensors[index].buffer, done / shrink, work->chunk,
                      size / shrink, error));
    }
    return DCD_OK;
}

static dcd_code build(job *work, const invocation *given, const safetensors *in, dcd_error *error) {
    TRY(apply_metadata(work, in, error));
    for (int i = FIRST_SETTING; i < given->count; i++)
        TRY(apply_setting(work, given->arguments[i], error));
    for (size_t i = 0; i < in->count; i++) TRY(upload(work, &in->tensors[i], error));

    const op_info *op = &op_table[work->op];
    for (int i = 0; i < op->tensor_count; i++) {
        if (op->tensors[i].role != DCD_OUTPUT || work->tensors[i].buffer || work->published[i])
            continue;
        dcd_layout layout;
        TRY(dcd_output_layout(work->client, work->call, op->tensors[i].name, &layout, error));
        TRY(add_tensor(work, i, layout, error));
    }
    return DCD_OK;
}

static dcd_code download(job *work, const dcd_tensor *tensor, FILE *out, dcd_error *error) {
    const uint64_t total = (uint64_t)layout_bytes(&tensor->layout);
    for (uint64_t done = 0; done < total; done += CHUNK_BYTES) {
        const size_t size = next_chunk(done, total);
        TRY(dcd_read(work->client, tensor->buffer, done, work->chunk, size, error));
        if (fwrite(work->chunk, 1, size, out) != size) return fail_errno(error, "cannot write");
    }
    return DCD_OK;
}

/* The widest dtype first, which leaves every tensor aligned in the file. */
static dcd_code write_results(job *work, FILE *out, dcd_error *error) {
    const op_info *op = &op_table[work->op];
    stored_tensor entries[OP_MAX_TENSORS];
    const dcd_tensor *results[OP_MAX_TENSORS];
    size_t count = 0;
    for (size_t width = sizeof(int64_t); width > 0; width /= 2) {
        for (int i = 0; i < op->tensor_count; i++) {
            const dcd_tensor *tensor = &work->tensors[i];
            if (op->tensors[i].role == DCD_INPUT || dcd_dtype_size(tensor->layout.dtype) != width)
                continue;
            entries[count] =
                (stored_tensor){.name = (char *)op->tensors[i].name, .layout = tensor->layout};
            results[count++] = tensor;
        }
    }
    TRY(safetensors_write_header(out, entries, count, error));
    for (size_t i = 0; i < count; i++) TRY(download(work, results[i], out, error));
    return DCD_OK;
}

static dcd_code write_and_close(job *work, FILE *out, dcd_error *error) {
    if (!out) return fail_errno(error, "cannot open it");
    const dcd_code code = write_results(work, out, error);
    return fclose(out) != 0 && code == DCD_OK ? fail_errno(error, "cannot write") : code;
}

/* A regular file is replaced only by a complete one, since it may be the input. */
static dcd_code save(job *work, const char *path, dcd_error *error) {
    struct stat status;
    dcd_code code;
    if (lstat(path, &status) == 0 && !S_ISREG(status.st_mode)) {
        code = write_and_close(work, fopen(path, "we"), error);
    } else {
        char *partial = format_text("%s.%d.partial", path, getpid());
        code = write_and_close(work, fopen(partial, "wxe"), error);
        if (code == DCD_OK && rename(partial, path) != 0) code = fail_errno(error, "cannot rename");
        if (code != DCD_OK) unlink(partial);
        free(partial);
    }
    if (code != DCD_OK) error_prefix(error, "%s", path);
    return code;
}

static dcd_code execute_and_save(job *work, const char *path, dcd_error *error) {
    const dcd_code code = dcd_execute(work->client, work->call, error);
    if (code == DCD_OK || code == DCD_BAD_INDEX) TRY(save(work, path, error));
    return code;
}

static dcd_code run_call(const invocation *given, dcd_client *client, dcd_error *error) {
    const char *op = given->arguments[OP];
    job work = {.client = client};
    TRY(op_find(op, strlen(op), &work.op, error));
    work.call = dcd_call_new(op);
    work.chunk = allocate(CHUNK_BYTES, 1);
    safetensors in;
    dcd_code code = safetensors_open(given->arguments[IN], &in, error);
    if (code == DCD_OK) code = build(&work, given, &in, error);
    if (code == DCD_OK) code = execute_and_save(&work, given->arguments[OUT], error);
    safetensors_close(&in);
    free(work.chunk);
    dcd_call_free(work.call);
    return code;
}

static void print_option(const dcd_option_info *option) {
    int width = printf("    %s=", option->name);
    if (option->kind == DCD_OPTION_CHOICE)
        for (int i = 0; option->choices[i]; i++)
            width += printf("%s%s", i ? "|" : "", option->choices[i]);
    else if (option->kind == DCD_OPTION_BOOL)
        width += printf("%s", option->initial ? "true" : "false");
    else if (isnan(option->initial))
        width += printf("NUMBER");
    else
        width += printf("%g", option->initial);
    printf("%*s%s%s\n", 32 - width, "", option->help, option->required ? " (required)" : "");
}

static void print_ops(void) {
    static const char *const roles[] = {
        [DCD_INPUT] = "", [DCD_OUTPUT] = "output: ", [DCD_UPDATED] = "updated: "};
    for (const op_info *op = op_table; op < op_table + OP_COUNT; op++) {
        printf("\n  %s: %s\n", op->name, op->help);
        for (const dcd_tensor_info *tensor = op->tensors; tensor < op->tensors + op->tensor_count;
             tensor++)
            printf("    %-28s%s%s%s\n", tensor->name, roles[tensor->role], tensor->help,
                   tensor->optional ? " (optional)" : "");
        for (int i = 0; i < op->option_count; i++) print_option(&op->options[i]);
    }
}

const command call_command = {
    .name = "call",
    .usage = "OP IN.safetensors OUT.safetensors [NAME=VALUE...]",
    .summary = "Run one op on the tensors of a file",
    .details =
        "Tensors come from IN by their names, and options from its __metadata__ and then from\n"
        "NAME=VALUE. TENSOR=@NAME uses a published tensor or layer. OUT gets every output and\n"
        "every tensor that the op updates, also after bad_index. The ops are:",
    .least = FIRST_SETTING,
    .most = ANY_NUMBER,
    .print_more_help = print_ops,
    .run_connected = run_call,
};
