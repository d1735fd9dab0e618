/* Models as they travel. */
#ifndef DECODED_PROTO_WIRE_WIRE_MODEL_H
#define DECODED_PROTO_WIRE_WIRE_MODEL_H

#include "proto/wire/wire.h"

#include <decoded/model_types.h>

enum { MIN_CONTEXT = 2, MAX_CONTEXT = 1 << 24, MAX_POOL_TOKENS = 1 << 30 };
enum { MAX_MODEL_POOLS = 4096, DEFAULT_PAGE_TOKENS = 64 };

/* In a model's calls, a `buffer` is a kind of memory in its top byte and a number below. */
typedef enum model_memory { IN_BUFFER, IN_TEMPORARY, IN_POOL, IN_INPUT } model_memory;

static inline uint64_t model_handle(model_memory kind, uint64_t number) {
    return (uint64_t)kind << 56 | number;
}
static inline uint64_t handle_kind(uint64_t handle) { return handle >> 56; }
static inline uint64_t handle_number(uint64_t handle) { return handle & ((UINT64_C(1) << 56) - 1); }

static inline size_t mask_bytes(int32_t vocabulary) { return ((size_t)vocabulary + 31) / 32 * 4; }

/* The extents of what the daemon fills in, for a model whose spec has its defaults. */
dcd_layout pass_input_layout(const dcd_model_spec *spec, dcd_pass_input input);

extern const char *const end_names[]; /* by dcd_end; ends with NULL */

/* These two refuse a number outside its range as bad_argument, by name. */
dcd_code wire_get_within(const wire_value *map, const char *key, wire_need need, int64_t least,
                         int64_t most, int32_t *value, dcd_error *error);
/* A list of up to DCD_MAX_STOP_TOKENS. If it is absent, nothing changes. */
dcd_code wire_get_stop_tokens(const wire_value *map, const char *key, int32_t vocabulary,
                              int32_t *tokens, int32_t *count, dcd_error *error);
void wire_put_token_list(wire_writer *writer, const char *key, const int32_t *tokens, size_t count);

/* The field `sampling`, and the field `spec`. What is read is valid, and has its defaults. */
dcd_code wire_read_sampling(const wire_value *map, dcd_sampling *sampling, dcd_error *error);
void wire_put_sampling(wire_writer *writer, const dcd_sampling *sampling);
dcd_code wire_read_spec(const wire_value *map, dcd_model_spec *spec, dcd_error *error);
void wire_put_spec(wire_writer *writer, const dcd_model_spec *spec);

#endif
