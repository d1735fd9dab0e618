/* Draws a model's weights on the device. Quantised codes and scales use their format's range as an
 * exporter's do, and their product has the deviation that the recipe asks for. */
#include "client/models/weights.h"

#include "proto/layout.h"

static const spread e2m1_codes = {0, 2.5f}, e4m3_codes = {0, 100}, group_scales = {128, 24};

typedef struct drawer {
    dcd_client *client;
    upload *progress;
    int seed;
} drawer;

static dcd_code draw(drawer *work, const dcd_tensor *tensor, spread values, dcd_error *error) {
    if (!tensor->layout.dtype) return DCD_OK;
    dcd_call *call = dcd_call_new("random");
    dcd_set_tensor(call, "out", tensor);
    dcd_set_number(call, "seed", ++work->seed);
    dcd_set_number(call, "mean", values.mean);
    dcd_set_number(call, "deviation", values.deviation);
    const dcd_code code = dcd_execute(work->client, call, error);
    dcd_call_free(call);
    TRY(code);
    return upload_count(work->progress, (uint64_t)layout_bytes(&tensor->layout), error);
}

static dcd_code draw_matrix(drawer *work, const matrix *made, float deviation, dcd_error *error) {
    const bool packed = made->format == FORMAT_NVFP4;
    const spread codes = packed                       ? e2m1_codes
                         : made->format == FORMAT_FP8 ? e4m3_codes
                                                      : (spread){0, deviation};
    const float factor = deviation / codes.deviation / (packed ? group_scales.mean : 1);
    const spread factors = {factor, factor / 16};
    TRY(draw(work, &made->w, codes, error));
    TRY(draw(work, &made->w_scale, packed ? group_scales : factors, error));
    TRY(draw(work, &made->alpha, factors, error));
    return draw(work, &made->bias, (spread){0, deviation}, error);
}

dcd_code draw_weights(weights *store, dcd_client *client, upload *stream, dcd_error *error) {
    drawer work = {client, stream, 0};
    for (const pending *each = store->first; each; each = each->next)
        TRY(each->how.pieces ? draw_matrix(&work, &each->made, each->how.deviation, error)
                             : draw(&work, &each->made.w, each->drawn, error));
    return DCD_OK;
}
