/* The CPU back end with a GPU's ways of failing. While the file $FAULT_FOLDER/hang exists a launch
 * blocks in the driver, and while $FAULT_FOLDER/lost does, work never finishes and the device
 * reports a sticky error. The file `endless` is used up by the next launch, which never ends.
 * While `absent` exists, the device cannot be opened.
 * While `compile` exists, the end of a capture blocks.
 * A blocked launch makes the file `hanging`. `stuck` is to an allocation as `endless` to a launch.
 */
#include "kernels/cpu/cpu.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const backend *decoded_backend(void);

static const char *file_of(const char *fault) {
    static _Thread_local char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", getenv("FAULT_FOLDER"), fault);
    return path;
}

static bool is_set(const char *fault) { return access(file_of(fault), F_OK) == 0; }

static void hang_if_told(void) {
    if (is_set("hang")) close(creat(file_of("hanging"), S_IRUSR | S_IWUSR));
    while (is_set("hang")) usleep(1000);
}

static dcd_code launch_graph(backend_stream *stream, backend_graph *graph, dcd_error *error) {
    hang_if_told();
    return cpu_backend.graph_launch(stream, graph, error);
}

static dcd_code signal_or_fail(backend_stream *stream, uint32_t *flag, uint32_t value,
                               dcd_error *error) {
    hang_if_told();
    if (is_set("lost") || unlink(file_of("endless")) == 0) return DCD_OK;
    return cpu_backend.signal(stream, flag, value, error);
}

static dcd_code health(backend_stream *stream, dcd_error *error) {
    if (is_set("lost")) return fail(error, DCD_DEVICE_ERROR, "an illegal address was used");
    return cpu_backend.stream_health(stream, error);
}

static dcd_code create_slab(memory_kind kind, uint64_t size, slab_mapping *slab, dcd_error *error) {
    if (unlink(file_of("stuck")) == 0)
        for (;;) pause();
    return cpu_backend.slab_create(kind, size, slab, error);
}

static dcd_code open_device(int ordinal, device_info *device, dcd_error *error) {
    if (is_set("absent")) return fail(error, DCD_DEVICE_ERROR, "the device is absent");
    return cpu_backend.open(ordinal, device, error);
}

static dcd_code end_capture(backend_stream *stream, backend_graph **graph, dcd_error *error) {
    while (is_set("compile")) usleep(1000);
    return cpu_backend.capture_end(stream, graph, error);
}

const backend *decoded_backend(void) {
    static backend table;
    table = cpu_backend;
    table.name = "faulty";
    table.open = open_device;
    table.capture_end = end_capture;
    table.graph_launch = launch_graph;
    table.slab_create = create_slab;
    table.signal = signal_or_fail;
    table.stream_health = health;
    return &table;
}
