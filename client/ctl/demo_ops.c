/* DeepSeek-V3's attention, a projection of its size and Qwen3-Next's recurrence, on seeded data.
 * Each check follows the formula in docs/ops.md, in float64. */
#include "client/ctl/demo.h"
#include "proto/formats.h"
#include "proto/layout.h"

#include <stdlib.h>

enum {
    SAMPLES = 4,
    HEADS = 16,
    KEY = MLA_KEY,
    VALUE = MLA_VALUE,
    PAGE = 64,
    GROUP = GEMV_GROUP,
    KEY_HEADS = 16,
    VALUE_HEADS = 32,
    HEAD = GDN_HEAD,
    QKV = (2 * KEY_HEADS + VALUE_HEADS) * HEAD,
};

static uint64_t random_bits(void) {
    static uint64_t state = 0x2545F4914F6CDD1D;
    state ^= state << 13;
    state ^= state >> 7;
    state ^= state << 17;
    return state;
}

static float random_between(float low, float high) {
    return low + (high - low) * (float)(random_bits() >> 40) * 0x1p-24F;
}

static void *add(scene *made, int index, dcd_layout layout) {
    op_tensor *tensor = &made->host.tensors[index];
    *tensor = (op_tensor){allocate((size_t)layout_bytes(&layout) / 8 + 1, 8), layout};
    made->bytes += (double)layout_bytes(&layout);
    return tensor->data;
}

static void add_uniform(scene *made, int index, dcd_layout layout, float low, float high) {
    void *data = add(made, index, layout);
    for (int64_t i = 0, count = layout_count(&layout); i < count; i++) {
        if (layout.dtype == DCD_F32)
            ((float *)data)[i] = random_between(low, high);
        else
            ((uint16_t *)data)[i] = float_to_bf16(random_between(low, high));
    }
}

/* Random bytes, with the bits outside `mask` cleared. */
static void add_codes(scene *made, int index, dcd_layout layout, uint8_t mask) {
    uint64_t *words = add(made, index, layout);
    for (int64_t i = 0, count = layout_bytes(&layout) / 8 + 1; i < count; i++)
        words[i] = random_bits() & mask * UINT64_C(0x0101010101010101);
}

/* first, first + step, ... */
static void add_indices(scene *made, int index, dcd_layout layout, int32_t first, int32_t step) {
    int32_t *indices = add(made, index, layout);
    for (int32_t i = 0; i < layout_count(&layout); i++) indices[i] = first + i * step;
}

static double at(const op_tensor *tensor, int64_t i) {
    const uint8_t *bytes = tensor->data;
    switch (tensor->layout.dtype) {
    case DCD_F32:
        return ((const float *)tensor->data)[i];
    case DCD_BF16:
        return bf16_to_float(((const uint16_t *)tensor->data)[i]);
    case DCD_E4M3:
        return e4m3_to_float(bytes[i]);
    default:
        return e2m1_to_float(bytes[i / 2] >> i % 2 * 4);
    }
}

static double row_error(const op_tensor *out, int64_t row, const double *expected, int64_t size) {
    double difference = 0, norm = 0;
    for (int64_t i = 0; i < size; i++) {
        difference += pow(at(out, row * size + i) - expected[i], 2);
        norm += pow(expected[i], 2);
    }
    return isnan(difference) ? INFINITY : sqrt(difference / norm);
}

static double worst_sample(const op_tensor *tensors, int64_t rows,
                           double (*error)(const op_tensor *, int64_t)) {
    double worst = 0;
    for (int i = 0; i < SAMPLES; i++)
        worst = fmax(worst, error(tensors, (rows - 1) * i / (SAMPLES - 1)));
    return worst;
}

static void make_mla(scene *made, const int *sizes) {
    const int batch = sizes[0], length = sizes[1], pages = (length + PAGE - 1) / PAGE;
    snprintf(made->shape, sizeof made->shape, "fp8 cache, %d x %d tokens, %d heads", batch, length,
             HEADS);
    add_uniform(made, MLA_Q, DCD_LAYOUT(DCD_BF16, batch, HEADS, KEY), -4, 4);
    add_codes(made, MLA_KV, DCD_LAYOUT(DCD_E4M3, batch * pages, PAGE, KEY), 0xBF); /* below 2 */
    add_uniform(made, MLA_KV_SCALE, DCD_LAYOUT(DCD_F32, 1), 0.5F, 1);
    add_indices(made, MLA_BLOCK_TABLE, DCD_LAYOUT(DCD_I32, batch, pages), 0, 1);
    add_indices(made, MLA_KV_LENS, DCD_LAYOUT(DCD_I32, batch), length, 0);
    add(made, MLA_OUT, DCD_LAYOUT(DCD_BF16, batch, HEADS, VALUE));
    made->host.options[MLA_SM_SCALE] = 1 / sqrt(KEY);
}

static double mla_head_error(const op_tensor *t, int64_t row) {
    const int64_t length = *(const int32_t *)t[MLA_KV_LENS].data;
    const int64_t first = row / HEADS * t[MLA_BLOCK_TABLE].layout.shape[1] * PAGE;
    const double kv_scale = at(&t[MLA_KV_SCALE], 0);
    double out[VALUE] = {0}, total = 0;
    for (int64_t token = first; token < first + length; token++) {
        double score = 0;
        for (int i = 0; i < KEY; i++)
            score += at(&t[MLA_Q], row * KEY + i) * at(&t[MLA_KV], token * KEY + i) * kv_scale;
        const double weight = exp(score / sqrt(KEY));
        total += weight;
        for (int i = 0; i < VALUE; i++) out[i] += weight * at(&t[MLA_KV], token * KEY + i);
    }
    for (int i = 0; i < VALUE; i++) out[i] *= kv_scale / total;
    return row_error(&t[MLA_OUT], row, out, VALUE);
}

static double mla_error(const op_tensor *t) {
    return worst_sample(t, t[MLA_Q].layout.shape[0] * HEADS, mla_head_error);
}

static void make_gemv(scene *made, const int *sizes) {
    const int m = sizes[0], k = sizes[1], n = sizes[2];
    snprintf(made->shape, sizeof made->shape, "%d x %d weights, %d bf16 token%s", m, k, n,
             n == 1 ? "" : "s");
    add_codes(made, GEMV_W, DCD_LAYOUT(DCD_E2M1, m, k / 2), 0xFF);
    add_codes(made, GEMV_W_SCALE, DCD_LAYOUT(DCD_E4M3, m, k / GROUP), 0x77); /* never NaN */
    add_uniform(made, GEMV_X, DCD_LAYOUT(DCD_BF16, n, k), -1, 1);
    add_uniform(made, GEMV_ALPHA, DCD_LAYOUT(DCD_F32, 1), 1e-4F, 2e-4F);
    add(made, GEMV_OUT, DCD_LAYOUT(DCD_BF16, n, m));
}

static double gemv_error(const op_tensor *t) {
    enum { OUTPUTS = 256 };
    const int64_t rows = t[GEMV_W].layout.shape[0], k = t[GEMV_X].layout.shape[1];
    double expected[OUTPUTS] = {0};
    float got[OUTPUTS];
    for (int sample = 0; sample < OUTPUTS; sample++) {
        const int64_t m = (rows - 1) * sample / (OUTPUTS - 1);
        for (int64_t i = m * k; i < (m + 1) * k; i++)
            expected[sample] +=
                at(&t[GEMV_W], i) * at(&t[GEMV_W_SCALE], i / GROUP) * at(&t[GEMV_X], i - m * k);
        expected[sample] *= at(&t[GEMV_ALPHA], 0);
        got[sample] = (float)at(&t[GEMV_OUT], m);
    }
    return row_error(&(op_tensor){got, DCD_LAYOUT(DCD_F32, OUTPUTS)}, 0, expected, OUTPUTS);
}

static void make_gdn(scene *made, const int *sizes) {
    const int batch = sizes[0];
    snprintf(made->shape, sizeof made->shape, "f32 state, %d requests, %d heads", batch,
             VALUE_HEADS);
    add_uniform(made, GDN_MIXED_QKV, DCD_LAYOUT(DCD_BF16, batch, QKV), -1, 1);
    add_uniform(made, GDN_A, DCD_LAYOUT(DCD_BF16, batch, VALUE_HEADS), -2, 2);
    add_uniform(made, GDN_B, DCD_LAYOUT(DCD_BF16, batch, VALUE_HEADS), -2, 2);
    add_uniform(made, GDN_A_LOG, DCD_LAYOUT(DCD_F32, VALUE_HEADS), -2, 0);
    add_uniform(made, GDN_DT_BIAS, DCD_LAYOUT(DCD_F32, VALUE_HEADS), -1, 1);
    add_uniform(made, GDN_STATE, DCD_LAYOUT(DCD_F32, batch + 1, VALUE_HEADS, HEAD, HEAD), -1, 1);
    add_indices(made, GDN_STATE_INDICES, DCD_LAYOUT(DCD_I32, batch, 1), 1, 1);
    add_indices(made, GDN_CU_SEQLENS, DCD_LAYOUT(DCD_I32, batch + 1), 0, 1);
    add_indices(made, GDN_NUM_ACCEPTED, DCD_LAYOUT(DCD_I32, batch), 1, 0);
    add_uniform(made, GDN_OUTPUT_GATE, DCD_LAYOUT(DCD_BF16, batch, VALUE_HEADS, HEAD), -2, 2);
    add_uniform(made, GDN_NORM_WEIGHT, DCD_LAYOUT(DCD_BF16, HEAD), 0.5F, 1.5F);
    add(made, GDN_OUT, DCD_LAYOUT(DCD_BF16, batch, VALUE_HEADS, HEAD));
    /* A live slot is also written, and the padding slot is not even read. */
    made->bytes += (double)(batch - 1) * VALUE_HEADS * HEAD * HEAD * sizeof(float);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

static void read_unit_vector(const op_tensor *tensor, int64_t first, double vector[HEAD]) {
    double squares = 1e-6;
    for (int i = 0; i < HEAD; i++) squares += pow(at(tensor, first + i), 2);
    for (int i = 0; i < HEAD; i++) vector[i] = at(tensor, first + i) / sqrt(squares);
}

static double gdn_head_error(const op_tensor *t, int64_t row) {
    const int64_t head = row % VALUE_HEADS, token = row / VALUE_HEADS * QKV;
    const int64_t key_head = head / (VALUE_HEADS / KEY_HEADS);
    const double time_step = log1p(exp(at(&t[GDN_A], row) + at(&t[GDN_DT_BIAS], head)));
    const double decay = exp(-exp(at(&t[GDN_A_LOG], head)) * time_step);
    double q[HEAD], k[HEAD], out[HEAD], squares = 0;
    read_unit_vector(&t[GDN_MIXED_QKV], token + key_head * HEAD, q);
    read_unit_vector(&t[GDN_MIXED_QKV], token + (KEY_HEADS + key_head) * HEAD, k);
    for (int v = 0; v < HEAD; v++) {
        const int64_t state = ((row + VALUE_HEADS) * HEAD + v) * HEAD; /* from slot 1 */
        const double value = at(&t[GDN_MIXED_QKV], token + (2 * KEY_HEADS + head) * HEAD + v);
        double recalled = 0, o = 0;
        for (int i = 0; i < HEAD; i++) recalled += decay * at(&t[GDN_STATE], state + i) * k[i];
        const double delta = sigmoid(at(&t[GDN_B], row)) * (value - recalled);
        for (int i = 0; i < HEAD; i++)
            o += (decay * at(&t[GDN_STATE], state + i) + delta * k[i]) * q[i] / sqrt(HEAD);
        out[v] = bf16_to_float(float_to_bf16((float)o));
        squares += out[v] * out[v];
    }
    for (int v = 0; v < HEAD; v++) {
        const double gate = at(&t[GDN_OUTPUT_GATE], row * HEAD + v);
        out[v] *= at(&t[GDN_NORM_WEIGHT], v) * gate * sigmoid(gate) / sqrt(squares / HEAD + 1e-6);
    }
    return row_error(&t[GDN_OUT], row, out, HEAD);
}

static double gdn_error(const op_tensor *t) {
    return worst_sample(t, layout_count(&t[GDN_A].layout), gdn_head_error);
}

const demo_op demo_ops[DEMO_OPS] = {
    [DEMO_MLA] = {.op = OP_MLA_DECODE,
                  .out = MLA_OUT,
                  .resident = 1 << MLA_KV | 1 << MLA_KV_SCALE,
                  .size_names = "BATCHxTOKENS",
                  .full = {64, 8192},
                  .small = {4, 1024},
                  .make = make_mla,
                  .error = mla_error},
    [DEMO_GEMV] = {.op = OP_NVFP4_GEMV,
                   .out = GEMV_OUT,
                   .resident = 1 << GEMV_W | 1 << GEMV_W_SCALE | 1 << GEMV_ALPHA,
                   .size_names = "MxKxTOKENS",
                   .full = {7168, 16384, 1},
                   .small = {2048, 2048, 1},
                   .make = make_gemv,
                   .error = gemv_error},
    [DEMO_GDN] = {.op = OP_GDN_DECODE,
                  .out = GDN_OUT,
                  .resident =
                      1 << GDN_A_LOG | 1 << GDN_DT_BIAS | 1 << GDN_STATE | 1 << GDN_NORM_WEIGHT,
                  .size_names = "BATCH",
                  .full = {64},
                  .small = {4},
                  .make = make_gdn,
                  .error = gdn_error},
};

void scene_make(scene *made, const demo_op *demo, const int *sizes) {
    *made = (scene){0};
    op_call_init(&made->host, demo->op);
    demo->make(made, sizes);
}

dcd_call *scene_call(const scene *made) {
    const op_info *op = &op_table[made->host.op];
    dcd_call *call = dcd_call_new(op->name);
    for (int i = 0; i < op->option_count; i++)
        if (op->options[i].required)
            dcd_set_number(call, op->options[i].name, made->host.options[i]);
    return call;
}

void scene_free(scene *made) {
    for (int i = 0; i < OP_MAX_TENSORS; i++) free(made->host.tensors[i].data);
}

dcd_code scene_upload(dcd_client *client, const op_tensor *host, dcd_memory memory,
                      dcd_tensor *tensor, dcd_error *error) {
    const size_t size = (size_t)layout_bytes(&host->layout);
    *tensor = (dcd_tensor){.layout = host->layout};
    TRY(dcd_alloc(client, memory, size, &tensor->buffer, error));
    return dcd_write(client, tensor->buffer, 0, host->data, size, error);
}

dcd_code demo_verdict(const demo_op *demo, double worst, dcd_error *error) {
    if (worst <= BF16_ERROR_LIMIT) return DCD_OK;
    return fail(error, DCD_DEVICE_ERROR, "%s is off by %.1e, and the limit is %.0e",
                op_table[demo->op].name, worst, BF16_ERROR_LIMIT);
}
