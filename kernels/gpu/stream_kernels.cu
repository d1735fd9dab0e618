// The kernels behind a back end's copy_spans, zero_counters, signal and stamp.
#include "kernels/gpu/platform.cuh"
#include "kernels/gpu/runtime.h"

#include <algorithm>

namespace stream_kernels {

constexpr uint64_t THREADS = 256, MAX_BLOCKS = 256;

struct Spans {
    copy_span span[MAX_COPY_SPANS];
};

// The widest access that both ends allow.
__host__ __device__ inline uint64_t unit_of(const copy_span &span) {
    const auto bits = reinterpret_cast<uintptr_t>(span.dst) | reinterpret_cast<uintptr_t>(span.src);
    if (bits % 16 == 0) return 16;
    return bits % 4 == 0 ? 4 : 1;
}

// Copies the whole units from byte `start` on, and returns where they end.
template <class Unit> DEVICE uint64_t copy_units(const copy_span &span, uint64_t start) {
    const uint64_t end = span.bytes / sizeof(Unit);
    const uint64_t thread = blockIdx.x * THREADS + threadIdx.x;
    for (uint64_t i = start / sizeof(Unit) + thread; i < end; i += gridDim.x * THREADS)
        static_cast<Unit *>(span.dst)[i] = static_cast<const Unit *>(span.src)[i];
    return end * sizeof(Unit);
}

// Grid: (parts of a span, spans). A thread has one access where it can, since one end is often
// host memory, a microsecond away.
static __global__ void copy_spans(const __grid_constant__ Spans spans) {
    const copy_span span = spans.span[blockIdx.y];
    start_next_grid();
    wait_for_previous_grid();
    uint64_t done = 0;
    if (unit_of(span) == 16) done = copy_units<uint4>(span, done);
    if (unit_of(span) == 4) done = copy_units<uint32_t>(span, done);
    copy_units<uint8_t>(span, done);
}

// A memset would keep the kernels on both sides of it from overlapping, which costs 1 to 3 us.
static __global__ void zero(uint8_t *dst, uint64_t bytes) {
    start_next_grid();
    wait_for_previous_grid();
    for (uint64_t i = blockIdx.x * THREADS + threadIdx.x; i < bytes; i += gridDim.x * THREADS)
        dst[i] = 0;
}

// It ends a job, and does not let the next job's kernels start early.
static __global__ void signal(volatile uint32_t *flag, uint32_t value) {
    wait_for_previous_grid();
    __threadfence_system();
    *flag = value;
}

static __global__ void stamp(uint64_t *time) {
    start_next_grid();
    wait_for_previous_grid();
    *time = clock_ns();
}

} // namespace stream_kernels

dcd_code gpu_prepare_stream_kernels(const device_info *device, dcd_error *error) {
    TRY(prepare_kernel(stream_kernels::copy_spans, device, error));
    TRY(prepare_kernel(stream_kernels::zero, device, error));
    TRY(prepare_kernel(stream_kernels::stamp, device, error));
    return prepare_kernel(stream_kernels::signal, device, error);
}

dcd_code gpu_launch_copy_spans(backend_stream *stream, const copy_span *spans, int count,
                               dcd_error *error) {
    using namespace stream_kernels;
    Spans all = {};
    uint64_t blocks = 0;
    for (int i = 0; i < count; i++) {
        all.span[i] = spans[i];
        blocks = std::max(blocks, divide_up(spans[i].bytes, unit_of(spans[i]) * THREADS));
    }
    if (blocks == 0) return DCD_OK;
    LaunchShape shape = {dim3(std::min(blocks, MAX_BLOCKS), count), THREADS};
    shape.dependent = true;
    return launch_kernel(copy_spans, shape, stream, error, all);
}

dcd_code gpu_launch_zero(backend_stream *stream, void *dst, uint64_t bytes, dcd_error *error) {
    using namespace stream_kernels;
    LaunchShape shape = {dim3(std::min(divide_up(bytes, THREADS), MAX_BLOCKS)), THREADS};
    shape.dependent = true;
    return launch_kernel(zero, shape, stream, error, static_cast<uint8_t *>(dst), bytes);
}

dcd_code gpu_launch_signal(backend_stream *stream, uint32_t *flag, uint32_t value,
                           dcd_error *error) {
    LaunchShape shape = {1, 1};
    shape.dependent = true;
    return launch_kernel(stream_kernels::signal, shape, stream, error, flag, value);
}
dcd_code gpu_launch_stamp(backend_stream *stream, uint64_t *time, dcd_error *error) {
    LaunchShape shape = {1, 1};
    shape.dependent = true;
    return launch_kernel(stream_kernels::stamp, shape, stream, error, time);
}
