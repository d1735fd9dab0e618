/* gdn_decode and gdn_conv, which read their three index tensors in the same way. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { STATE_VALUES = GDN_HEAD * GDN_HEAD };

typedef struct request {
    int64_t begin, count, accepted, source;
    int64_t destinations[MAX_REQUEST_TOKENS]; /* -1: nothing is stored */
    bool live;                                /* otherwise its outputs are zeros */
    bool entangled;                           /* it shares a slot with another request */
} request;

typedef struct batch {
    walk *w;
    view state, out;
    int64_t size, tokens;
    request *requests;
} batch;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }
static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

/* Whether the request runs. */
static bool read_request(const batch *b, int64_t index, request *r) {
    const view slots = view_of(b->w, GDN_STATE_INDICES, 2);
    const view accepted = view_of(b->w, GDN_NUM_ACCEPTED, 1);
    const int64_t first_live = (int64_t)b->w->call->options[GDN_FIRST_LIVE_SLOT];
    const bool conv = b->w->call->op == OP_GDN_CONV;

    r->accepted = view_index(&accepted, index, 0);
    if (r->accepted < 1 || r->accepted > slots.shape[1]) {
        blame(b->w, GDN_NUM_ACCEPTED);
        return false;
    }
    r->source = view_index(&slots, index, conv ? 0 : r->accepted - 1);
    if (r->source < first_live) return false;
    bool inside = r->source < b->state.shape[0];
    for (int64_t t = 0; t < r->count; t++) {
        const int64_t slot = view_index(&slots, index, conv ? 0 : t);
        inside = inside && slot < b->state.shape[0];
        r->destinations[t] = slot < first_live ? -1 : slot;
        for (int64_t earlier = 0; earlier < t; earlier++)
            if (r->destinations[earlier] == slot) r->destinations[earlier] = -1;
    }
    if (!inside) blame(b->w, GDN_STATE_INDICES);
    return inside;
}

static void find_shared_slots(const batch *b) {
    request **users = allocate(b->state.shape[0], sizeof(request *));
    for (request *r = b->requests; r < b->requests + b->size; r++)
        for (int64_t t = 0; r->live && t <= r->count; t++) {
            const int64_t slot = t < r->count ? r->destinations[t] : r->source;
            if (slot < 0) continue;
            if (users[slot] && users[slot] != r) users[slot]->entangled = r->entangled = true;
            users[slot] = r;
        }
    free(users);
}

static void emit_zeros_for_idle_tokens(const batch *b) {
    const op_tensor *out = &b->w->call->tensors[b->out.tensor];
    const int64_t rows = b->tokens ? ref_row_count(out) / b->tokens : 0;
    double *zeros = allocate(ref_row_length(out), sizeof *zeros);
    bool *busy = allocate(b->tokens, sizeof *busy);
    for (const request *r = b->requests; r < b->requests + b->size; r++)
        for (int64_t t = 0; r->live && t < r->count; t++) busy[r->begin + t] = true;
    for (int64_t row = 0; row < b->tokens * rows; row++)
        if (!busy[row / rows])
            emit(b->w, row_in(&b->out, ref_row_at(out, row), ref_row_length(out), zeros));
    free(busy);
    free(zeros);
}

static batch read_batch(walk *w, view state, view out) {
    const view slots = view_of(w, GDN_STATE_INDICES, 2);
    const view starts = view_of(w, GDN_CU_SEQLENS, 1);
    const batch b = {
        w, state, out, slots.shape[0], out.shape[0], allocate(slots.shape[0], sizeof(request))};
    const bool sound = is_partition(&starts, b.tokens, slots.shape[1]);
    if (!sound) blame(w, GDN_CU_SEQLENS);
    for (int64_t i = 0; sound && i < b.size; i++) {
        request *r = &b.requests[i];
        r->begin = view_index(&starts, i, 0);
        r->count = view_index(&starts, i + 1, 0) - r->begin;
        r->live = r->count > 0 && read_request(&b, i, r);
    }
    find_shared_slots(&b);
    if (b.size > 0) emit_zeros_for_idle_tokens(&b);
    return b;
}

static void load_head(const view *qkv, int64_t token, int64_t head, double values[GDN_HEAD]) {
    ref_get_row(qkv->dtype, view_at(qkv, token, head * GDN_HEAD, 0), GDN_HEAD, values);
}

static void normalize(double values[GDN_HEAD], double scale) {
    const double factor = scale / sqrt(dot(values, values, GDN_HEAD) + 1e-6);
    for (int i = 0; i < GDN_HEAD; i++) values[i] *= factor;
}

/* Advances one head's state by one token, and gives o. */
static void recur(const batch *b, int64_t token, int64_t head, double *state, double o[GDN_HEAD]) {
    const view qkv = view_of(b->w, GDN_MIXED_QKV, 2);
    const view gate_a = view_of(b->w, GDN_A, 2);
    const view gate_b = view_of(b->w, GDN_B, 2);
    const view a_log = view_of(b->w, GDN_A_LOG, 1);
    const view dt_bias = view_of(b->w, GDN_DT_BIAS, 1);
    const int64_t value_heads = b->state.shape[1];
    const int64_t key_heads = (qkv.shape[1] / GDN_HEAD - value_heads) / 2;
    const int64_t key_head = head / (value_heads / key_heads);

    double q[GDN_HEAD];
    double k[GDN_HEAD];
    double v[GDN_HEAD];
    load_head(&qkv, token, key_head, q);
    load_head(&qkv, token, key_heads + key_head, k);
    load_head(&qkv, token, 2 * key_heads + head, v);
    normalize(q, b->w->call->options[GDN_SCALE]);
    normalize(k, 1);

    const double step = softplus(view_get(&gate_a, token, head) + view_get(&dt_bias, head, 0));
    const double decay = exp(-exp(view_get(&a_log, head, 0)) * step);
    const double beta = sigmoid(view_get(&gate_b, token, head));
    for (int64_t i = 0; i < GDN_HEAD; i++) {
        double *row = state + i * GDN_HEAD;
        for (int j = 0; j < GDN_HEAD; j++) row[j] *= decay;
        const double delta = beta * (v[i] - dot(row, k, GDN_HEAD));
        for (int j = 0; j < GDN_HEAD; j++) row[j] += delta * k[j];
        o[i] = ref_round(DCD_BF16, dot(row, q, GDN_HEAD));
    }
}

static void gated_norm(const walk *w, int64_t token, int64_t head, double o[GDN_HEAD]) {
    const view gates = view_of(w, GDN_OUTPUT_GATE, 3);
    const view weights = view_of(w, GDN_NORM_WEIGHT, 1);
    const double *options = w->call->options;
    const double rms = sqrt(dot(o, o, GDN_HEAD) / GDN_HEAD + options[GDN_NORM_EPS]);
    for (int i = 0; i < GDN_HEAD; i++) {
        const double gate = ref_get(gates.dtype, view_at(&gates, token, head, 0), i);
        o[i] *= view_get(&weights, i, 0) / rms *
                (options[GDN_ACTIVATION] == GDN_SILU ? silu(gate) : sigmoid(gate));
    }
}

static void decode_head(const void *shared, int64_t unit) {
    const batch *b = shared;
    const request *r = &b->requests[unit / b->state.shape[1]];
    const int64_t head = unit % b->state.shape[1];
    if (!r->live) return;
    double *state = allocate(STATE_VALUES, sizeof *state);
    for (int64_t i = 0; i < GDN_HEAD; i++)
        ref_get_row(b->state.dtype, view_at(&b->state, r->source, head, i), GDN_HEAD,
                    state + i * GDN_HEAD);
    for (int64_t t = 0; t < r->count; t++) {
        double o[GDN_HEAD];
        recur(b, r->begin + t, head, state, o);
        gated_norm(b->w, r->begin + t, head, o);
        emit(b->w, row_in(&b->out, view_at(&b->out, r->begin + t, head, 0), GDN_HEAD,
                          r->entangled ? NULL : o));
        for (int64_t i = 0; r->destinations[t] >= 0 && i < GDN_HEAD; i++) {
            ref_row row = row_in(&b->state, view_at(&b->state, r->destinations[t], head, i),
                                 GDN_HEAD, r->entangled ? NULL : state + i * GDN_HEAD);
            if (row.dtype != DCD_BF16) row.limit = 1e-5;
            emit(b->w, row);
        }
    }
    free(state);
}

void walk_gdn_decode(walk *w) {
    const batch b = read_batch(w, view_of(w, GDN_STATE, 4), view_of(w, GDN_OUT, 3));
    const int64_t heads = b.state.shape[1];
    const double cost = 20.0 * STATE_VALUES * (double)(b.tokens * heads);
    for_units(b.size * heads, cost, decode_head, &b);
    free(b.requests);
}

static void convolve(const void *shared, int64_t unit) {
    enum { HISTORY = CONV_WIDTH - 1 };
    const batch *b = shared;
    const request *r = &b->requests[unit];
    if (!r->live) return;
    const view x = view_of(b->w, CONV_X, 2);
    const view weight = view_of(b->w, CONV_WEIGHT, 2);
    const view bias = view_of(b->w, CONV_BIAS, 1);
    const int64_t channels = x.shape[1];
    double *sequence = allocate((HISTORY + r->count) * channels, sizeof *sequence);
    double *out = allocate(channels, sizeof *out);

    for (int64_t i = 0; i < HISTORY + r->count; i++) {
        const char *row = i < HISTORY ? view_at(&b->state, r->source, r->accepted - 1 + i, 0)
                                      : view_at(&x, r->begin + i - HISTORY, 0, 0);
        ref_get_row(DCD_BF16, row, channels, sequence + i * channels);
        if (i > 0)
            emit_exact(b->w, &b->state, view_at(&b->state, r->source, i - 1, 0), DCD_BF16, channels,
                       r->entangled ? NULL : sequence + i * channels);
    }
    for (int64_t t = 0; t < r->count; t++) {
        for (int64_t c = 0; c < channels; c++) {
            double sum = bias.dtype ? view_get(&bias, c, 0) : 0;
            for (int j = 0; j < CONV_WIDTH; j++)
                sum += view_get(&weight, c, j) * sequence[(t + j) * channels + c];
            out[c] = silu(sum);
        }
        emit(b->w, row_in(&b->out, view_at(&b->out, r->begin + t, 0, 0), channels,
                          r->entangled ? NULL : out));
    }
    free(out);
    free(sequence);
}

void walk_gdn_conv(walk *w) {
    const batch b = read_batch(w, view_of(w, CONV_STATE, 3), view_of(w, CONV_OUT, 2));
    for_units(b.size, 100.0 * (double)(b.tokens * b.out.shape[1]), convolve, &b);
    free(b.requests);
}
