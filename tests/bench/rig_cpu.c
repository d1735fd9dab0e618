/* The CPU's rig: one thread that waits for the stream and then does the work itself. It lets the
 * benchmark be tested anywhere; its inputs stay in the cache and its floor is one core's, so its
 * figures are no measure of speed. */
#include "tests/bench/rig.h"

#include <time.h>

static double marks_us[RIG_MAX_REPLAYS + 1];
static const backend *cpu;
static volatile uint64_t sink;

static dcd_code open_cpu(const device_info *device, dcd_error *error) {
    (void)device;
    return backend_load("cpu", &cpu, error);
}

static dcd_code fill(backend_stream *stream, uint32_t *words, uint64_t count, fill_spec spec,
                     uint32_t seed, dcd_error *error) {
    TRY(cpu->stream_wait(stream, error));
    for (uint64_t i = 0; i < count; i++) words[i] = fill_word(spec, seed, i);
    return DCD_OK;
}

static dcd_code move(backend_stream *stream, int plain_kernel, traffic bytes, dcd_error *error) {
    (void)plain_kernel;
    TRY(cpu->stream_wait(stream, error));
    uint64_t *words = (uint64_t *)bytes.data;
    uint64_t sum = 0;
    for (uint64_t i = 0; i < bytes.read_bytes / 8; i++) sum ^= words[i];
    for (uint64_t i = 0; i < bytes.written_bytes / 8; i++) words[i] = sum + i;
    sink = sum;
    return DCD_OK;
}

static dcd_code mark(backend_stream *stream, int index, dcd_error *error) {
    TRY(cpu->stream_wait(stream, error));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    marks_us[index] = (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
    return DCD_OK;
}

static dcd_code interval(int index, double *us, dcd_error *error) {
    (void)error;
    *us = marks_us[index + 1] - marks_us[index];
    return DCD_OK;
}

const rig cpu_rig = {
    .plain_kernels = 1,
    .replays = 3,
    .open = open_cpu,
    .fill = fill,
    .move = move,
    .mark = mark,
    .interval = interval,
};
