/* HIP's calls in the shape of kernels/gpu/runtime.h, which has their meaning. No logic is here. */
#include "kernels/hip/allocation.h"
#include "kernels/hip/discover.h"
#include "kernels/hip/ops.h"
#include "kernels/hip/status.h"

#include <string.h>

static gpu_status bind_thread(int ordinal) { return cleared(hipSetDevice(ordinal)); }

static gpu_status address_reserve(uint64_t size, char **address) {
    return cleared(hipMemAddressReserve((void **)address, size, 0, NULL, 0));
}

static gpu_status address_free(char *address, uint64_t size) {
    return cleared(hipMemAddressFree(address, size));
}

static gpu_status allow_access(int ordinal, char *address, uint64_t size) {
    const hipMemAccessDesc access = {{hipMemLocationTypeDevice, ordinal},
                                     hipMemAccessFlagsProtReadWrite};
    return cleared(hipMemSetAccess(address, size, &access, 1));
}

/* Registered memory is fine-grained: the GPU does not cache it, so signals show at once. */
static gpu_status host_pin(char *host, uint64_t size) {
    return cleared(hipHostRegister(host, size, hipHostRegisterMapped));
}

static gpu_status host_device_address(char *host, char **device) {
    return cleared(hipHostGetDevicePointer((void **)device, host, 0));
}

static gpu_status host_unpin(char *host) { return cleared(hipHostUnregister(host)); }

static gpu_status ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base) {
    hipIpcMemHandle_t memory;
    _Static_assert(sizeof memory == IPC_HANDLE_BYTES, "the handle's size is part of the protocol");
    memcpy(&memory, handle, sizeof memory);
    return cleared(hipIpcOpenMemHandle((void **)base, memory, hipIpcMemLazyEnablePeerAccess));
}

static gpu_status address_range(char *address, char **start, uint64_t *size) {
    return cleared(hipMemGetAddressRange((hipDeviceptr_t *)start, size, address));
}

static gpu_status ipc_close(char *base) { return cleared(hipIpcCloseMemHandle(base)); }

static gpu_status pool_create(int ordinal, gpu_pool **pool) {
    const hipMemPoolProps properties = {.allocType = hipMemAllocationTypePinned,
                                        .location = {hipMemLocationTypeDevice, ordinal}};
    int may_wait = 0;
    hipMemPool_t created = NULL;
    hipError_t status = cleared(hipMemPoolCreate(&created, &properties));
    if (status == hipSuccess)
        status = cleared(
            hipMemPoolSetAttribute(created, hipMemPoolReuseAllowInternalDependencies, &may_wait));
    *pool = (gpu_pool *)created;
    return status;
}

static gpu_status stream_create(backend_stream **stream) {
    return cleared(hipStreamCreateWithFlags((hipStream_t *)stream, hipStreamNonBlocking));
}

static gpu_status stream_destroy(backend_stream *stream) {
    return cleared(hipStreamDestroy((hipStream_t)stream));
}

static gpu_status stream_wait(backend_stream *stream) {
    return cleared(hipStreamSynchronize((hipStream_t)stream));
}

static gpu_status stream_query(backend_stream *stream) {
    const hipError_t status = cleared(hipStreamQuery((hipStream_t)stream));
    return status == hipErrorNotReady ? hipSuccess : status;
}

static gpu_status copy(backend_stream *stream, void *dst, const void *src, uint64_t bytes) {
    return cleared(hipMemcpyAsync(dst, src, bytes, hipMemcpyDefault, (hipStream_t)stream));
}

static gpu_status zero(backend_stream *stream, void *dst, uint64_t bytes) {
    return cleared(hipMemsetAsync(dst, 0, bytes, (hipStream_t)stream));
}

static gpu_status capture_begin(backend_stream *stream) {
    return cleared(hipStreamBeginCapture((hipStream_t)stream, hipStreamCaptureModeThreadLocal));
}

static gpu_status capture_end(backend_stream *stream, gpu_recording **recording) {
    return cleared(hipStreamEndCapture((hipStream_t)stream, (hipGraph_t *)recording));
}

static gpu_status recording_destroy(gpu_recording *recording) {
    return cleared(hipGraphDestroy((hipGraph_t)recording));
}

static gpu_status graph_create(gpu_recording *recording, backend_graph **graph) {
    return cleared(
        hipGraphInstantiate((hipGraphExec_t *)graph, (hipGraph_t)recording, NULL, NULL, 0));
}

/* hipGraphUpload only checks its arguments; instantiating has done the work. */
static gpu_status graph_upload(backend_stream *stream, backend_graph *graph) {
    (void)stream, (void)graph;
    return hipSuccess;
}

static gpu_status graph_launch(backend_stream *stream, backend_graph *graph) {
    return cleared(hipGraphLaunch((hipGraphExec_t)graph, (hipStream_t)stream));
}

static gpu_status graph_destroy(backend_graph *graph) {
    return cleared(hipGraphExecDestroy((hipGraphExec_t)graph));
}

const gpu_runtime vendor_runtime = {
    .name = "hip",
    .status_code = hip_status_code,
    .status_text = hip_status_text,
    .start = hip_start,
    .bind_thread = bind_thread,
    .allocation_create = hip_allocation_create,
    .allocation_export = hip_allocation_export,
    .allocation_import = hip_allocation_import,
    .allocation_device = hip_allocation_device,
    .allocation_release = hip_allocation_release,
    .address_reserve = address_reserve,
    .address_free = address_free,
    .map = hip_allocation_map,
    .allow_access = allow_access,
    .unmap = hip_allocation_unmap,
    .host_pin = host_pin,
    .host_device_address = host_device_address,
    .host_unpin = host_unpin,
    .ipc_open = ipc_open,
    .address_range = address_range,
    .ipc_close = ipc_close,
    .pool_create = pool_create,
    .pool_alloc = hip_pool_alloc,
    .pool_free = hip_pool_free,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_wait = stream_wait,
    .stream_query = stream_query,
    .copy = copy,
    .zero = zero,
    .capture_begin = capture_begin,
    .capture_end = capture_end,
    .recording_destroy = recording_destroy,
    .graph_create = graph_create,
    .graph_upload = graph_upload,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};
