/* Streams a model's weights from the files to the device, in the order in which they lie there. */
#include "client/models/weights.h"

#include "proto/formats.h"

typedef struct filler {
    upload *stream;
    const pending *weight;
    const piece *part;
    arena scratch;  /* of one piece */
    float *factors; /* those of the piece's matrix, once they are read */
} filler;

typedef dcd_code piece_writer(filler *work, dcd_error *error);

/* Of the piece's row, among all rows of its tensor. */
static int64_t stored_row(const piece *part, int64_t row) {
    return part->expert * part->layer->rows + part->row + row;
}

/* The piece's share of a tensor that has `bits` for each of the layer's weights. */
static dcd_code copy_rows(filler *work, const stored_tensor *tensor, double bits, nan_count *nans,
                          dcd_error *error) {
    const piece *part = work->part;
    const uint64_t pitch = (uint64_t)((double)part->layer->columns * bits / 8);
    const uint64_t width = (uint64_t)((double)work->weight->how.columns * bits / 8);
    const uint64_t start =
        (uint64_t)stored_row(part, 0) * pitch + (uint64_t)((double)part->column * bits / 8);
    const uint64_t rows = (uint64_t)part->rows, run = width == pitch ? rows : 1;
    for (uint64_t row = 0; row < rows; row += run)
        TRY(upload_stored(work->stream, tensor, start + row * pitch, run * width, nans, error));
    return DCD_OK;
}

static dcd_code write_group_scales(filler *work, dcd_error *error) {
    const stored_tensor *scales = work->part->layer->scales;
    nan_count nans = {.bits = 0x7F};
    TRY(copy_rows(work, scales, 8.0 / NVFP4_GROUP, &nans, error));
    if (nans.count == 0) return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "'%s' holds NaN, which would spoil the model's outputs",
                scales->name);
}

static dcd_code read_factors(filler *work, dcd_error *error) {
    const linear *layer = work->part->layer;
    if (!layer->factors.tensor) return DCD_OK;
    ALLOCATE(&work->scratch, work->factors, (size_t)(layer->factors.down * layer->factors.across));
    return linear_read_factors(layer, work->part->expert, work->factors, error);
}

static float factor_at(const filler *work, int64_t row, int64_t column) {
    const piece *part = work->part;
    const factor_grid *grid = &part->layer->factors;
    if (!work->factors) return 1;
    const int64_t block = grid->across > 1 ? (part->column + column) / FP8_BLOCK : 0;
    return work->factors[(part->row + row) / grid->rows * grid->across + block];
}

/* `alpha` or e4m3's `w_scale`, with as many rows and columns as were reserved. */
static dcd_code write_factors(filler *work, dcd_error *error) {
    const matrix *made = &work->weight->made;
    const bool in_blocks = !made->alpha.layout.dtype;
    const dcd_layout *layout = in_blocks ? &made->w_scale.layout : &made->alpha.layout;
    const int64_t across = in_blocks ? layout->shape[layout->ndim - 1] : 1;
    const int64_t down = layout->shape[layout->ndim - 1 - in_blocks];
    const int64_t height = down == made->rows ? 1 : in_blocks ? FP8_BLOCK : made->rows;
    const int64_t count = ((work->part->rows - 1) / height + 1) * across;
    float *values;
    ALLOCATE(&work->scratch, values, (size_t)count);
    TRY(read_factors(work, error));
    for (int64_t i = 0; i < count; i++)
        values[i] = factor_at(work, i / across * height, i % across * FP8_BLOCK);
    return upload_bytes(work->stream, values, (size_t)count * sizeof *values, error);
}

static dcd_code write_bias(filler *work, dcd_error *error) {
    const piece *part = work->part;
    float *values;
    ALLOCATE(&work->scratch, values, (size_t)part->rows);
    if (part->layer->bias)
        TRY(read_floats(part->layer->bias, stored_row(part, 0), part->rows, values, error));
    return upload_bytes(work->stream, values, (size_t)part->rows * sizeof *values, error);
}

/* One weight of a stored row, before its factor. */
static float value_at(weight_format format, const uint8_t *row, const uint8_t *scales, int64_t at) {
    if (format == FORMAT_FP8) return e4m3_to_float(row[at]);
    if (format == FORMAT_NVFP4)
        return e2m1_to_float(row[at / 2] >> at % 2 * 4) * e4m3_to_float(scales[at / NVFP4_GROUP]);
    uint16_t code;
    memcpy(&code, row + 2 * at, sizeof code);
    return format == FORMAT_BF16 ? bf16_to_float(code) : f16_to_float(code);
}

static dcd_code write_in_16_bits(filler *work, dcd_error *error) {
    const piece *part = work->part;
    const linear *layer = part->layer;
    const recipe *how = &work->weight->how;
    const size_t pitch = (size_t)format_row_bytes(layer->format, layer->columns);
    const size_t groups = (size_t)layer->columns / NVFP4_GROUP, columns = (size_t)how->columns;
    const size_t run = how->transposed ? (size_t)part->rows : 1;
    const bool half = work->weight->made.format == FORMAT_F16;
    uint8_t *stored, *scales;
    uint16_t *out;
    ALLOCATE(&work->scratch, stored, run * pitch);
    ALLOCATE(&work->scratch, scales, run * groups);
    ALLOCATE(&work->scratch, out, run * columns);
    TRY(read_factors(work, error));
    for (int64_t top = 0; top < part->rows; top += (int64_t)run) {
        const uint64_t first = (uint64_t)stored_row(part, top);
        TRY(safetensors_read(layer->weights, first * pitch, stored, run * pitch, error));
        if (layer->scales)
            TRY(safetensors_read(layer->scales, first * groups, scales, run * groups, error));
        for (size_t row = 0; row < run; row++)
            for (int64_t column = 0; column < how->columns; column++) {
                const float value = factor_at(work, top + (int64_t)row, column) *
                                    value_at(layer->format, stored + row * pitch,
                                             scales + row * groups, part->column + column);
                out[(size_t)column * run + row] = half ? float_to_f16(value) : float_to_bf16(value);
            }
        TRY(upload_bytes(work->stream, out, run * columns * sizeof *out, error));
    }
    return DCD_OK;
}

static dcd_code write_weights(filler *work, dcd_error *error) {
    const linear *layer = work->part->layer;
    if (work->weight->how.transposed || layer->format != work->weight->made.format)
        return write_in_16_bits(work, error);
    return copy_rows(work, layer->weights, (double)format_row_bytes(layer->format, 8), NULL, error);
}

static dcd_code write_tensor(upload *stream, const pending *weight, const dcd_tensor *tensor,
                             piece_writer *write, dcd_error *error) {
    if (!tensor->layout.dtype) return DCD_OK;
    TRY(upload_seek(stream, tensor->buffer, tensor->offset, error));
    for (int64_t i = 0; i < weight->how.count; i++) {
        filler work = {.stream = stream, .weight = weight, .part = &weight->how.pieces[i]};
        const dcd_code code = write(&work, error);
        arena_free(&work.scratch);
        TRY(code);
    }
    return DCD_OK;
}

dcd_code fill_weights(weights *store, upload *stream, dcd_error *error) {
    for (const pending *each = store->first; each; each = each->next) {
        const matrix *made = &each->made;
        if (each->stored) {
            TRY(upload_seek(stream, made->w.buffer, made->w.offset, error));
            TRY(upload_stored(stream, each->stored, 0, each->stored->size, NULL, error));
            continue;
        }
        TRY(write_tensor(stream, each, &made->w, write_weights, error));
        TRY(write_tensor(stream, each, &made->w_scale,
                         made->format == FORMAT_NVFP4 ? write_group_scales : write_factors, error));
        TRY(write_tensor(stream, each, &made->alpha, write_factors, error));
        TRY(write_tensor(stream, each, &made->bias, write_bias, error));
    }
    return DCD_OK;
}
