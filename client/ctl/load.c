/* decodectl load: streams a checkpoint into the daemon through one small buffer, and then publishes
 * all its names in one step. Until then the memory is this client's own, and goes when it does. */
#include "client/ctl/command.h"
#include "client/ctl/plan.h"
#include "proto/layout.h"

#include <inttypes.h>
#include <unistd.h>

enum { LOAD_PREFIX, LOAD_REPLACE, LOAD_MAPPABLE, LOAD_RAW };
enum { CHUNK_BYTES = 16 << 20, BAR_WIDTH = 30, REDRAW_NS = 100000000 };

typedef struct progress {
    bool shown;
    uint64_t done, total, started_ns, drawn_ns;
} progress;

typedef struct loader {
    dcd_client *client;
    dcd_memory memory;
    progress bar;
    uint8_t *chunk;
    size_t filled;   /* of the chunk */
    uint64_t stored; /* of the block */
} loader;

static void erase_bar(const progress *bar) {
    if (bar->shown) fputs("\r\033[K", stderr);
}

static void advance(progress *bar, uint64_t bytes) {
    bar->done += bytes;
    const uint64_t now = now_ns();
    if (!bar->shown || (now - bar->drawn_ns < REDRAW_NS && bar->done < bar->total)) return;
    bar->drawn_ns = now;
    const double fraction = (double)bar->done / (double)bar->total;
    const double rate = (double)bar->done * 1e9 / (double)(now - bar->started_ns + 1);
    char cells[BAR_WIDTH + 1] = "";
    memset(cells, '#', (size_t)(fraction * BAR_WIDTH));
    fprintf(stderr, "\r[%-*s] %3.0f%%  %s of %s  %s/s\033[K", BAR_WIDTH, cells, fraction * 100,
            size_to_text(bar->done).text, size_to_text(bar->total).text,
            size_to_text((uint64_t)rate).text);
}

static dcd_code flush(loader *load, const block *whole, dcd_error *error) {
    if (load->filled == 0) return DCD_OK;
    TRY(dcd_write(load->client, whole->buffer, load->stored, load->chunk, load->filled, error));
    advance(&load->bar, load->filled);
    load->stored += load->filled;
    load->filled = 0;
    return DCD_OK;
}

/* The bits that are all set in a NaN; 0 for a tensor that is not one of scale bytes. */
static uint8_t nan_bits(const block *whole) {
    const dcd_dtype dtype = whole->layout.dtype;
    if (dtype == DCD_E8M0) return 0xFF;
    return whole->has_scales || (dtype == DCD_E4M3 && strstr(whole->name, "scale")) ? 0x7F : 0;
}

/* Small members share a chunk, so that an expert's scalar does not cost a round trip. */
static dcd_code store_member(loader *load, const block *whole, const stored_tensor *tensor,
                             dcd_error *error) {
    const uint8_t bits = nan_bits(whole);
    uint64_t nans = 0, first_nan = 0;
    for (uint64_t done = 0; done < tensor->size;) {
        const size_t room = CHUNK_BYTES - load->filled;
        const size_t size = tensor->size - done < room ? tensor->size - done : room;
        uint8_t *bytes = load->chunk + load->filled;
        TRY(safetensors_read(tensor, done, bytes, size, error));
        for (size_t i = 0; bits && i < size; i++)
            if ((bytes[i] & bits) == bits && nans++ == 0) first_nan = done + i;
        done += size;
        load->filled += size;
        if (load->filled == CHUNK_BYTES) TRY(flush(load, whole, error));
    }
    if (nans == 0) return DCD_OK;
    erase_bar(&load->bar);
    warn("'%s' has NaN in %" PRIu64 " of its scale bytes, first at %" PRIu64
         "; the outputs that use them will be NaN",
         tensor->name, nans, first_nan);
    return DCD_OK;
}

static dcd_code store_alpha(loader *load, const block *alpha, dcd_error *error) {
    const size_t total = (size_t)layout_count(&alpha->layout), run = total / alpha->count;
    for (size_t i = 0; i < total; i++) {
        memcpy(load->chunk + load->filled, &alpha->values[i / run], sizeof(float));
        load->filled += sizeof(float);
        if (load->filled == CHUNK_BYTES) TRY(flush(load, alpha, error));
    }
    return DCD_OK;
}

static dcd_code store_block(loader *load, block *whole, dcd_error *error) {
    const uint64_t size = (uint64_t)layout_bytes(&whole->layout);
    TRY(dcd_alloc(load->client, load->memory, size ? size : 1, &whole->buffer, error));
    load->stored = 0;
    if (whole->values) TRY(store_alpha(load, whole, error));
    for (size_t i = 0; whole->members && i < whole->count; i++)
        TRY(store_member(load, whole, whole->members[i].tensor, error));
    return flush(load, whole, error);
}

static dcd_code store_all(loader *load, const load_plan *plan, dcd_error *error) {
    load->bar = (progress){.shown = isatty(STDERR_FILENO), .started_ns = now_ns()};
    for (const block *each = plan->blocks; each; each = each->hh.next)
        load->bar.total += (uint64_t)layout_bytes(&each->layout);
    load->chunk = allocate(CHUNK_BYTES, 1);
    dcd_code code = DCD_OK;
    for (block *each = plan->blocks; each && code == DCD_OK; each = each->hh.next) {
        code = store_block(load, each, error);
        if (code != DCD_OK) error_prefix(error, "%.200s", each->name);
    }
    free(load->chunk);
    erase_bar(&load->bar);
    return code;
}

typedef struct name_check {
    const load_plan *plan;
    dcd_code code;
    dcd_error *error;
} name_check;

static int check_name(const dcd_entry *entry, void *context) {
    name_check *check = context;
    if (plan_find_label(check->plan, entry->name))
        check->code = fail(check->error, DCD_EXISTS,
                           "'%s' is already published; use --replace or --prefix", entry->name);
    return check->code != DCD_OK;
}

/* The publish would refuse a taken name only after all the reading. */
static dcd_code check_names(dcd_client *client, const load_plan *plan, dcd_error *error) {
    name_check check = {plan, DCD_OK, error};
    TRY(dcd_list(client, plan->prefix, check_name, &check, error));
    return check.code;
}

static dcd_code publish(dcd_client *client, const load_plan *plan, unsigned flags,
                        dcd_error *error) {
    const char **names = allocate(HASH_COUNT(plan->labels), sizeof *names);
    dcd_tensor *tensors = allocate(HASH_COUNT(plan->labels), sizeof *tensors);
    size_t count = 0;
    for (const label *each = plan->labels; each; each = each->hh.next) {
        names[count] = each->name;
        tensors[count++] = label_tensor(each);
    }
    const dcd_code code = dcd_publish(client, names, tensors, count, flags, error);
    free(names);
    free(tensors);
    return code;
}

static dcd_code load_files(const invocation *given, dcd_client *client, const checkpoint *files,
                           load_plan *plan, dcd_error *error) {
    const bool raw = given->flags[LOAD_RAW], replace = given->flags[LOAD_REPLACE];
    const bool mappable = given->flags[LOAD_MAPPABLE];
    loader load = {.client = client,
                   .memory = mappable ? DCD_MEMORY_MAPPABLE_WEIGHTS : DCD_MEMORY_WEIGHTS};
    TRY(plan_tensors(plan, files, !raw, error));
    if (!raw) TRY(plan_layers(plan, error));
    if (!replace) TRY(check_names(client, plan, error));
    TRY(store_all(&load, plan, error));
    TRY(publish(client, plan,
                (replace ? DCD_PUBLISH_REPLACE : 0) | (mappable ? DCD_PUBLISH_MAPPABLE : 0),
                error));

    size_t tensors = 0;
    for (size_t i = 0; i < files->count; i++) tensors += files->files[i].count;
    printf("Published %s in %.1f s. Tensors: %zu, layers: %zu, stacks of experts: %zu.\n",
           size_to_text(load.bar.total).text, (double)(now_ns() - load.bar.started_ns) / 1e9,
           tensors, plan->layers, plan->stacks);
    return DCD_OK;
}

static dcd_code run_load(const invocation *given, dcd_client *client, dcd_error *error) {
    load_plan plan = {.prefix = given->flags[LOAD_PREFIX] ? given->flags[LOAD_PREFIX] : ""};
    checkpoint files;
    dcd_code code = checkpoint_open(given->arguments[0], &files, error);
    if (code == DCD_OK) code = load_files(given, client, &files, &plan, error);
    plan_free(&plan);
    checkpoint_close(&files);
    return code;
}

const command load_command = {
    .name = "load",
    .usage = "FILE|FOLDER",
    .summary = "Publish the tensors and layers of a checkpoint",
    .details =
        "Takes a safetensors file, or a folder of them with its index. Each tensor is published\n"
        "under its own name. Each NVFP4 or 16-bit linear layer can also be used by its name,\n"
        "as in w=@model.layers.0.mlp.up_proj, and tensors named experts.N.* are stacked as\n"
        "experts.*. Either everything is published, or nothing is.",
    .least = 1,
    .most = 1,
    .flags = {[LOAD_PREFIX] = {"prefix", "TEXT", "put this before every name"},
              [LOAD_REPLACE] = {"replace", NULL, "take over names that exist"},
              [LOAD_MAPPABLE] = {"mappable", NULL, "let this user's processes map it read-only"},
              [LOAD_RAW] = {"raw", NULL, "make no layers and stack no experts"}},
    .run_connected = run_load,
};
