/* A model's weights: where each comes from, and how it lies on the device.
 *
 * Building a model only reserves memory and notes what belongs there. Once all of the model is
 * known to be understood and to fit, fill.c streams the weights from the files, or draw.c draws
 * them. The first mistake is kept in `*error`, and what follows it gives empty tensors. */
#ifndef DECODED_MODELS_WEIGHTS_H
#define DECODED_MODELS_WEIGHTS_H

#include "client/checkpoint/linear.h"
#include "client/checkpoint/upload.h"

/* Rows of a checkpoint's layer, from `column` on and as wide as the matrix that they go into. */
typedef struct piece {
    const linear *layer;
    int64_t row, rows;
    int64_t expert, column;
} piece;

/* What a GEMV or `experts` takes, as [E, M, K] or [M, K]. Absent tensors are all zeros. */
typedef struct matrix {
    weight_format format;
    int64_t rows;
    dcd_tensor w, w_scale, alpha, bias;
} matrix;

/* How to lay pieces, one after the other, into a matrix. */
typedef struct recipe {
    const piece *pieces;
    int64_t count;
    int64_t experts; /* matrices that the rows are dealt into; 0 for a single one */
    int64_t columns;
    bool in_16_bits; /* also if the pieces are quantised; as they are anyway if their formats differ
                      */
    bool transposed; /* each piece is one matrix, which is stored transposed and in 16 bits */
    float deviation; /* of random weights */
} recipe;

/* The normal distribution of a random vector. */
typedef struct spread {
    float mean, deviation;
} spread;

/* A weight that is still to be filled: a matrix, or a vector that lies as it is stored. */
typedef struct pending {
    struct pending *next;
    recipe how; /* no pieces for a vector, which is `made.w` */
    matrix made;
    const stored_tensor *stored;
    spread drawn;
} pending;

typedef struct weights {
    arena memory;
    dcd_model_builder *builder;
    const checkpoint *files;
    bool random;
    weight_format plain; /* of random weights that are not quantised */
    bool *taken;         /* for each tensor of `files` */
    pending *first, *last;
    uint64_t bytes;
    dcd_error *error;
} weights;

enum { WITH_BIAS = 1, NEVER_QUANTISED = 2 /* when it is drawn: it is no Linear to an exporter */ };

/* The layer of that name, which must be [rows, columns], or [experts, rows, columns] unless
 * `experts` is 0. Never NULL. */
const linear *take_linear(weights *store, const char *name, int64_t experts, int64_t rows,
                          int64_t columns, unsigned flags);
/* A tensor of floats with this shape, whatever its dtype. */
dcd_tensor take_vector(weights *store, const char *name, dcd_layout shape, spread drawn);
matrix place_matrix(weights *store, recipe how);
/* Counts every tensor under the name as understood. */
void take_all(weights *store, const char *name, char joint);

static inline piece whole(const linear *layer) { return (piece){layer, .rows = layer->rows}; }

void weights_fail(weights *store, dcd_code code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

dcd_code fill_weights(weights *store, upload *stream, dcd_error *error);
dcd_code draw_weights(weights *store, dcd_client *client, upload *stream, dcd_error *error);

#endif
