/* decodectl load. */
#include "client/ctl/command.h"
#include "client/ctl/progress.h"

#include <inttypes.h>

enum { LOAD_PREFIX, LOAD_REPLACE, LOAD_MAPPABLE, LOAD_RAW };

static dcd_code run_load(const invocation *given, dcd_client *client, dcd_error *error) {
    const char *const *flags = given->flags;
    progress_bar bar;
    const dcd_load_options options =
        DCD_LOAD_OPTIONS(.prefix = flags[LOAD_PREFIX], .raw = flags[LOAD_RAW] != NULL,
                         .flags = (flags[LOAD_REPLACE] ? DCD_PUBLISH_REPLACE : 0) |
                                  (flags[LOAD_MAPPABLE] ? DCD_PUBLISH_MAPPABLE : 0),
                         .observer = progress_start(&bar));
    dcd_load_summary loaded;
    const dcd_code code = dcd_load(client, given->arguments[0], &options, &loaded, error);
    const double seconds = progress_end(&bar);
    TRY(code);
    printf("Published %s in %.1f s. Tensors: %" PRIu64 ", layers: %" PRIu64
           ", stacks of experts: %" PRIu64 ".",
           size_to_text(loaded.bytes).text, seconds, loaded.tensors, loaded.layers, loaded.stacks);
    if (loaded.refused_layers) printf(" Refused layers: %" PRIu64 ".", loaded.refused_layers);
    putchar('\n');
    return DCD_OK;
}

const command load_command = {
    .name = "load",
    .usage = "FILE|FOLDER",
    .summary = "Publish the tensors and layers of a checkpoint",
    .details =
        "Takes a safetensors file, or a model's folder. Each tensor is published under its own\n"
        "name. Each NVFP4, e4m3 or 16-bit linear layer can also be used by its name, as in\n"
        "w=@model.layers.0.mlp.up_proj, and tensors named experts.N.* are stacked as experts.*.\n"
        "A layer that is not wholly understood is refused with the cause, and the others load.",
    .least = 1,
    .most = 1,
    .flags = {[LOAD_PREFIX] = {"prefix", "TEXT", "put this before every name"},
              [LOAD_REPLACE] = {"replace", NULL, "take over names that exist"},
              [LOAD_MAPPABLE] = {"mappable", NULL, "let this user's processes map it read-only"},
              [LOAD_RAW] = {"raw", NULL, "make no layers and stack no experts"}},
    .run_connected = run_load,
};
