#include "daemon/config.h"

#include "daemon/log.h"

#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef enum setting_kind {
    TEXT,
    URL,
    URLS,
    ADDRESS,
    CHECKPOINTS,
    SWITCH,
    NUMBER,
    BYTES,
    MODE
} setting_kind;

typedef struct setting {
    const char *flag;
    setting_kind kind;
    size_t offset;
    const char *placeholder, *initial;
    uint64_t least, most;
    const char *help;
} setting;

#define AT(field) offsetof(config, field)
#define ANY_SIZE (UINT64_C(1) << 60)
#define DAY_MS 86400000

/* clang-format off */
static const setting settings_table[] = {
    {"backend", TEXT, AT(backend), "NAME", "auto", 0, 0, "auto, cuda, hip or cpu"},
    {"device", NUMBER, AT(device), "N", "0", 0, 1023, "which GPU"},
    {"listen", URLS, AT(listen), "URL", NULL, 0, 0,
     "ipc://, tcp:// or tls+tcp://; may be repeated (default: a local $DECODED_URL, or "
     "this user's socket)"},
    {"stats", URL, AT(stats), "URL", NULL, 0, 0,
     "the stats socket (default, and beside a TCP one: the first ipc:// URL + .stats)"},
    {"metrics", ADDRESS, AT(metrics), "HOST:PORT", NULL, 0, 0,
     "serve /metrics, /healthz and /readyz there, to anyone who can connect"},
    {"load", CHECKPOINTS, AT(load), "[PREFIX=]PATH", NULL, 0, 0,
     "publish a checkpoint before reporting ready; may be repeated"},
    {"model", CHECKPOINTS, AT(model), "[NAME=]FOLDER", NULL, 0, 0,
     "add this model at the start; may be repeated"},
    {"socket-mode", MODE, AT(socket_mode), "OCTAL", "600", 0, 0777,
     "permissions of the ipc:// sockets, which decide who connects"},
    {"tls-cert", TEXT, AT(tls_cert), "FILE", NULL, 0, 0, "PEM certificate chain for tls+tcp://"},
    {"tls-key", TEXT, AT(tls_key), "FILE", NULL, 0, 0, "its PEM key (default: in the same file)"},
    {"token-file", TEXT, AT(token_file), "FILE", NULL, 0, 0, "the secret that TCP clients must give"},
    {"insecure", SWITCH, AT(insecure), NULL, NULL, 0, 0,
     "listen on TCP without a token, or beyond loopback without TLS"},
    {"no-imports", SWITCH, AT(no_imports), NULL, NULL, 0, 0, "refuse clients' own allocations"},
    {"no-merge", SWITCH, AT(no_merge), NULL, NULL, 0, 0, "do not merge clients' GEMV calls"},
    {"max-memory", BYTES, AT(max_memory), "BYTES", NULL, 1, ANY_SIZE,
     "device memory of all buffers (default: 95% of a GPU's, half of the host's)"},
    {"max-client-memory", BYTES, AT(max_client_memory), "BYTES", NULL, 1, ANY_SIZE,
     "memory of one client's buffers (default: --max-memory)"},
    {"max-host-memory", BYTES, AT(max_host_memory), "BYTES", "4G", 1, ANY_SIZE,
     "pinned host memory of all buffers"},
    {"max-workspace", BYTES, AT(max_workspace), "BYTES", "2G", 1, ANY_SIZE,
     "kernel workspace of one client"},
    {"max-work", BYTES, AT(max_work), "BYTES", NULL, 1, ANY_SIZE,
     "work of one call, list or step (default: 32T on a GPU, 128G on the CPU)"},
    {"max-message", BYTES, AT(max_message), "BYTES", "16M", 1 << 17, 1 << 30, "size of a request"},
    {"max-clients", NUMBER, AT(max_clients), "N", "1024", 1, 16384, "clients at once"},
    {"max-buffers", NUMBER, AT(max_buffers), "N", "262144", 1, 1 << 30, "buffers of one client"},
    {"max-imports", NUMBER, AT(max_imports), "N", "4096", 1, 1 << 30, "imports of one client"},
    {"max-steps", NUMBER, AT(max_steps), "N", "1024", 1, 1 << 30, "prepared steps of one client"},
    {"max-doorbells", NUMBER, AT(max_doorbells), "N", "16", 1, 1 << 16, "doorbells of one client"},
    {"max-names", NUMBER, AT(max_names), "N", "1048576", 1, 1 << 30, "published names"},
    {"max-plans", NUMBER, AT(max_plans), "N", "4096", 1, 1 << 30,
     "cached plans, besides those that steps pin"},
    {"pool-tokens", NUMBER, AT(pool_tokens), "N", NULL, 2, 1 << 30,
     "tokens in a model's pool, unless it says (default: by the free memory)"},
    {"pool-sequences", NUMBER, AT(pool_sequences), "N", NULL, 1, 1 << 16,
     "sequences in a model's pool, unless it says (default: likewise)"},
    {"queue-depth", NUMBER, AT(queue_depth), "N", "256", 1, 1024,
     "unanswered requests of one client"},
    {"lease-ms", NUMBER, AT(lease_ms), "MS", "30000", 1, DAY_MS,
     "how long a TCP client outlives its connection"},
    {"gap-ms", NUMBER, AT(gap_ms), "MS", "5000", 1, DAY_MS,
     "how long requests wait for a missing number"},
    {"stall-ms", NUMBER, AT(stall_ms), "MS", "10000", 100, DAY_MS,
     "how long the engine may make no progress, beyond its work's own time"},
    {"drain-ms", NUMBER, AT(drain_ms), "MS", "10000", 1, DAY_MS,
     "how long a stop or restart waits for work in flight"},
    {"spin-us", NUMBER, AT(spin_us), "US", "1000", 0, 1000000,
     "how long the daemon polls after work before it sleeps"},
};
/* clang-format on */

enum { SETTING_COUNT = COUNT_OF(settings_table), HELP = SETTING_COUNT, VERSION };

static dcd_code parse_number(const setting *s, const char *text, uint64_t *value,
                             dcd_error *error) {
    static const char units[] = "KMGT";
    char *end;
    errno = 0;
    *value = strtoull(text, &end, s->kind == MODE ? 8 : 10);
    bool good = isdigit((unsigned char)text[0]) && errno == 0;
    const char *unit =
        s->kind == BYTES && *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    if (unit) {
        const int shift = 10 * (int)(unit - units + 1);
        good = good && *value <= UINT64_MAX >> shift;
        *value <<= shift;
        end += strcmp(end + 1, "iB") == 0 ? 3 : 1;
    }
    if (good && !*end && *value >= s->least && *value <= s->most) return DCD_OK;
    if (s->kind == MODE) return fail(error, DCD_BAD_ARGUMENT, "got '%s', needs 0 to 777", text);
    return fail(error, DCD_BAD_ARGUMENT,
                "got '%s', needs a whole number from %" PRIu64 " to %" PRIu64 "%s", text, s->least,
                s->most, s->kind == BYTES ? ", or one with K, M, G or T" : "");
}

typedef dcd_code item_adder(const char *text, size_t length, void *list, dcd_error *error);

/* What starts with / or . is a path, even if it holds an equals sign. */
static dcd_code add_checkpoint(const char *text, size_t length, void *loads, dcd_error *error) {
    checkpoint_list *list = loads;
    if (list->count == MAX_CHECKPOINTS)
        return fail(error, DCD_BAD_ARGUMENT, "at most %d can be given", MAX_CHECKPOINTS);
    checkpoint_setting *load = &list->items[list->count++];
    const char *equals = text[0] == '/' || text[0] == '.' ? NULL : memchr(text, '=', length);
    const char *path = equals ? equals + 1 : text;
    const size_t prefix_length = equals ? (size_t)(equals - text) : 0;
    const size_t path_length = length - (size_t)(path - text);
    if (path_length == 0 || path_length >= sizeof load->path ||
        prefix_length >= sizeof load->prefix)
        return fail(error, DCD_BAD_ARGUMENT, "got '%.*s', needs PATH or PREFIX=PATH", (int)length,
                    text);
    memcpy(load->prefix, text, prefix_length);
    memcpy(load->path, path, path_length);
    return DCD_OK;
}

#define SPACES " \t\n\v\f\r"

/* Copies the item that starts `*text`, without its quotes, and moves past it. A quote counts at the
 * item's start or after an equals sign, so that an apostrophe within a name is no quote. */
static dcd_code take_item(const char **text, char item[2 * PATH_MAX], size_t *length,
                          dcd_error *error) {
    const char *start = *text, *at = start;
    char quote = 0;
    for (*length = 0; *at && (quote || !strchr(SPACES, *at)); at++) {
        if (*length == 2 * PATH_MAX) return fail(error, DCD_BAD_ARGUMENT, "an item is too long");
        if (*at == quote)
            quote = 0;
        else if (!quote && strchr("'\"", *at) && (at == start || at[-1] == '='))
            quote = *at;
        else
            item[(*length)++] = *at;
    }
    *text = at + strspn(at, SPACES);
    return quote ? fail(error, DCD_BAD_ARGUMENT, "the quote in %s is never closed", start) : DCD_OK;
}

/* A variable may hold several items, with white space between them. */
static dcd_code add_items(item_adder *add, const char *text, bool from_variable, void *list,
                          dcd_error *error) {
    if (!from_variable) return add(text, strlen(text), list, error);
    for (text += strspn(text, SPACES); *text;) {
        char item[2 * PATH_MAX] = "";
        size_t length;
        TRY(take_item(&text, item, &length, error));
        TRY(add(item, length, list, error));
    }
    return DCD_OK;
}

static dcd_code apply(const setting *s, const char *text, bool from_variable, config *settings,
                      dcd_error *error) {
    void *field = (char *)settings + s->offset;
    switch (s->kind) {
    case TEXT:
        *(const char **)field = text;
        return DCD_OK;
    case URL:
        ((url_list *)field)->count = 0;
        return config_add_url(text, strlen(text), field, error);
    case URLS:
        return add_items(config_add_url, text, from_variable, field, error);
    case ADDRESS:
        *(const char **)field = text;
        return split_address(text, &(host_and_port){0}, error);
    case CHECKPOINTS:
        return add_items(add_checkpoint, text, from_variable, field, error);
    case SWITCH:
        *(bool *)field = !text || strcmp(text, "1") == 0 || strcasecmp(text, "true") == 0;
        if (*(bool *)field || strcmp(text, "0") == 0 || strcasecmp(text, "false") == 0)
            return DCD_OK;
        return fail(error, DCD_BAD_ARGUMENT, "got '%s', needs 1, 0, true or false", text);
    default:
        return parse_number(s, text, field, error);
    }
}

typedef struct variable_name {
    char text[64];
} variable_name;

static variable_name variable_of(const setting *s) {
    variable_name name;
    snprintf(name.text, sizeof name.text, "DECODED_%s", s->flag);
    for (char *c = name.text; *c; c++) *c = (char)(*c == '-' ? '_' : toupper((unsigned char)*c));
    return name;
}

static dcd_code apply_fallback(const setting *s, config *settings, dcd_error *error) {
    const char *text = getenv(variable_of(s).text);
    if (!text || !text[0]) text = s->initial;
    if (!text || apply(s, text, true, settings, error) == DCD_OK) return DCD_OK;
    error_prefix(error, "%s", variable_of(s).text);
    return DCD_BAD_ARGUMENT;
}

/* systemd takes the quotes off "/my models/main", so a whole value that is a path gets them back.
 */
static void settle_variable(const setting *s) {
    const char *text = getenv(variable_of(s).text);
    if (!text) return;
    text += strspn(text, SPACES);
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1])) length--;
    static checkpoint_list whole;
    whole = (checkpoint_list){0};
    const bool is_path = s->kind == CHECKPOINTS &&
                         add_checkpoint(text, length, &whole, NULL) == DCD_OK &&
                         access(whole.items[0].path, F_OK) == 0;
    const char *quote = !is_path ? "" : strchr(text, '"') ? "'" : "\"";
    char *settled;
    if (asprintf(&settled, "%s%.*s%s", quote, (int)length, text, quote) < 0) return;
    setenv(variable_of(s).text, settled, 1);
    free(settled);
}

static bool is_known_variable(const char *name, size_t length) {
    for (const setting *s = settings_table; s < settings_table + SETTING_COUNT; s++) {
        const variable_name known = variable_of(s);
        if (strlen(known.text) == length && strncmp(name, known.text, length) == 0) return true;
    }
    /* The clients' own. */
    return strstr(name, "DECODED_URL=") == name || strstr(name, "DECODED_BUILD=") == name;
}

void config_settle_variables(void) {
    for (const setting *s = settings_table; s < settings_table + SETTING_COUNT; s++)
        settle_variable(s);
}

void config_report_unknown_variables(void) {
    for (char **entry = environ; *entry; entry++) {
        const size_t length = strcspn(*entry, "=");
        if (strncasecmp(*entry, "DECODED_", strlen("DECODED_")) == 0 &&
            !is_known_variable(*entry, length))
            log_line("warning: %.*s is no setting, and is ignored; see --help", (int)length,
                     *entry);
    }
}

static void print_help(void) {
    puts("usage: decoded [FLAG ...]\n\n"
         "Owns one GPU and serves LLM decode kernels to other processes.\n"
         "Each flag can also be a variable: --max-memory is DECODED_MAX_MEMORY.\n"
         "SIGTERM drains and stops; SIGHUP drains and restarts the engine, keeping all buffers.\n");
    for (const setting *s = settings_table; s < settings_table + SETTING_COUNT; s++) {
        char usage[64];
        snprintf(usage, sizeof usage, "--%s %s", s->flag, s->placeholder ? s->placeholder : "");
        printf("  %-27s%s", usage, s->help);
        if (s->initial) printf(" (default: %s)", s->initial);
        putchar('\n');
    }
    puts("  --help, --version");
}

dcd_code config_parse(int argc, char **argv, config *settings, bool *finished, dcd_error *error) {
    struct option options[SETTING_COUNT + 3] = {
        [HELP] = {"help", no_argument, NULL, 'h'}, [VERSION] = {"version", no_argument, NULL, 'V'}};
    bool given[SETTING_COUNT] = {false};
    for (int i = 0; i < SETTING_COUNT; i++)
        options[i] =
            (struct option){settings_table[i].flag, settings_table[i].kind != SWITCH, NULL, 0};
    *settings = (config){.words = argv};
    opterr = 0;
    int index, letter;
    while ((letter = getopt_long(argc, argv, ":h", options, &index)) != -1) {
        *finished = letter == 'h' || letter == 'V';
        if (letter == 'h') print_help();
        if (letter == 'V') puts("decoded " DECODED_VERSION);
        if (*finished) return DCD_OK;
        if (letter != 0)
            return fail(error, DCD_BAD_ARGUMENT, "%s %s; see --help", argv[optind - 1],
                        letter == ':' ? "needs a value" : "is not a flag");
        given[index] = true;
        if (apply(&settings_table[index], optarg, false, settings, error) != DCD_OK) {
            error_prefix(error, "--%s", settings_table[index].flag);
            return DCD_BAD_ARGUMENT;
        }
    }
    if (optind < argc)
        return fail(error, DCD_BAD_ARGUMENT, "'%s' is not a flag; see --help", argv[optind]);
    for (int i = 0; i < SETTING_COUNT; i++)
        if (!given[i]) TRY(apply_fallback(&settings_table[i], settings, error));
    TRY(config_settle_urls(settings, error));
    if (settings->load.count + settings->model.count == 0 || config_local_url(settings))
        return DCD_OK;
    return fail(error, DCD_BAD_ARGUMENT, "--%s needs an ipc:// URL among --listen",
                settings->load.count ? "load" : "model");
}

void config_fit_device(config *settings, uint64_t memory_bytes, bool is_cpu) {
    if (!settings->max_memory) settings->max_memory = memory_bytes / 100 * (is_cpu ? 50 : 95);
    if (!settings->max_client_memory) settings->max_client_memory = settings->max_memory;
    if (!settings->max_work) settings->max_work = UINT64_C(1) << (is_cpu ? 37 : 45);
}
