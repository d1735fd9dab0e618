#include "proto/wire/wire_model.h"

#include "proto/ops/ops.h"

#include <inttypes.h>
#include <string.h>

const char *const end_names[] = {"none", "stop_token", "max_tokens", "context", NULL};

static const struct {
    const char *name;
    size_t at;
    float least, most; /* and 0 */
} real_settings[] = {
    {"temperature", offsetof(dcd_sampling, temperature), 0, SAMPLE_MAX_SETTING},
    {"top_p", offsetof(dcd_sampling, top_p), 0, 1},
    {"min_p", offsetof(dcd_sampling, min_p), 0, 1},
    {"presence_penalty", offsetof(dcd_sampling, presence_penalty), -SAMPLE_MAX_SETTING,
     SAMPLE_MAX_SETTING},
    {"frequency_penalty", offsetof(dcd_sampling, frequency_penalty), -SAMPLE_MAX_SETTING,
     SAMPLE_MAX_SETTING},
    {"repetition_penalty", offsetof(dcd_sampling, repetition_penalty), 1 / SAMPLE_MAX_SETTING,
     SAMPLE_MAX_SETTING},
};

dcd_layout pass_input_layout(const dcd_model_spec *spec, dcd_pass_input input) {
    switch (input) {
    case DCD_PASS_TOKEN_IDS:
    case DCD_PASS_POSITIONS:
    case DCD_PASS_CACHE_SLOTS:
        return DCD_LAYOUT(DCD_I32, DCD_TOKENS);
    case DCD_PASS_BLOCK_TABLE:
        return DCD_LAYOUT(DCD_I32, DCD_SEQUENCES,
                          ((int64_t)spec->context + spec->page_tokens - 1) / spec->page_tokens);
    case DCD_PASS_STARTS:
        return DCD_LAYOUT(DCD_I32, DCD_SEQUENCES_PLUS_1);
    default:
        return DCD_LAYOUT(DCD_I32, DCD_SEQUENCES);
    }
}

static dcd_code read_integer(const wire_value *found, const char *key, int64_t least, int64_t most,
                             int32_t *value, dcd_error *error) {
    const bool positive = found->type == MSGPACK_OBJECT_POSITIVE_INTEGER;
    if (!positive && found->type != MSGPACK_OBJECT_NEGATIVE_INTEGER)
        return fail(error, DCD_BAD_MESSAGE, "field '%s' needs an integer", key);
    const int64_t given = positive && found->via.u64 > INT64_MAX ? INT64_MAX : found->via.i64;
    if (given < least || given > most)
        return fail(error, DCD_BAD_ARGUMENT, "%s: got %" PRId64 ", needs %" PRId64 " to %" PRId64,
                    key, given, least, most);
    *value = (int32_t)given;
    return DCD_OK;
}

dcd_code wire_get_within(const wire_value *map, const char *key, wire_need need, int64_t least,
                         int64_t most, int32_t *value, dcd_error *error) {
    const wire_value *found = wire_find(map, key);
    if (found) return read_integer(found, key, least, most, value, error);
    return need == WIRE_OPTIONAL ? DCD_OK
                                 : fail(error, DCD_BAD_MESSAGE, "field '%s' is missing", key);
}

dcd_code wire_get_stop_tokens(const wire_value *map, const char *key, int32_t vocabulary,
                              int32_t *tokens, int32_t *count, dcd_error *error) {
    msgpack_object_array list = {0};
    if (!wire_find(map, key)) return DCD_OK;
    TRY(wire_get_list(map, key, WIRE_REQUIRED, &list, error));
    if (list.size > DCD_MAX_STOP_TOKENS)
        return fail(error, DCD_BAD_ARGUMENT, "%s: got %u, and the limit is %d", key, list.size,
                    DCD_MAX_STOP_TOKENS);
    for (uint32_t i = 0; i < list.size; i++)
        TRY(read_integer(&list.ptr[i], key, 0, vocabulary - 1, &tokens[i], error));
    *count = (int32_t)list.size;
    return DCD_OK;
}

void wire_put_token_list(wire_writer *writer, const char *key, const int32_t *tokens,
                         size_t count) {
    wire_open_list(writer, key);
    for (size_t i = 0; i < count; i++) wire_put_int(writer, NULL, tokens[i]);
    wire_close(writer);
}

static dcd_code read_real(const wire_value *found, const char *key, double *value,
                          dcd_error *error) {
    if (found->type == MSGPACK_OBJECT_FLOAT32 || found->type == MSGPACK_OBJECT_FLOAT64)
        *value = found->via.f64;
    else if (found->type == MSGPACK_OBJECT_POSITIVE_INTEGER)
        *value = (double)found->via.u64;
    else if (found->type == MSGPACK_OBJECT_NEGATIVE_INTEGER)
        *value = (double)found->via.i64;
    else
        return fail(error, DCD_BAD_MESSAGE, "field '%s' needs a number", key);
    return DCD_OK;
}

dcd_code wire_read_sampling(const wire_value *map, dcd_sampling *sampling, dcd_error *error) {
    const wire_value *given = NULL;
    *sampling = (dcd_sampling){0};
    TRY(wire_get_map(map, "sampling", WIRE_OPTIONAL, &given, error));
    if (!given) return DCD_OK;
    TRY(wire_only(given,
                  "temperature top_k top_p min_p presence_penalty frequency_penalty "
                  "repetition_penalty",
                  error));
    for (size_t i = 0; i < COUNT_OF(real_settings); i++) {
        const char *key = real_settings[i].name;
        const double least = real_settings[i].least, most = real_settings[i].most;
        const wire_value *found = wire_find(given, key);
        double value = 0;
        if (found) TRY(read_real(found, key, &value, error));
        if (value != 0 && !(value >= least && value <= most))
            return fail(error, DCD_BAD_ARGUMENT, "%s: got %g, needs %g to %g", key, value, least,
                        most);
        *(float *)((char *)sampling + real_settings[i].at) = (float)value;
    }
    return wire_get_within(given, "top_k", WIRE_OPTIONAL, 0, INT32_MAX, &sampling->top_k, error);
}

void wire_put_sampling(wire_writer *writer, const dcd_sampling *sampling) {
    wire_open_map(writer, "sampling");
    for (size_t i = 0; i < COUNT_OF(real_settings); i++) {
        const float value = *(const float *)((const char *)sampling + real_settings[i].at);
        if (value != 0) wire_put_double(writer, real_settings[i].name, value);
    }
    if (sampling->top_k) wire_put_int(writer, "top_k", sampling->top_k);
    wire_close(writer);
}

/* Into zeros. These end up in listings and logs, so they must be plain text. */
static dcd_code read_label(const wire_value *map, const char *key, wire_need need, char *label,
                           size_t room, dcd_error *error) {
    wire_bytes text = {"", 0};
    TRY(wire_get_text(map, key, need, &text, error));
    if (text.size >= room || (text.size == 0 && need == WIRE_REQUIRED))
        return fail(error, DCD_BAD_ARGUMENT, "the model's %s has %zu bytes, and needs 1 to %zu",
                    key, text.size, room - 1);
    for (size_t at = 0, length; at < text.size; at += length) {
        length = utf8_length(text.data + at, text.size - at);
        if (length == 0 || (uint8_t)text.data[at] < ' ' || text.data[at] == '\x7f')
            return fail(error, DCD_BAD_ARGUMENT,
                        "the model's %s must be UTF-8 with no control characters", key);
    }
    memcpy(label, text.data, text.size);
    return DCD_OK;
}

dcd_code wire_read_spec(const wire_value *map, dcd_model_spec *spec, dcd_error *error) {
    const wire_value *given = NULL;
    int32_t pool_tokens = 0;
    *spec = (dcd_model_spec){.size = sizeof *spec, .page_tokens = DEFAULT_PAGE_TOKENS};
    TRY(wire_get_map(map, "spec", WIRE_REQUIRED, &given, error));
    TRY(read_label(given, "name", WIRE_REQUIRED, spec->name, sizeof spec->name, error));
    TRY(read_label(given, "family", WIRE_OPTIONAL, spec->family, sizeof spec->family, error));
    TRY(read_label(given, "source", WIRE_OPTIONAL, spec->source, sizeof spec->source, error));
    TRY(wire_get_within(given, "vocabulary", WIRE_REQUIRED, 1, SAMPLE_MAX_VOCABULARY,
                        &spec->vocabulary, error));
    TRY(wire_get_within(given, "context", WIRE_REQUIRED, MIN_CONTEXT, MAX_CONTEXT, &spec->context,
                        error));
    TRY(wire_get_within(given, "page_tokens", WIRE_OPTIONAL, 1, 1 << 16, &spec->page_tokens,
                        error));
    TRY(wire_get_stop_tokens(given, "end_tokens", spec->vocabulary, spec->end_tokens,
                             &spec->end_token_count, error));
    TRY(wire_get_within(given, "pool_tokens", WIRE_OPTIONAL, 0, MAX_POOL_TOKENS, &pool_tokens,
                        error));
    TRY(wire_get_within(given, "pool_sequences", WIRE_OPTIONAL, 0, 1 << 16, &spec->pool_sequences,
                        error));
    TRY(wire_get_uint(given, "weight_bytes", WIRE_OPTIONAL, &spec->weight_bytes, error));
    spec->pool_tokens = pool_tokens;
    return wire_read_sampling(given, &spec->sampling, error);
}

void wire_put_spec(wire_writer *writer, const dcd_model_spec *spec) {
    wire_open_map(writer, "spec");
    wire_put_text(writer, "name", spec->name);
    wire_put_text(writer, "family", spec->family);
    wire_put_text(writer, "source", spec->source);
    wire_put_int(writer, "vocabulary", spec->vocabulary);
    wire_put_int(writer, "context", spec->context);
    wire_put_int(writer, "page_tokens", spec->page_tokens);
    wire_put_token_list(writer, "end_tokens", spec->end_tokens, (size_t)spec->end_token_count);
    wire_put_sampling(writer, &spec->sampling);
    wire_put_int(writer, "pool_tokens", spec->pool_tokens);
    wire_put_int(writer, "pool_sequences", spec->pool_sequences);
    wire_put_uint(writer, "weight_bytes", spec->weight_bytes);
    wire_close(writer);
}
