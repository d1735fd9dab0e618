/* libdecoded's reader of checkpoints. docs/checkpoints.md says what it takes.
 *
 * Files are read in the caller's process, never by the daemon. Callbacks run on the calling thread,
 * and what they are given lasts until they return. */
#ifndef DECODED_CHECKPOINT_H
#define DECODED_CHECKPOINT_H

#include <decoded/models.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How a long job tells its caller what is going on. Either function may be NULL. */
typedef struct dcd_observer {
    /* Bytes of weights. A nonzero result abandons the job, which then answers DCD_IO. */
    int (*progress)(uint64_t done, uint64_t total, void *context);
    /* One line on something that was left out or looks wrong. It may quote the files. */
    void (*note)(const char *text, void *context);
    void *context;
} dcd_observer;

/* ---- Adding a model ---- */

enum {
    DCD_ADD_RANDOM = 1,   /* read config.json alone, and draw the weights on the device */
    DCD_ADD_FP8_CACHE = 2 /* keep attention's caches in e4m3, not bf16 */
};

/* Start from DCD_ADD_OPTIONS(). Zero or NULL means the default. */
typedef struct dcd_add_options {
    size_t size;      /* sizeof(dcd_add_options) */
    const char *name; /* default: the folder's */
    unsigned flags;
    int32_t context;        /* the most tokens of a sequence; default: the config's */
    int64_t pool_tokens;    /* as in dcd_model_spec */
    int32_t pool_sequences; /* likewise */
    dcd_observer observer;
    char *added_name; /* if not NULL, gets the name: up to DCD_MAX_MODEL_NAME + 1 bytes */
} dcd_add_options;

#define DCD_ADD_OPTIONS(...)                                                                       \
    { .size = sizeof(dcd_add_options), __VA_ARGS__ }

/* Builds a model from a folder as transformers saves it, and publishes it for every client. A key
 * of its config or a tensor that is not understood refuses it by name, before any weight is read.
 * docs/families.md lists the families. `options` may be NULL. */
dcd_code dcd_model_add(dcd_client *client, const char *folder, const dcd_add_options *options,
                       dcd_error *error);

/* ---- Publishing a checkpoint's tensors and layers ---- */

/* Start from DCD_LOAD_OPTIONS(). Later versions add fields at the end. */
typedef struct dcd_load_options {
    size_t size;        /* sizeof(dcd_load_options) */
    const char *prefix; /* goes before every name */
    unsigned flags;     /* those of dcd_publish */
    int raw;            /* make no layers and stack no experts */
    dcd_observer observer;
} dcd_load_options;

#define DCD_LOAD_OPTIONS(...)                                                                      \
    { .size = sizeof(dcd_load_options), __VA_ARGS__ }

typedef struct dcd_load_summary {
    uint64_t bytes, tensors, layers, refused_layers, stacks;
} dcd_load_summary;

/* Publishes all of a safetensors file, an index or a model's folder, or nothing. A linear layer
 * that is not wholly understood is refused: the observer gets the cause, and so does any call that
 * names it. That is no failure of the load. `options` and `summary` may be NULL. */
dcd_code dcd_load(dcd_client *client, const char *path, const dcd_load_options *options,
                  dcd_load_summary *summary, dcd_error *error);

/* ---- The same rules, for tensors that the caller has read ---- */

typedef struct dcd_part {
    const char *name;  /* as in the checkpoint, such as "model.layers.0.mlp.up_proj.weight_scale" */
    dcd_layout layout; /* taken to be dense */
} dcd_part;

/* Copies bytes of the part at `index` into `data`, and gives 0. Mostly asked for scales alone. */
typedef int dcd_part_reader(size_t index, uint64_t offset, void *data, size_t size, void *context);

/* One tensor of a GEMV call: the part at `index` as it is, or else, where that is -1, `values`. */
typedef void dcd_argument_visitor(const char *argument, int64_t index, const dcd_layout *layout,
                                  const float *values, void *context);

/* Turns the linear layer `name` into the arguments of `*op`: "gemv", "nvfp4_gemv" or "fp8_gemv".
 * `parts` must hold every tensor whose name starts with `name`. `config` is the text of the
 * checkpoint's config.json, or NULL. Answers DCD_NOT_FOUND if there is no such layer, and
 * DCD_BAD_ARGUMENT with the cause if dcd_load would refuse it. */
dcd_code dcd_read_layer(const char *name, const dcd_part *parts, size_t count, const char *config,
                        dcd_part_reader *read, dcd_argument_visitor *visit, void *context,
                        const char **op, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
