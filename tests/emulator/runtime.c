/* The device, streams, graphs and events. A stream runs each task at once, unless it is capturing.
 */
#include "tests/emulator/emulator.h"

#include <hip/hip_runtime_api.h>
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <utlist.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"

enum { MOST_KERNELS = 128, MOST_ARGUMENT_BYTES = 4096, ARGUMENT_ALIGNMENT = 16 };

emulated_machine emulated;
static _Atomic hipError_t lost; /* once a kernel has failed */
static _Thread_local hipError_t last_error;

/* ---- The device ---- */

static const char *setting(const char *name, const char *fallback) {
    const char *value = getenv(name);
    return value ? value : fallback;
}

/* gfx950 has OCP e4m3fn, and gfx942 e4m3fnuz. */
static float read_fp8(int code, bool ocp) {
    if (ocp ? (code & 0x7F) == 0x7F : code == 0x80) return NAN;
    const int exponent = code >> 3 & 15, mantissa = code & 7, bias = ocp ? 7 : 8;
    const float magnitude =
        exponent ? ldexpf(8 + mantissa, exponent - bias - 3) : ldexpf(mantissa, 1 - bias - 3);
    return code & 0x80 ? -magnitude : magnitude;
}

__attribute__((constructor)) static void power_on(void) {
    char *rest;
    emulated.chip = setting("EMULATED_CHIP", "gfx942");
    emulated.gfx950 = strcmp(emulated.chip, "gfx950") == 0;
    emulated.units = (int)strtol(setting("EMULATED_UNITS", "7"), NULL, 10);
    const long major = strtol(setting("EMULATED_ROCM", "7.1"), &rest, 10);
    const long minor = *rest ? strtol(rest + 1, &rest, 10) : 0;
    emulated.rocm = (int)ROCM_VERSION(major, minor, *rest ? strtol(rest + 1, NULL, 10) : 0);
    emulated.old_driver = strcmp(setting("EMULATED_DRIVER", ""), "old") == 0;
    emulated.lds_bytes = (emulated.gfx950 ? 160 : 64) << 10;
    emulated.memory_bytes = (size_t)16 << 30;
    for (int code = 0; code < 256; code++) emulated.fp8[code] = read_fp8(code, emulated.gfx950);
}

int emulator_fail(int status) {
    if (status != hipSuccess && emulated.rocm >= ROCM_VERSION(7, 0, 0)) last_error = status;
    return status;
}

hipError_t hipGetLastError(void) {
    const hipError_t status = last_error;
    last_error = hipSuccess;
    return status;
}

hipError_t hipGetDeviceCount(int *count) {
    *count = strcmp(setting("HIP_VISIBLE_DEVICES", "0"), "0") == 0;
    return *count ? hipSuccess : emulator_fail(hipErrorNoDevice);
}

hipError_t hipRuntimeGetVersion(int *runtimeVersion) {
    *runtimeVersion = emulated.rocm;
    return hipSuccess;
}

hipError_t hipSetDevice(int deviceId) {
    return deviceId == 0 ? hipSuccess : emulator_fail(hipErrorInvalidDevice);
}

hipError_t hipGetDevice(int *deviceId) {
    *deviceId = 0;
    return hipSuccess;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *prop, int deviceId) {
    *prop = (hipDeviceProp_t){.name = "emulator",
                              .totalGlobalMem = emulated.memory_bytes,
                              .sharedMemPerBlock = emulated.lds_bytes,
                              .multiProcessorCount = emulated.units};
    snprintf(prop->gcnArchName, sizeof prop->gcnArchName, "%s:sramecc+:xnack-", emulated.chip);
    return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) {
    for (int i = 0; i < 16; i++) uuid->bytes[i] = "0123456789abcdef"[i];
    return hipSuccess;
}

const char *hipGetErrorString(hipError_t hipError) {
    static _Thread_local char text[32];
    snprintf(text, sizeof text, "HIP error %d", hipError);
    return text;
}

/* ---- Tasks ---- */

typedef struct known_kernel {
    const void *function;
    const kernel_signature *signature;
    atomic_uint runs;
} known_kernel;

static known_kernel kernels[MOST_KERNELS];

/* Adds it if a signature is given. */
static known_kernel *find_kernel(const void *function, const kernel_signature *signature) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    known_kernel *k = kernels;
    while (k < kernels + MOST_KERNELS - 1 && k->function && k->function != function) k++;
    if (!k->function && signature) *k = (known_kernel){function, signature, 0};
    if (k->function != function) k = NULL;
    pthread_mutex_unlock(&lock);
    return k;
}

void emulator_register(const void *kernel, const kernel_signature *signature) {
    find_kernel(kernel, signature);
}

typedef struct task {
    _Alignas(ARGUMENT_ALIGNMENT) char arguments[MOST_ARGUMENT_BYTES];
    size_t offsets[MOST_ARGUMENTS];
    known_kernel *kernel;
    kernel_launch launch;
    /* Without a kernel: a copy, or without a source a fill. */
    void *dst;
    const void *src;
    size_t bytes;
    int fill;
    struct task *prev, *next;
} task;

struct ihipStream_t {
    bool capturing;
    task *captured;
};

static void run(task *t) {
    if (lost) return;
    if (!t->kernel) {
        if (t->src)
            memmove(t->dst, t->src, t->bytes);
        else
            memset(t->dst, t->fill, t->bytes);
        return;
    }
    void *arguments[MOST_ARGUMENTS];
    for (int i = 0; i < MOST_ARGUMENTS; i++) arguments[i] = t->arguments + t->offsets[i];
    kernel_launch launch = t->launch;
    launch.arguments = arguments;
    launch.backwards = t->kernel->runs++ % 2;
    if (!emulator_run(&launch)) lost = hipErrorLaunchFailure;
}

static hipError_t append(task **list, const task *t) {
    task *copy = malloc(sizeof *copy);
    if (!copy) return emulator_fail(hipErrorOutOfMemory);
    *copy = *t;
    DL_APPEND(*list, copy);
    return hipSuccess;
}

static hipError_t enqueue(hipStream_t stream, task *t) {
    if (stream && stream->capturing) return append(&stream->captured, t);
    run(t);
    return hipSuccess;
}

hipError_t hipFuncGetAttributes(struct hipFuncAttributes *attr, const void *func) {
    return find_kernel(func, NULL) ? hipSuccess : emulator_fail(hipErrorInvalidDeviceFunction);
}

hipError_t hipLaunchKernel(const void *function_address, dim3 numBlocks, dim3 dimBlocks,
                           void **args, size_t sharedMemBytes, hipStream_t stream) {
    task t = {.kernel = find_kernel(function_address, NULL)};
    if (!t.kernel) return emulator_fail(hipErrorInvalidDeviceFunction);
    const uint64_t threads = (uint64_t)numBlocks.x * dimBlocks.x;
    if (threads == 0 || threads > UINT32_MAX || numBlocks.y == 0 ||
        dimBlocks.x > MOST_BLOCK_THREADS || sharedMemBytes > emulated.lds_bytes)
        return emulator_fail(hipErrorInvalidConfiguration);
    const kernel_signature *signature = t.kernel->signature;
    t.launch = (kernel_launch){.kernel = function_address,
                               .signature = signature,
                               .blocks = {numBlocks.x, numBlocks.y},
                               .threads = dimBlocks.x,
                               .lds_bytes = sharedMemBytes};
    for (size_t i = 0, used = 0; i < (size_t)signature->count; i++) {
        const size_t size = signature->sizes[i];
        if (used + size > MOST_ARGUMENT_BYTES) return emulator_fail(hipErrorInvalidValue);
        memcpy(t.arguments + used, args[i], size);
        t.offsets[i] = used;
        used += (size + ARGUMENT_ALIGNMENT - 1) / ARGUMENT_ALIGNMENT * ARGUMENT_ALIGNMENT;
    }
    return enqueue(stream, &t);
}

hipError_t hipMemcpyAsync(void *dst, const void *src, size_t sizeBytes, hipMemcpyKind kind,
                          hipStream_t stream) {
    return enqueue(stream, &(task){.dst = dst, .src = src, .bytes = sizeBytes});
}

hipError_t hipMemsetAsync(void *dst, int value, size_t sizeBytes, hipStream_t stream) {
    return enqueue(stream, &(task){.dst = dst, .bytes = sizeBytes, .fill = value});
}

hipError_t hipMemcpy(void *dst, const void *src, size_t sizeBytes, hipMemcpyKind kind) {
    return hipMemcpyAsync(dst, src, sizeBytes, kind, NULL);
}

/* ---- Streams ---- */

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned int flags) {
    *stream = calloc(1, sizeof **stream);
    return *stream ? hipSuccess : emulator_fail(hipErrorOutOfMemory);
}

hipError_t hipStreamDestroy(hipStream_t stream) {
    free(stream);
    return hipSuccess;
}

hipError_t hipStreamQuery(hipStream_t stream) {
    return stream && stream->capturing ? emulator_fail(hipErrorStreamCaptureUnsupported)
                                       : emulator_fail(lost);
}

hipError_t hipStreamSynchronize(hipStream_t stream) { return hipStreamQuery(stream); }
hipError_t hipDeviceSynchronize(void) { return emulator_fail(lost); }

/* As in ROCm 6.2, these two run even during a capture. */
hipError_t hipStreamWriteValue32(hipStream_t stream, void *ptr, uint32_t value,
                                 unsigned int flags) {
    *(_Atomic uint32_t *)ptr = value;
    return hipSuccess;
}

hipError_t hipStreamWaitValue32(hipStream_t stream, void *ptr, uint32_t value, unsigned int flags,
                                uint32_t mask) {
    if (flags != hipStreamWaitValueEq) return emulator_fail(hipErrorNotSupported);
    while ((*(_Atomic uint32_t *)ptr & mask) != value) sched_yield();
    return hipSuccess;
}

/* ---- Graphs. Either kind is a list of tasks ---- */

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
    if (!stream || stream->capturing) return emulator_fail(hipErrorIllegalState);
    *stream = (struct ihipStream_t){.capturing = true};
    return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *pCaptureStatus) {
    *pCaptureStatus =
        stream && stream->capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
    return hipSuccess;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) { return hipSuccess; }

static hipError_t new_graph(task *tasks, task ***graph) {
    *graph = malloc(sizeof(task *));
    if (*graph) **graph = tasks;
    return *graph ? hipSuccess : emulator_fail(hipErrorOutOfMemory);
}

static hipError_t destroy_graph(task **graph) {
    task *t, *next;
    DL_FOREACH_SAFE (*graph, t, next) free(t);
    free(graph);
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *pGraph) {
    if (!stream || !stream->capturing) return emulator_fail(hipErrorIllegalState);
    stream->capturing = false;
    return new_graph(stream->captured, (task ***)pGraph);
}

hipError_t hipGraphInstantiate(hipGraphExec_t *pGraphExec, hipGraph_t graph,
                               hipGraphNode_t *pErrorNode, char *pLogBuffer, size_t bufferSize) {
    hipError_t status = new_graph(NULL, (task ***)pGraphExec);
    for (const task *t = *(task **)graph; t && status == hipSuccess; t = t->next)
        status = append((task **)*pGraphExec, t);
    return status;
}

hipError_t hipGraphLaunch(hipGraphExec_t graphExec, hipStream_t stream) {
    hipError_t status = hipSuccess;
    for (task *t = *(task **)graphExec; t && status == hipSuccess; t = t->next)
        status = enqueue(stream, t);
    return status;
}

hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy_graph((task **)graph); }

hipError_t hipGraphExecDestroy(hipGraphExec_t graphExec) {
    return destroy_graph((task **)graphExec);
}

/* ---- Events ---- */

struct ihipEvent_t {
    struct timespec time;
};

hipError_t hipEventCreate(hipEvent_t *event) {
    *event = calloc(1, sizeof **event);
    return *event ? hipSuccess : emulator_fail(hipErrorOutOfMemory);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    clock_gettime(CLOCK_MONOTONIC, &event->time);
    return hipSuccess;
}

hipError_t hipEventElapsedTime(float *ms, hipEvent_t start, hipEvent_t stop) {
    *ms = 1e3f * (float)(stop->time.tv_sec - start->time.tv_sec) +
          1e-6f * (float)(stop->time.tv_nsec - start->time.tv_nsec);
    return hipSuccess;
}
