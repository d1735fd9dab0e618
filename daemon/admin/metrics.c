#include "daemon/admin/metrics.h"

#include "daemon/admin/model_figures.h"

#include <inttypes.h>

enum { MAX_NAMES = 64 };
#define OTHER_NAMES "(other)"

enum { CLIENTS, MEMORY, QUEUED, CALLS, ERRORS, BYTES, GPU_NS, QUEUE_NS, FIGURES };
enum { FIRST_COUNTER = CALLS };

static const struct {
    const char *name, *help;
} figures[FIGURES] = {
    [CLIENTS] = {"clients", "Clients, by the name that they gave."},
    [MEMORY] = {"client_memory_bytes", "Memory that their buffers hold."},
    [QUEUED] = {"client_queued_requests", "Their unanswered requests."},
    [CALLS] = {"client_calls_total", "Their calls that ran."},
    [ERRORS] = {"client_errors_total", "Their requests and doorbell runs that failed."},
    [BYTES] = {"client_bytes_total", "Bytes that their calls moved."},
    [GPU_NS] = {"client_gpu_seconds_total", "Their time from launch to completion."},
    [QUEUE_NS] = {"client_queue_seconds_total", "Their time from arrival to launch."},
};

/* As a label's value: escaped, and valid UTF-8. */
typedef struct label {
    char text[2 * DCD_MAX_MODEL_NAME + 1]; /* the longest that there is */
} label;

/* A process has one engine. */
static struct {
    label name;
    uint64_t departed[FIGURES];
} groups[MAX_NAMES + 1] = {{.name = {OTHER_NAMES}}};
static int group_count = 1;

static label label_of(const char *text) {
    label out = {""};
    char *to = out.text;
    for (size_t left = strlen(text); left > 0;) {
        const size_t length = utf8_length(text, left), taken = length ? length : 1;
        if (*text == '\\' || *text == '"') *to++ = '\\';
        to = mempcpy(to, length && (unsigned char)*text >= ' ' ? text : "?", taken);
        text += taken;
        left -= taken;
    }
    return out;
}

/* `group_count` if the name has none. */
static int find_group(const label *text) {
    int group = 0;
    while (group < group_count && strcmp(groups[group].name.text, text->text) != 0) group++;
    return group;
}

void metrics_add_client(const client *c) {
    const label text = label_of(c->name);
    if (group_count <= MAX_NAMES && find_group(&text) == group_count)
        groups[group_count++].name = text;
}

static int group_of(const client *c) {
    const label text = label_of(c->name);
    return find_group(&text) % group_count;
}

static void add_figures(const client *c, int first, uint64_t sums[FIGURES]) {
    uint64_t own[FIGURES] = {
        [CLIENTS] = 1,
        [MEMORY] = c->account.bytes,
        [QUEUED] = c->queue.waiting + c->queue.active,
        [CALLS] = count_of(&c->usage.calls),
        [BYTES] = count_of(&c->usage.bytes),
        [GPU_NS] = count_of(&c->usage.gpu.sum_ns),
        [QUEUE_NS] = count_of(&c->usage.queue.sum_ns),
    };
    for (int code = DCD_OK + 1; code < CODE_COUNT; code++)
        own[ERRORS] += count_of(&c->usage.errors[code]);
    for (int i = first; i < FIGURES; i++) sums[i] += own[i];
}

void metrics_remove_client(const client *c) {
    add_figures(c, FIRST_COUNTER, groups[group_of(c)].departed);
}

/* A page in the making, and the metric that its next samples belong to. */
typedef struct page {
    FILE *out;
    const char *metric;
} page;

static void begin_typed(page *p, const char *metric, const char *type, const char *help) {
    p->metric = metric;
    fprintf(p->out, "# HELP decoded_%s %s\n# TYPE decoded_%s %s\n", metric, help, metric, type);
}

static void begin(page *p, const char *metric, const char *help) {
    begin_typed(p, metric, strstr(metric, "_total") ? "counter" : "gauge", help);
}

static void sample(const page *p, const char *key, const char *text, uint64_t value) {
    fprintf(p->out, "decoded_%s{%s=\"%s\"} %" PRIu64 "\n", p->metric, key, text, value);
}

static void seconds(const page *p, const char *suffix, const char *key, const char *text,
                    uint64_t ns) {
    fprintf(p->out, "decoded_%s%s{%s=\"%s\"} %.9f\n", p->metric, suffix, key, text,
            (double)ns / 1e9);
}

static void single(page *p, const char *metric, uint64_t value, const char *help) {
    begin(p, metric, help);
    fprintf(p->out, "decoded_%s %" PRIu64 "\n", metric, value);
}

static void put_engine(page *p, const overview *view) {
    const services *s = view->services;
    static const char *const states[] = {"loading", "serving", "stalled", "draining"};
    const char *state = view->state(view->context);
    begin(p, "build_info", "The program and its device.");
    fprintf(p->out,
            "decoded_build_info{version=\"%s\",backend=\"%s\",device=\"%s\",uuid=\"%s\"} 1\n",
            DECODED_VERSION, s->api->name, label_of(s->device->name).text, s->device->uuid);
    begin(p, "state", "1 for the state that the engine is in.");
    for (size_t i = 0; i < COUNT_OF(states); i++)
        sample(p, "state", states[i], strcmp(state, states[i]) == 0);
    single(p, "start_time_seconds", s->journal->created_s,
           "The Unix time at which the keeper started, with no memory.");
    single(p, "engine_restarts_total", s->journal->ledger->epoch - 1, "Engines after the first.");
    single(p, "engine_crashes_total", engine_crashes(s->journal->ledger),
           "Engines that ended without a drain.");
    single(p, "spare", s->settings->is_spare,
           "1 while the last program that served stands in for the one on disk.");
    begin(p, "errors_total", "Requests that failed, by code.");
    for (int code = DCD_OK + 1; code < CODE_COUNT; code++)
        sample(p, "code", dcd_code_name((dcd_code)code), count_of(&view->errors[code]));
}

static void put_memory(page *p, const services *s) {
    begin(p, "memory_bytes", "Memory that buffers hold, published ones too.");
    sample(p, "memory", "device", heap_device_bytes(s->heap));
    sample(p, "memory", "host", s->heap->pool_bytes[POOL_HOST]);
    begin(p, "memory_limit_bytes", "The most that they may hold.");
    sample(p, "memory", "device", s->settings->max_memory);
    sample(p, "memory", "host", s->settings->max_host_memory);
    single(p, "published_bytes", s->heap->published_bytes, "Memory of published tensors.");
    single(p, "workspace_bytes", count_of(&s->device_stats->workspace_bytes),
           "Device memory that kernels work in.");
    single(p, "slabs", s->heap->slab_count, "Allocations, each a file descriptor.");
    single(p, "buffers", s->heap->buffer_count, "Buffers of all clients.");
    single(p, "names", s->names->count, "Published names.");
}

static void put_device_work(page *p, const device_stats *stats) {
    single(p, "plans", count_of(&stats->plans.cached), "Cached plans.");
    single(p, "plan_hits_total", count_of(&stats->plans.hits), "Plans found in the cache.");
    single(p, "plan_misses_total", count_of(&stats->plans.misses), "Plans made.");
    single(p, "plan_evictions_total", count_of(&stats->plans.evictions), "Plans dropped for room.");
    single(p, "merged_passes_total", count_of(&stats->merged_passes),
           "Passes over weights that served several calls.");
    single(p, "merged_calls_total", count_of(&stats->merged_calls), "Calls in such passes.");
    single(p, "doorbell_runs_total", count_of(&stats->doorbell_runs), "Steps run by doorbell.");
}

static void put_histogram(const page *p, const char *key, const char *text, const histogram *h) {
    uint64_t count = 0;
    for (int i = 0; i < HISTOGRAM_BUCKETS; i++) {
        char bound[32] = "+Inf";
        if (i + 1 < HISTOGRAM_BUCKETS) snprintf(bound, sizeof bound, "%.9g", (1 << i) / 1e6);
        count += count_of(&h->buckets[i]);
        fprintf(p->out, "decoded_%s_bucket{%s=\"%s\",le=\"%s\"} %" PRIu64 "\n", p->metric, key,
                text, bound, count);
    }
    seconds(p, "_sum", key, text, count_of(&h->sum_ns));
    fprintf(p->out, "decoded_%s_count{%s=\"%s\"} %" PRIu64 "\n", p->metric, key, text, count);
}

static void put_ops(page *p, const usage *ops) {
    begin(p, "op_calls_total", "Calls that ran.");
    for (int op = 0; op < OP_COUNT; op++)
        sample(p, "op", op_table[op].name, count_of(&ops[op].calls));
    begin(p, "op_bytes_total", "Bytes that they moved.");
    for (int op = 0; op < OP_COUNT; op++)
        sample(p, "op", op_table[op].name, count_of(&ops[op].bytes));
    begin_typed(p, "op_queue_seconds", "histogram", "Time from arrival to launch.");
    for (int op = 0; op < OP_COUNT; op++) put_histogram(p, "op", op_table[op].name, &ops[op].queue);
    begin_typed(p, "op_gpu_seconds", "histogram", "Time from launch to completion.");
    for (int op = 0; op < OP_COUNT; op++) put_histogram(p, "op", op_table[op].name, &ops[op].gpu);
    begin(p, "op_errors_total", "Calls that failed, by code.");
    for (int op = 0; op < OP_COUNT; op++)
        for (int code = DCD_OK + 1; code < CODE_COUNT; code++)
            if (count_of(&ops[op].errors[code]))
                fprintf(p->out, "decoded_%s{op=\"%s\",code=\"%s\"} %" PRIu64 "\n", p->metric,
                        op_table[op].name, dcd_code_name((dcd_code)code),
                        count_of(&ops[op].errors[code]));
}

static void put_models(page *p, const model_table *table) {
    const model *models[MAX_MODELS];
    model_figures of[MAX_MODELS];
    int count = 0;
    for (const model *m = models_next(table, NULL); m; m = models_next(table, m)) {
        of[count] = figures_of_model(m);
        models[count++] = m;
    }
    if (count == 0) return;
    for (int i = 0; i < MODEL_FIGURES; i++) {
        const model_figure *figure = &of[0].each[i];
        char metric[64];
        snprintf(metric, sizeof metric, "model_%s%s", figure->name,
                 figure->only_rises ? "_total" : "");
        begin(p, metric, figure->help);
        for (int k = 0; k < count; k++)
            sample(p, "model", label_of(models[k]->plan.spec.name).text, of[k].each[i].value);
    }
    begin_typed(p, "model_first_token_seconds", "histogram", "From a request to its first token.");
    for (int k = 0; k < count; k++)
        put_histogram(p, "model", label_of(models[k]->plan.spec.name).text,
                      &models[k]->first_token);
    begin_typed(p, "model_next_token_seconds", "histogram", "Between a generation's tokens.");
    for (int k = 0; k < count; k++)
        put_histogram(p, "model", label_of(models[k]->plan.spec.name).text, &models[k]->next_token);
}

static void put_clients(page *p, const services *s) {
    uint64_t sums[COUNT_OF(groups)][FIGURES] = {{0}};
    for (int g = 0; g < group_count; g++) memcpy(sums[g], groups[g].departed, sizeof sums[g]);
    for (const client *c = s->clients->by_id; c; c = c->hh.next)
        add_figures(c, 0, sums[group_of(c)]);
    single(p, "clients_limit", s->settings->max_clients, "The most clients that there may be.");
    for (int i = 0; i < FIGURES; i++) {
        begin(p, figures[i].name, figures[i].help);
        for (int g = 0; g < group_count; g++)
            if (i == GPU_NS || i == QUEUE_NS)
                seconds(p, "", "client", groups[g].name.text, sums[g][i]);
            else
                sample(p, "client", groups[g].name.text, sums[g][i]);
    }
}

static http_status serve(void *context, const char *path, FILE *body) {
    const overview *view = ((const metrics *)context)->view;
    const services *s = view->services;
    if (strcmp(path, "/metrics") == 0) {
        page p = {.out = body};
        put_engine(&p, view);
        put_memory(&p, s);
        put_device_work(&p, s->device_stats);
        put_ops(&p, s->device_stats->ops);
        put_models(&p, s->models);
        put_clients(&p, s);
        return HTTP_OK;
    }
    if (strcmp(path, "/healthz") == 0) {
        fputs("ok\n", body);
        return HTTP_OK;
    }
    if (strcmp(path, "/readyz") == 0) {
        const char *state = view->state(view->context);
        fprintf(body, "%s\n", state);
        return strcmp(state, "serving") == 0 ? HTTP_OK : HTTP_UNAVAILABLE;
    }
    fputs("the pages are /metrics, /healthz and /readyz\n", body);
    return HTTP_NOT_FOUND;
}

dcd_code metrics_restore(void *context, frame *stored, const wire_value *record, dcd_error *error) {
    (void)record;
    metrics *m = context;
    const int fd = stored->fds[0];
    stored->fds[0] = -1;
    return http_serve(&m->http, m->loop, fd, serve, m, error);
}

dcd_code metrics_open(metrics *m, dcd_error *error) {
    const services *s = m->view->services;
    if (!s->settings->metrics || m->http.handler) return DCD_OK;
    int fd;
    TRY(http_bind(s->settings->metrics, &fd, error));
    wire_writer record;
    record_begin(&record, "metrics");
    journal_put(s->journal, journal_new_id(s->journal), &record, fd, -1);
    return http_serve(&m->http, m->loop, fd, serve, m, error);
}
