/* A GPU's rig: events for a clock, and one plain kernel in several launch shapes for the floor. */
#include "tests/bench/rig.h"

#ifdef DECODED_HIP_LANGUAGE
#include "tests/bench/rig_hip.cuh"
#else
#include <cuda_runtime.h>
#endif

__device__ uint32_t sink; // visible outside, or clang would drop it and the loads with it

// An emulator has no cache to get past, and is too slow to fill so much.
#ifndef RIG_ROTATION
#define RIG_ROTATION 4, 1 << 30
#endif

namespace {

constexpr int THREADS = 256;
constexpr int LOADS = 4; // of 16 bytes, in flight for each thread
constexpr int TILE = THREADS * LOADS;

struct PlainKernel {
    int blocks_per_processor; // 0: one block for each tile
    bool streaming;           // loads are marked as used once
};
constexpr PlainKernel PLAIN_KERNELS[] = {{0, true}, {8, true}, {4, true}, {0, false}};

cudaEvent_t marks[RIG_MAX_REPLAYS + 1];
int processors;

__global__ void fill_words(uint32_t *words, uint64_t count, fill_spec spec, uint32_t seed) {
    const uint64_t step = uint64_t{gridDim.x} * THREADS;
    for (uint64_t i = uint64_t{blockIdx.x} * THREADS + threadIdx.x; i < count; i += step)
        words[i] = fill_word(spec, seed, i);
}

template <bool STREAMING>
__global__ void __launch_bounds__(THREADS)
    move_vectors(uint4 *vectors, uint64_t read, uint64_t written) {
    const uint64_t count = read > written ? read : written;
    const uint64_t step = uint64_t{gridDim.x} * TILE;
    uint32_t sum = 0;
    for (uint64_t first = uint64_t{blockIdx.x} * TILE + threadIdx.x; first < count; first += step) {
        uint4 values[LOADS] = {};
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            const uint64_t i = first + load * THREADS;
            if (i < read) values[load] = STREAMING ? __ldcs(vectors + i) : vectors[i];
        }
#pragma unroll
        for (int load = 0; load < LOADS; load++) {
            const uint64_t i = first + load * THREADS;
            const uint4 value = values[load];
            sum ^= value.x ^ value.y ^ value.z ^ value.w;
            // The noise keeps what is written but never read from being zeros.
            const uint32_t noise = static_cast<uint32_t>(i) * 0x9E3779B9U;
            if (i < written)
                vectors[i] = {value.x + noise, value.y - noise, value.z ^ noise, value.w + ~noise};
        }
    }
    if (sum == 0x12345678) sink = sum; // keeps the loads
}

dcd_code checked(cudaError_t status, dcd_error *error) {
    if (status == cudaSuccess) return DCD_OK;
    return fail(error, DCD_DEVICE_ERROR, "%s", cudaGetErrorString(status));
}

cudaStream_t native(backend_stream *stream) { return reinterpret_cast<cudaStream_t>(stream); }

template <class... Parameters>
dcd_code launch(void (*kernel)(Parameters...), int blocks, backend_stream *stream, dcd_error *error,
                Parameters... arguments) {
    void *addresses[] = {&arguments...};
    return checked(cudaLaunchKernel(kernel, blocks, THREADS, addresses, 0, native(stream)), error);
}

dcd_code open_gpu(const device_info *device, dcd_error *error) {
    processors = device->processors;
    TRY(checked(cudaSetDevice(device->ordinal), error));
    for (cudaEvent_t &event : marks) TRY(checked(cudaEventCreate(&event), error));
    return DCD_OK;
}

dcd_code fill(backend_stream *stream, uint32_t *words, uint64_t count, fill_spec spec,
              uint32_t seed, dcd_error *error) {
    return launch(fill_words, processors * 8, stream, error, words, count, spec, seed);
}

dcd_code move(backend_stream *stream, int plain_kernel, traffic bytes, dcd_error *error) {
    const PlainKernel &plain = PLAIN_KERNELS[plain_kernel];
    const uint64_t read = bytes.read_bytes / sizeof(uint4);
    const uint64_t written = bytes.written_bytes / sizeof(uint4);
    int blocks = static_cast<int>(((read > written ? read : written) + TILE - 1) / TILE);
    const int resident = plain.blocks_per_processor * processors;
    if (resident > 0 && resident < blocks) blocks = resident;

    const auto kernel = plain.streaming ? move_vectors<true> : move_vectors<false>;
    return launch(kernel, blocks, stream, error, reinterpret_cast<uint4 *>(bytes.data), read,
                  written);
}

dcd_code mark(backend_stream *stream, int index, dcd_error *error) {
    return checked(cudaEventRecord(marks[index], native(stream)), error);
}

dcd_code interval(int index, double *us, dcd_error *error) {
    float ms = 0;
    TRY(checked(cudaEventElapsedTime(&ms, marks[index], marks[index + 1]), error));
    *us = ms * 1e3;
    return DCD_OK;
}

} // namespace

const rig *decoded_rig() {
    static const rig gpu_rig = {
        true,
        COUNT_OF(PLAIN_KERNELS),
        RIG_MAX_REPLAYS,
        RIG_ROTATION,
        open_gpu,
        fill,
        move,
        mark,
        interval,
    };
    return &gpu_rig;
}
