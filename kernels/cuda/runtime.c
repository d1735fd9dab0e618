/* CUDA's calls in the shape of kernels/gpu/runtime.h, which has their meaning. No logic is here. */
#include "kernels/cuda/discover.h"
#include "kernels/cuda/status.h"

#include <string.h>

/* The driver's addresses are integers, and it passes a descriptor as a pointer. */
static void *as_pointer(uintptr_t value) {
    return (void *)value; /* NOLINT(performance-no-int-to-ptr) */
}

static gpu_status bind_thread(int ordinal) { return cudaSetDevice(ordinal); }

static gpu_status allocation_create(int ordinal, uint64_t size, gpu_allocation *allocation) {
    const CUmemAllocationProp properties = cuda_slab_properties(ordinal);
    CUmemGenericAllocationHandle handle = 0;
    const CUresult status = cuda_driver.create(&handle, size, &properties, 0);
    *allocation = handle;
    return status;
}

static gpu_status allocation_export(gpu_allocation allocation, int *fd) {
    return cuda_driver.export_handle(fd, allocation, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
}

static gpu_status allocation_import(int fd, gpu_allocation *allocation) {
    CUmemGenericAllocationHandle handle = 0;
    const CUresult status = cuda_driver.import_handle(&handle, as_pointer((uintptr_t)fd),
                                                      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    *allocation = handle;
    return status;
}

static gpu_status allocation_device(gpu_allocation allocation, int *ordinal) {
    CUmemAllocationProp properties = {0};
    const CUresult status = cuda_driver.properties(&properties, allocation);
    const CUmemLocation location = properties.location;
    *ordinal = location.type == CU_MEM_LOCATION_TYPE_DEVICE ? location.id : -1;
    return status;
}

static gpu_status allocation_release(gpu_allocation allocation) {
    return cuda_driver.release(allocation);
}

static gpu_status address_reserve(uint64_t size, char **address) {
    CUdeviceptr reserved = 0;
    const CUresult status = cuda_driver.address_reserve(&reserved, size, 0, 0, 0);
    *address = as_pointer(reserved);
    return status;
}

static gpu_status address_free(char *address, uint64_t size) {
    return cuda_driver.address_free((CUdeviceptr)address, size);
}

static gpu_status map(char *address, uint64_t size, gpu_allocation allocation) {
    return cuda_driver.map((CUdeviceptr)address, size, 0, allocation, 0);
}

static gpu_status allow_access(int ordinal, char *address, uint64_t size) {
    const CUmemAccessDesc access = {{CU_MEM_LOCATION_TYPE_DEVICE, ordinal},
                                    CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return cuda_driver.set_access((CUdeviceptr)address, size, &access, 1);
}

static gpu_status unmap(char *address, uint64_t size) {
    return cuda_driver.unmap((CUdeviceptr)address, size);
}

static gpu_status host_pin(char *host, uint64_t size) {
    return cudaHostRegister(host, size, cudaHostRegisterMapped);
}

static gpu_status host_device_address(char *host, char **device) {
    return cudaHostGetDevicePointer((void **)device, host, 0);
}

static gpu_status host_unpin(char *host) { return cudaHostUnregister(host); }

static gpu_status ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base) {
    cudaIpcMemHandle_t memory;
    _Static_assert(sizeof memory == IPC_HANDLE_BYTES, "the handle's size is part of the protocol");
    memcpy(&memory, handle, sizeof memory);
    return cudaIpcOpenMemHandle((void **)base, memory, cudaIpcMemLazyEnablePeerAccess);
}

static gpu_status address_range(char *address, char **start, uint64_t *size) {
    CUdeviceptr base = 0;
    const CUresult status = cuda_driver.address_range(&base, size, (CUdeviceptr)address);
    *start = as_pointer(base);
    return status;
}

static gpu_status ipc_close(char *base) { return cudaIpcCloseMemHandle(base); }

static gpu_status pool_create(int ordinal, gpu_pool **pool) {
    const struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                                .location = {cudaMemLocationTypeDevice, ordinal}};
    cudaMemPool_t created = NULL;
    int may_wait = 0;
    cudaError_t status = cudaMemPoolCreate(&created, &properties);
    if (status == cudaSuccess)
        status =
            cudaMemPoolSetAttribute(created, cudaMemPoolReuseAllowInternalDependencies, &may_wait);
    *pool = (gpu_pool *)created;
    return status;
}

static gpu_status pool_alloc(gpu_pool *pool, backend_stream *stream, uint64_t bytes,
                             void **memory) {
    return cudaMallocFromPoolAsync(memory, bytes, (cudaMemPool_t)pool, (cudaStream_t)stream);
}

static gpu_status pool_free(backend_stream *stream, void *memory) {
    return cudaFreeAsync(memory, (cudaStream_t)stream);
}

static gpu_status stream_create(backend_stream **stream) {
    cudaStream_t created = NULL;
    const cudaError_t status = cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking);
    *stream = (backend_stream *)created;
    return status;
}

static gpu_status stream_destroy(backend_stream *stream) {
    return cudaStreamDestroy((cudaStream_t)stream);
}

static gpu_status stream_wait(backend_stream *stream) {
    return cudaStreamSynchronize((cudaStream_t)stream);
}

static gpu_status stream_query(backend_stream *stream) {
    const cudaError_t status = cudaStreamQuery((cudaStream_t)stream);
    return status == cudaErrorNotReady ? cudaSuccess : status;
}

static gpu_status copy(backend_stream *stream, void *dst, const void *src, uint64_t bytes) {
    return cudaMemcpyAsync(dst, src, bytes, cudaMemcpyDefault, (cudaStream_t)stream);
}

static gpu_status zero(backend_stream *stream, void *dst, uint64_t bytes) {
    return cudaMemsetAsync(dst, 0, bytes, (cudaStream_t)stream);
}

static gpu_status capture_begin(backend_stream *stream) {
    return cudaStreamBeginCapture((cudaStream_t)stream, cudaStreamCaptureModeThreadLocal);
}

static gpu_status capture_end(backend_stream *stream, gpu_recording **recording) {
    cudaGraph_t captured = NULL;
    const cudaError_t status = cudaStreamEndCapture((cudaStream_t)stream, &captured);
    *recording = (gpu_recording *)captured;
    return status;
}

static gpu_status recording_destroy(gpu_recording *recording) {
    return cudaGraphDestroy((cudaGraph_t)recording);
}

static gpu_status graph_create(gpu_recording *recording, backend_graph **graph) {
    cudaGraphExec_t created = NULL;
    const cudaError_t status = cudaGraphInstantiate(&created, (cudaGraph_t)recording, 0);
    *graph = (backend_graph *)created;
    return status;
}

static gpu_status graph_upload(backend_stream *stream, backend_graph *graph) {
    return cudaGraphUpload((cudaGraphExec_t)graph, (cudaStream_t)stream);
}

static gpu_status graph_launch(backend_stream *stream, backend_graph *graph) {
    return cudaGraphLaunch((cudaGraphExec_t)graph, (cudaStream_t)stream);
}

static gpu_status graph_destroy(backend_graph *graph) {
    return cudaGraphExecDestroy((cudaGraphExec_t)graph);
}

const gpu_runtime vendor_runtime = {
    .name = "cuda",
    .status_code = cuda_status_code,
    .status_text = cuda_status_text,
    .start = cuda_start,
    .bind_thread = bind_thread,
    .allocation_create = allocation_create,
    .allocation_export = allocation_export,
    .allocation_import = allocation_import,
    .allocation_device = allocation_device,
    .allocation_release = allocation_release,
    .address_reserve = address_reserve,
    .address_free = address_free,
    .map = map,
    .allow_access = allow_access,
    .unmap = unmap,
    .host_pin = host_pin,
    .host_device_address = host_device_address,
    .host_unpin = host_unpin,
    .ipc_open = ipc_open,
    .address_range = address_range,
    .ipc_close = ipc_close,
    .pool_create = pool_create,
    .pool_alloc = pool_alloc,
    .pool_free = pool_free,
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
