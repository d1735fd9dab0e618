/* sample and random, with the random bits that both are defined by. */
#include "tests/reference/walk.h"

#include <math.h>
#include <stdlib.h>

static uint64_t mix(uint64_t z) {
    z = (z ^ (z >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94d049bb133111eb);
    return z ^ (z >> 31);
}

static uint32_t fmix32(uint32_t h) {
    h = (h ^ (h >> 16)) * 0x85ebca6b;
    h = (h ^ (h >> 13)) * 0xc2b2ae35;
    return h ^ (h >> 16);
}

static uint64_t bits(uint64_t seed, uint64_t n) {
    return mix(mix(seed) + (n + 1) * UINT64_C(0x9e3779b97f4a7c15));
}

static double fraction(uint32_t x) { return fmin((x + 0.5) / 0x1p32, 1 - 0x1p-24); }

/* ---- random ---- */

void walk_random(walk *w) {
    const op_tensor *out = &w->call->tensors[RANDOM_OUT];
    const double *options = w->call->options;
    const dcd_dtype dtype = out->layout.dtype;
    const int64_t length = ref_row_length(out) * (dtype == DCD_E2M1 ? 2 : 1);
    double *values = allocate(length, sizeof *values);
    for (int64_t row = 0; row < ref_row_count(out); row++) {
        for (int64_t i = 0; i < length; i++) {
            const int64_t number = row * length + i;
            const uint64_t drawn = bits((uint64_t)options[RANDOM_SEED], number / 2);
            const double radius = sqrt(-2 * log(fraction(drawn >> 32)));
            const double angle = M_PI * (int32_t)(uint32_t)drawn / 0x1p31;
            values[i] =
                ref_round(dtype, options[RANDOM_MEAN] + options[RANDOM_DEVIATION] * radius *
                                                            (number % 2 ? sin : cos)(angle));
        }
        /* A value may be rounded the other way. */
        const double limit = dtype == DCD_F32 ? 1e-4 : dcd_dtype_size(dtype) == 2 ? 5e-3 : 3e-2;
        emit(w, (ref_row){RANDOM_OUT, ref_row_at(out, row) - (char *)out->data, length, dtype,
                          values, limit, false});
    }
    free(values);
}

/* ---- sample ---- */

typedef struct entry {
    double logit;
    int64_t token;
} entry;

typedef struct row {
    walk *w;
    int64_t index, slot, vocabulary;
    double settings[8];
    entry *entries;
} row;

static bool given(const row *r, int tensor) { return r->w->call->tensors[tensor].layout.dtype; }

static double table_entry(const row *r, int tensor, int64_t column) {
    const view table = view_of(r->w, tensor, 2);
    return view_get(&table, tensor == SAMPLE_LOGITS ? r->index : r->slot, column);
}

static int64_t index_entry(const row *r, int tensor) {
    const view indices = view_of(r->w, tensor, 1);
    return indices.dtype ? view_index(&indices, r->index, 0) : -1;
}

static int by_logit(const void *left, const void *right) {
    const entry *a = left;
    const entry *b = right;
    if (a->logit != b->logit) return a->logit < b->logit ? 1 : -1;
    return a->token < b->token ? -1 : 1;
}

static bool is_penalised(const row *r) {
    return r->settings[4] != 0 || r->settings[5] != 0 ||
           (r->settings[6] != 0 && r->settings[6] != 1);
}

static bool has_sound_settings(const row *r) {
    static const double least[] = {0, 0, 0, 0, -1e6, -1e6, 0, 0};
    static const double most[] = {1e6, INFINITY, 1, 1, 1e6, 1e6, 1e6, 15};
    const double *s = r->settings;
    for (int i = 0; i < 8; i++)
        if (!(s[i] >= least[i] && s[i] <= most[i])) return false;
    const int flags = (int)s[7];
    return flags == s[7] && (s[6] == 0 || s[6] >= 1e-6F) && (s[0] == 0 || given(r, SAMPLE_SEEDS)) &&
           (!is_penalised(r) || given(r, SAMPLE_COUNTS)) &&
           (!(flags & 1) || given(r, SAMPLE_BIAS)) && (!(flags & 2) || given(r, SAMPLE_MASK));
}

/* Sorts the logits, as they came or after steps 1 and 2. Gives 0, or the token of a failed row. */
static int64_t sort_logits(const row *r, bool adjusted) {
    const double *s = r->settings;
    const int flags = adjusted ? (int)s[7] : 0;
    for (int64_t i = 0; i < r->vocabulary; i++) {
        double z =
            table_entry(r, SAMPLE_LOGITS, i) + (flags & 1 ? table_entry(r, SAMPLE_BIAS, i) : 0);
        if (isnan(z) || z == INFINITY) return -2;
        if (flags & 2 && !((uint32_t)(int64_t)table_entry(r, SAMPLE_MASK, i / 32) >> i % 32 & 1))
            z = -INFINITY;
        const double count = adjusted && is_penalised(r) ? table_entry(r, SAMPLE_COUNTS, i) : 0;
        const double generated = fmod(count, 0x1p30);
        if (count > 0 && s[6] != 0) z = z > 0 ? z / s[6] : z * s[6];
        if (generated > 0) z -= s[4] + generated * s[5];
        r->entries[i] = (entry){z, i};
    }
    qsort(r->entries, r->vocabulary, sizeof(entry), by_logit);
    return r->entries[0].logit == -INFINITY ? -3 : 0;
}

static int64_t draw(const row *r) {
    const double *s = r->settings;
    const entry *e = r->entries;
    if (s[0] < 1e-5F) return e[0].token;
    const int64_t k = s[1] >= 1 && s[1] < (double)r->vocabulary ? (int64_t)s[1] : r->vocabulary;
    double total = 0;
    int64_t kept = 0;
    for (; kept < r->vocabulary && e[kept].logit >= e[k - 1].logit; kept++)
        total += exp((e[kept].logit - e[0].logit) / s[0]);

    const uint64_t seed = (uint32_t)(int64_t)table_entry(r, SAMPLE_SEEDS, 0) +
                          ((uint64_t)(int64_t)table_entry(r, SAMPLE_SEEDS, 1) << 32);
    const uint64_t key = bits(seed, (uint32_t)index_entry(r, SAMPLE_POSITIONS));
    entry best = {-INFINITY, -1};
    double before = 0;
    double higher = 0;
    for (int64_t i = 0; i < kept; i++) {
        const double share = exp((e[i].logit - e[0].logit) / s[0]);
        if (i > 0 && e[i].logit < e[i - 1].logit) higher = before;
        if ((s[2] > 0 && s[2] < 1 && higher >= s[2] * total) || share < s[3]) break;
        before += share;
        const double u = fraction(fmix32(fmix32((uint32_t)(e[i].token + key)) ^ (key >> 32)));
        const double score = e[i].logit / s[0] - log(-log1p(-u));
        if (score > best.logit) best = (entry){score, e[i].token};
    }
    return best.token;
}

static void put(const row *r, int tensor, int64_t i, int64_t j, int64_t count,
                const double *values) {
    if (!given(r, tensor)) return;
    const view v = view_of(r->w, tensor, r->w->call->tensors[tensor].layout.ndim);
    emit(r->w, (ref_row){tensor, view_at(&v, i, j, 0) - v.data, count, v.dtype, values,
                         v.dtype == DCD_F32 ? 1e-4 : 0, true});
}

static void put_logprobs(const row *r, int64_t token, int flags) {
    double logprob = 0;
    double total = 0;
    double tokens[20];
    double logprobs[20];
    if (flags & 12) {
        sort_logits(r, false);
        for (int64_t i = 0; i < r->vocabulary; i++)
            total += exp(r->entries[i].logit - r->entries[0].logit);
        total = r->entries[0].logit + log(total);
        logprob = table_entry(r, SAMPLE_LOGITS, token) - total;
    }
    for (int i = 0; i < 20; i++) {
        const bool listed = flags & 8 && i < r->vocabulary && r->entries[i].logit > -INFINITY;
        tokens[i] = listed ? (double)r->entries[i].token : -1;
        logprobs[i] = listed ? r->entries[i].logit - total : -INFINITY;
    }
    put(r, SAMPLE_LOGPROBS, r->index, 0, 1, &logprob);
    put(r, SAMPLE_TOP_TOKENS, r->index, 0, 20, tokens);
    put(r, SAMPLE_TOP_LOGPROBS, r->index, 0, 20, logprobs);
}

static int64_t fail_row(const row *r, int tensor, int64_t token) {
    if (r->w->call->options[SAMPLE_STRICT] != 0) blame(r->w, tensor);
    return token;
}

static void sample_row(row r, int64_t slots) {
    const int64_t scored = index_entry(&r, SAMPLE_GIVEN);
    int64_t token = -1;
    if (r.slot >= slots) {
        token = fail_row(&r, SAMPLE_SLOTS, -4);
    } else if (r.slot >= 0 && scored >= r.vocabulary) {
        token = fail_row(&r, SAMPLE_GIVEN, -4);
    } else if (r.slot >= 0) {
        for (int i = 0; given(&r, SAMPLE_SETTINGS) && i < 8; i++)
            r.settings[i] = table_entry(&r, SAMPLE_SETTINGS, i);
        token = has_sound_settings(&r) ? sort_logits(&r, scored < 0) : -4;
        if (token < 0) fail_row(&r, token == -4 ? SAMPLE_SETTINGS : SAMPLE_TOKENS, token);
        if (token == 0) token = scored >= 0 ? scored : draw(&r);
        if (scored < 0)
            put(&r, SAMPLE_LAST_TOKENS, r.slot, 0, 1, &(double){fmax((double)token, -1)});
        if (scored < 0 && token >= 0 && is_penalised(&r))
            put(&r, SAMPLE_COUNTS, r.slot, token, 1,
                &(double){table_entry(&r, SAMPLE_COUNTS, token) + 1});
    }
    put(&r, SAMPLE_TOKENS, r.index, 0, 1, &(double){(double)token});
    put_logprobs(&r, token, token < 0 ? 0 : (int)r.settings[7] | (scored >= 0 ? 4 : 0));
}

void walk_sample(walk *w) {
    const view logits = view_of(w, SAMPLE_LOGITS, 2);
    row r = {w, .vocabulary = logits.shape[1], .entries = allocate(logits.shape[1], sizeof(entry))};
    int64_t slots = INT32_MAX;
    for (int table = SAMPLE_SETTINGS; table <= SAMPLE_LAST_TOKENS; table++)
        if (given(&r, table)) slots = w->call->tensors[table].layout.shape[0];
    for (; r.index < logits.shape[0]; r.index++) {
        r.slot = index_entry(&r, SAMPLE_SLOTS);
        sample_row(r, slots);
    }
    free(r.entries);
}
