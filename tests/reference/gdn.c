/* gdn_decode and gdn_conv, which read their three index tensors in the same way. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { STATE_VALUES = GDN_HEAD * GDN_HEAD };

typedef struct request {
    int64_t begin, count, accepted, source;
    int64_t destinations[GDN_MAX_DRAFTS]; /* -1: nothing is stored */
    int64_t stores;                       /* entries of `destinations` */
    bool live;                            /* otherwise its outputs are zeros */
    bool entangled;                       /* it shares a slot with another request */
} request;

typedef struct batch {
    walk *w;
    view state, out;
    int64_t size, tokens;
    bool drafts, slot_for_each;
    int64_t width; /* S */
    request *requests;
    double *convolved; /* [T, C], if gdn_decode convolves */
} batch;

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }
static double silu(double x) { return x * sigmoid(x); }
static double softplus(double x) { return fmax(x, 0) + log1p(exp(-fabs(x))); }

static bool given(const walk *w, int tensor) { return w->call->tensors[tensor].layout.dtype; }
static int axes_of(const walk *w, int tensor) { return w->call->tensors[tensor].layout.ndim; }

/* Whether the request runs. */
static bool read_request(const batch *b, int64_t index, request *r) {
    const view slots = view_of(b->w, GDN_STATE_INDICES, axes_of(b->w, GDN_STATE_INDICES));
    const view accepted = view_of(b->w, GDN_NUM_ACCEPTED, 1);
    const int64_t first_live = (int64_t)b->w->call->options[GDN_FIRST_LIVE_SLOT];

    r->accepted = b->drafts ? view_index(&accepted, index, 0) : 1;
    if (r->accepted < 1 || r->accepted > b->width) {
        blame(b->w, GDN_NUM_ACCEPTED);
        return false;
    }
    r->source = view_index(&slots, index, b->slot_for_each ? r->accepted - 1 : 0);
    if (r->source < first_live) return false;
    bool inside = r->source < b->state.shape[0];
    r->stores = b->slot_for_each ? r->count : 0;
    for (int64_t t = 0; t < r->stores; t++) {
        const int64_t slot = view_index(&slots, index, t);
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
        for (int64_t t = 0; r->live && t <= r->stores; t++) {
            const int64_t slot = t < r->stores ? r->destinations[t] : r->source;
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

/* `room` is how many drafts a slot holds, where a request has only one. */
static batch read_batch(walk *w, view state, view out, int64_t room) {
    const view slots = view_of(w, GDN_STATE_INDICES, axes_of(w, GDN_STATE_INDICES));
    const view starts = view_of(w, GDN_CU_SEQLENS, 1);
    batch b = {w, state, out, slots.shape[0], out.shape[0], .drafts = given(w, GDN_NUM_ACCEPTED)};
    b.slot_for_each = b.drafts && w->call->op == OP_GDN_DECODE && !given(w, GDN_LOG);
    b.width = axes_of(w, GDN_STATE_INDICES) == 2 ? slots.shape[1] : room < 16 ? room : 16;
    b.requests = allocate(b.size, sizeof(request));
    const bool sound = is_partition(&starts, b.tokens, b.drafts ? b.width : b.tokens);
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

/* ---- The convolution ---- */

typedef struct filter {
    const batch *batch;
    view x, weight, bias, state;
    int row_axis; /* of the state */
} filter;

static filter filter_of(const walk *w, int x, int weight, int bias, int state) {
    filter f = {NULL,
                view_of(w, x, 2),
                view_of(w, weight, axes_of(w, weight)),
                view_of(w, bias, 1),
                view_of(w, state, 3),
                1};
    if (f.state.shape[2] != f.x.shape[1]) f.row_axis = 2;
    return f;
}

static const char *kept_at(const filter *f, int64_t slot, int64_t row, int64_t channel) {
    return f->row_axis == 1 ? view_at(&f->state, slot, row, channel)
                            : view_at(&f->state, slot, channel, row);
}

static void convolve(const void *shared, int64_t unit) {
    enum { HISTORY = CONV_WIDTH - 1 };
    const filter *f = shared;
    const batch *b = f->batch;
    const request *r = &b->requests[unit];
    if (!r->live) return;
    const int64_t channels = f->x.shape[1];
    const int64_t length = HISTORY + r->count;
    double *sequence = allocate(length * channels, sizeof *sequence);
    double *out = allocate(channels, sizeof *out);
    for (int64_t i = 0; i < length; i++)
        for (int64_t c = 0; c < channels; c++)
            sequence[i * channels + c] =
                i < HISTORY ? ref_get(DCD_BF16, kept_at(f, r->source, r->accepted - 1 + i, c), 0)
                            : view_get(&f->x, r->begin + i - HISTORY, c);

    const int64_t dropped = b->drafts ? 1 : r->count;
    const int64_t run = f->row_axis == 1 ? channels : 1;
    for (int64_t i = dropped; i < length; i++)
        for (int64_t c = 0; c < channels; c += run)
            emit_exact(b->w, &f->state, kept_at(f, r->source, i - dropped, c), DCD_BF16, run,
                       r->entangled ? NULL : sequence + i * channels + c);
    for (int64_t t = 0; t < r->count; t++) {
        for (int64_t c = 0; c < channels; c++) {
            double sum = f->bias.dtype ? view_get(&f->bias, c, 0) : 0;
            for (int j = 0; j < CONV_WIDTH; j++)
                sum += ref_get(f->weight.dtype, view_at(&f->weight, c, 0, 0), j) *
                       sequence[(t + j) * channels + c];
            out[c] = silu(sum);
            if (b->convolved)
                b->convolved[(r->begin + t) * channels + c] = ref_round(DCD_BF16, out[c]);
        }
        if (!b->convolved)
            emit(b->w, row_in(&b->out, view_at(&b->out, r->begin + t, 0, 0), channels,
                              r->entangled ? NULL : out));
    }
    free(out);
    free(sequence);
}

static void convolve_all(const batch *b, filter f) {
    f.batch = b;
    for_units(b->size, 100.0 * (double)(b->tokens * f.x.shape[1]), convolve, &f);
}

void walk_gdn_conv(walk *w) {
    const filter f = filter_of(w, CONV_X, CONV_WEIGHT, CONV_BIAS, CONV_STATE);
    const batch b = read_batch(w, f.state, view_of(w, CONV_OUT, 2), f.state.shape[f.row_axis] - 2);
    convolve_all(&b, f);
    free(b.requests);
}

/* ---- The recurrence ---- */

/* What one head takes of one token. */
typedef struct inputs {
    double q[GDN_HEAD], k[GDN_HEAD], v[GDN_HEAD], a, b;
} inputs;

static inputs token_inputs(const batch *b, int64_t token, int64_t head) {
    const view qkv = view_of(b->w, GDN_MIXED_QKV, 2);
    const view gate_a = view_of(b->w, GDN_A, 2);
    const view gate_b = view_of(b->w, GDN_B, 2);
    const int64_t value_heads = b->state.shape[1];
    const int64_t key_heads = (qkv.shape[1] / GDN_HEAD - value_heads) / 2;
    const int64_t key_head = head / (value_heads / key_heads);
    const int64_t heads[] = {key_head, key_heads + key_head, 2 * key_heads + head};
    inputs in = {.a = view_get(&gate_a, token, head), .b = view_get(&gate_b, token, head)};
    double *vectors[] = {in.q, in.k, in.v};
    for (int i = 0; i < 3; i++)
        if (b->convolved)
            memcpy(vectors[i], b->convolved + token * qkv.shape[1] + heads[i] * GDN_HEAD,
                   sizeof in.q);
        else
            ref_get_row(qkv.dtype, view_at(&qkv, token, heads[i] * GDN_HEAD, 0), GDN_HEAD,
                        vectors[i]);
    return in;
}

static void normalize(double values[GDN_HEAD], double scale) {
    const double factor = scale / sqrt(dot(values, values, GDN_HEAD) + 1e-6);
    for (int i = 0; i < GDN_HEAD; i++) values[i] *= factor;
}

/* Advances one head's state by one token, and gives o. */
static void recur(const batch *b, inputs in, int64_t head, double *state, double o[GDN_HEAD]) {
    const view a_log = view_of(b->w, GDN_A_LOG, 1);
    const view dt_bias = view_of(b->w, GDN_DT_BIAS, 1);
    const double *q = in.q;
    const double *k = in.k;
    const double *v = in.v;
    normalize(in.q, b->w->call->options[GDN_SCALE]);
    normalize(in.k, 1);

    const double step = softplus(in.a + view_get(&dt_bias, head, 0));
    const double decay = exp(-exp(view_get(&a_log, head, 0)) * step);
    const double beta = sigmoid(in.b);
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

/* A kernel may round a convolved value the other way, which is one step of bf16. */
static const double CONVOLVED_LIMIT = 1e-2;

static void emit_state(const batch *b, const request *r, int64_t slot, int64_t head,
                       const double *state) {
    for (int64_t i = 0; slot >= 0 && i < GDN_HEAD; i++) {
        double values[GDN_HEAD];
        for (int j = 0; j < GDN_HEAD; j++) {
            const double value = state[i * GDN_HEAD + j]; /* f16 has few bits for a tiny one */
            const bool subnormal = b->state.dtype == DCD_F16 && fabs(value) < 0x1p-14;
            values[j] = subnormal ? ref_round(DCD_F16, value) : value;
        }
        ref_row row = row_in(&b->state, view_at(&b->state, slot, head, i), GDN_HEAD,
                             r->entangled ? NULL : values);
        if (dcd_dtype_size(row.dtype) > 2) row.limit = 1e-5;
        if (b->convolved) row.limit = CONVOLVED_LIMIT;
        emit(b->w, row);
    }
}

/* Rows 0 to 15 of a log are k and 16 to 31 are v. Row 32 has a, b and two counts. */
static double log_note(const view *log, const request *r, int64_t head, int64_t column) {
    return ref_get(DCD_BF16, view_at(log, r->source, head, 32), column);
}

static void emit_to_log(const batch *b, const request *r, int64_t head, int64_t row, int64_t column,
                        int64_t count, const double *values) {
    const view log = view_of(b->w, GDN_LOG, 4);
    ref_row entry = row_in(&log, view_at(&log, r->source, head, row) + 2 * column, count, values);
    entry.limit = b->convolved && row < 32 ? CONVOLVED_LIMIT : 0;
    if (!r->entangled) emit(b->w, entry);
}

/* The entries of a log that count, or -1 and the tensor that is at fault. */
static int64_t count_entries(const batch *b, const request *r, int64_t head, int *fault) {
    const view log = view_of(b->w, GDN_LOG, 4);
    if (!log.dtype) return 0;
    const double kept = log_note(&log, r, head, 32);
    const double drafts = log_note(&log, r, head, 33);
    const bool sound = kept >= 0 && drafts >= 0 && kept + drafts <= 16;
    *fault = sound ? GDN_NUM_ACCEPTED : GDN_LOG;
    if (!sound || (drafts > 0 && (double)r->accepted > drafts)) return -1;
    return (int64_t)kept + (drafts > 0 ? r->accepted : 0);
}

static void replay(const batch *b, const request *r, int64_t head, int64_t entries, double *state) {
    const view log = view_of(b->w, GDN_LOG, 4);
    for (int64_t entry = 0; entry < entries; entry++) {
        inputs in = {.a = log_note(&log, r, head, entry), .b = log_note(&log, r, head, 16 + entry)};
        double o[GDN_HEAD];
        ref_get_row(DCD_BF16, view_at(&log, r->source, head, entry), GDN_HEAD, in.k);
        ref_get_row(DCD_BF16, view_at(&log, r->source, head, 16 + entry), GDN_HEAD, in.v);
        recur(b, in, head, state, o);
    }
}

static void decode_head(const void *shared, int64_t unit) {
    const batch *b = shared;
    const request *r = &b->requests[unit / b->state.shape[1]];
    const int64_t head = unit % b->state.shape[1];
    if (!r->live) return;
    const view log = view_of(b->w, GDN_LOG, 4);
    int fault;
    int64_t entries = count_entries(b, r, head, &fault);
    const bool decodes =
        b->tokens <= b->size && (double)b->size >= b->w->call->options[GDN_LOG_BATCH];
    const bool logs = log.dtype && entries >= 0 && (b->drafts || decodes);
    /* Each piece of 16 tokens overflows the log of the one before, so only the last counts. */
    const int64_t last_piece = (r->count - 1) / 16 * 16;
    const bool overflows = entries + r->count > 16;
    double *state = allocate(STATE_VALUES, sizeof *state);
    for (int64_t i = 0; i < GDN_HEAD; i++)
        ref_get_row(b->state.dtype, view_at(&b->state, r->source, head, i), GDN_HEAD,
                    state + i * GDN_HEAD);
    replay(b, r, head, entries, state);
    if (logs && overflows) entries = 0;

    for (int64_t t = 0; t < r->count; t++) {
        if (logs && overflows && t == last_piece) emit_state(b, r, r->source, head, state);
        const inputs in = token_inputs(b, r->begin + t, head);
        double o[GDN_HEAD] = {0};
        if (entries >= 0) recur(b, in, head, state, o);
        if (entries >= 0) gated_norm(b->w, r->begin + t, head, o);
        emit(b->w, row_in(&b->out, view_at(&b->out, r->begin + t, head, 0), GDN_HEAD,
                          r->entangled ? NULL : o));
        if (b->slot_for_each) emit_state(b, r, r->destinations[t], head, state);
        if (!logs || t + 16 < r->count) continue;
        const int64_t entry = entries + t % 16;
        emit_to_log(b, r, head, entry, 0, GDN_HEAD, in.k);
        emit_to_log(b, r, head, 16 + entry, 0, GDN_HEAD, in.v);
        emit_to_log(b, r, head, 32, entry, 1, &in.a);
        emit_to_log(b, r, head, 32, 16 + entry, 1, &in.b);
    }
    if (entries >= 0 && !b->slot_for_each && (!logs || r->entangled))
        emit_state(b, r, r->source, head, state);
    const double drafts = b->drafts ? (double)r->count : 0;
    const double counts[] = {logs ? (double)(entries + r->count - last_piece) - drafts : 0, drafts};
    if (log.dtype && entries >= 0) emit_to_log(b, r, head, 32, 32, 2, counts);
    for (int64_t row = 0; log.dtype && r->entangled && row <= 32; row++)
        emit(b->w, row_in(&log, view_at(&log, r->source, head, row), GDN_HEAD, NULL));
    free(state);
}

void walk_gdn_decode(walk *w) {
    batch b =
        read_batch(w, view_of(w, GDN_STATE, 4), view_of(w, GDN_OUT, 3), given(w, GDN_LOG) ? 16 : 1);
    const int64_t heads = b.state.shape[1];
    for (int64_t unit = 0; unit < b.size * heads; unit++) {
        const request *r = &b.requests[unit / heads];
        int fault;
        if (r->live && count_entries(&b, r, unit % heads, &fault) < 0) blame(w, fault);
    }
    if (given(w, GDN_CONV_WEIGHT)) {
        const filter f =
            filter_of(w, GDN_MIXED_QKV, GDN_CONV_WEIGHT, GDN_CONV_BIAS, GDN_CONV_STATE);
        b.convolved = allocate(b.tokens * f.x.shape[1], sizeof(double));
        convolve_all(&b, f);
    }
    for_units(b.size * heads, 20.0 * STATE_VALUES * (double)(b.tokens * heads), decode_head, &b);
    free(b.convolved);
    free(b.requests);
}
