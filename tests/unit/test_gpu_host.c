/* The GPU back ends' shared host logic, over a runtime that counts what it hands out and fails
 * where it is told to. Needs no GPU. */
#include "kernels/gpu/gpu.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

enum { UNIT = 1 << 16, ORDINAL = 3, IPC_OFFSET = 512 };
enum { NO_MEMORY = 1, UNKNOWN };

static struct {
    int held;          /* handles, addresses, mappings and pins */
    int until_failure; /* that many calls succeed, and then one fails; negative: none does */
    gpu_status failure;
    bool lost;
    int owner; /* the device of an imported allocation */
} fake;

static char device_memory[UNIT];

static gpu_status attempt(int acquired) {
    if (fake.until_failure-- == 0) return fake.failure;
    fake.held += acquired;
    return 0;
}

static gpu_status give_back(void) {
    fake.held--;
    return 0;
}

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
static dcd_code status_code(gpu_status status) {
    return status == NO_MEMORY ? DCD_OUT_OF_MEMORY : DCD_DEVICE_ERROR;
}
static const char *status_text(gpu_status status) { return "as planned"; }
static dcd_code start(int ordinal, device_info *device, dcd_error *error) {
    *device = (device_info){.ordinal = ordinal, .memory_bytes = 4 * UNIT, .slab_unit = UNIT};
    device->ipc_imports = device->device_slabs = true;
    return DCD_OK;
}
static gpu_status bind_thread(int ordinal) { return ordinal == ORDINAL ? 0 : UNKNOWN; }
static gpu_status create(int ordinal, uint64_t size, gpu_allocation *made) { return attempt(1); }
static gpu_status export(gpu_allocation allocation, int *fd) {
    const gpu_status status = attempt(0);
    if (status == 0) *fd = open("/dev/null", O_RDWR);
    return status;
}
static gpu_status import(int fd, gpu_allocation *allocation) { return attempt(1); }
static gpu_status owner(gpu_allocation allocation, int *ordinal) {
    *ordinal = fake.owner;
    return attempt(0);
}
static gpu_status release(gpu_allocation allocation) { return give_back(); }
static gpu_status reserve(uint64_t size, char **address) { return attempt(1); }
static gpu_status map(char *address, uint64_t size, gpu_allocation memory) { return attempt(1); }
static gpu_status allow(int ordinal, char *address, uint64_t size) { return attempt(0); }
static gpu_status release_range(char *address, uint64_t size) { return give_back(); }
static gpu_status release_address(char *address) { return give_back(); }
static gpu_status pin(char *host, uint64_t size) { return attempt(1); }
static gpu_status device_address(char *host, char **device) { return attempt(0); }
static gpu_status ipc_open(const uint8_t handle[IPC_HANDLE_BYTES], char **base) {
    *base = device_memory + IPC_OFFSET;
    return attempt(1);
}
static gpu_status address_range(char *address, char **first, uint64_t *size) {
    *first = device_memory;
    *size = sizeof device_memory;
    return attempt(0);
}
static gpu_status pool_create(int ordinal, gpu_pool **pool) { return 0; }
static gpu_status stream_create(backend_stream **stream) { return 0; }
static gpu_status stream_query(backend_stream *stream) { return fake.lost ? UNKNOWN : 0; }
dcd_code gpu_prepare_stream_kernels(const device_info *device, dcd_error *error) { return DCD_OK; }
#pragma GCC diagnostic pop

const gpu_runtime vendor_runtime = {
    .name = "fake",
    .status_code = status_code,
    .status_text = status_text,
    .start = start,
    .bind_thread = bind_thread,
    .allocation_create = create,
    .allocation_export = export,
    .allocation_import = import,
    .allocation_device = owner,
    .allocation_release = release,
    .address_reserve = reserve,
    .address_free = release_range,
    .map = map,
    .allow_access = allow,
    .unmap = release_range,
    .host_pin = pin,
    .host_device_address = device_address,
    .host_unpin = release_address,
    .ipc_open = ipc_open,
    .address_range = address_range,
    .ipc_close = release_address,
    .pool_create = pool_create,
    .stream_create = stream_create,
    .stream_query = stream_query,
};

static int lowest_free_descriptor(void) {
    const int fd = open("/dev/null", O_RDONLY);
    close(fd);
    return fd;
}

static dcd_code use_new_slab(memory_kind kind) {
    slab_mapping slab;
    TRY(gpu_slab_create(kind, UNIT, &slab, NULL));
    assert_int_equal(fcntl(slab.fd, F_GETFD), FD_CLOEXEC);
    gpu_slab_destroy(&slab);
    return DCD_OK;
}

static dcd_code use_device_slab(void) { return use_new_slab(MEMORY_DEVICE); }
static dcd_code use_host_slab(void) { return use_new_slab(MEMORY_HOST); }

static dcd_code use_adopted_slab(void) {
    const int fd = open("/dev/null", O_RDWR);
    slab_mapping slab;
    const dcd_code code = gpu_slab_adopt(MEMORY_DEVICE, fd, UNIT, &slab, NULL);
    if (code == DCD_OK)
        gpu_slab_destroy(&slab);
    else
        assert_int_equal(close(fd), 0);
    return code;
}

static dcd_code use_import(void) {
    const uint8_t handle[IPC_HANDLE_BYTES] = {0};
    char *base = NULL;
    uint64_t size = 0;
    TRY(gpu_ipc_open(handle, &base, &size, NULL));
    assert_int_equal(size, UNIT - IPC_OFFSET);
    gpu_ipc_close(base);
    return DCD_OK;
}

/* Fails each of the runtime's calls in turn, and then none. */
static void fail_each_call(dcd_code (*use)(void), int calls, gpu_status failure, dcd_code wanted) {
    const int descriptor = lowest_free_descriptor();
    fake.failure = failure;
    for (int call = 0; call <= calls; call++) {
        fake.until_failure = call;
        assert_int_equal(use(), call < calls ? wanted : DCD_OK);
        assert_int_equal(fake.held, 0);
        assert_int_equal(lowest_free_descriptor(), descriptor);
    }
}

static int reset(void **state) {
    (void)state;
    memset(&fake, 0, sizeof fake);
    fake.until_failure = -1;
    fake.owner = ORDINAL;
    device_info device;
    return gpu_open(ORDINAL, &device, NULL);
}

static void running_out_of_memory_leaks_nothing(void **state) {
    (void)state;
    fail_each_call(use_device_slab, 5, NO_MEMORY, DCD_OUT_OF_MEMORY);
    fail_each_call(use_host_slab, 2, NO_MEMORY, DCD_OUT_OF_MEMORY);
    fail_each_call(use_adopted_slab, 5, NO_MEMORY, DCD_OUT_OF_MEMORY);
    fail_each_call(use_import, 2, NO_MEMORY, DCD_OUT_OF_MEMORY);
}

static void a_bad_handle_is_a_device_error_only_if_the_device_is_lost(void **state) {
    (void)state;
    fail_each_call(use_adopted_slab, 5, UNKNOWN, DCD_BAD_ARGUMENT);
    fail_each_call(use_import, 2, UNKNOWN, DCD_BAD_ARGUMENT);
    fake.lost = true;
    fail_each_call(use_adopted_slab, 5, UNKNOWN, DCD_DEVICE_ERROR);
    fail_each_call(use_import, 2, UNKNOWN, DCD_DEVICE_ERROR);
}

static void memory_of_another_device_is_refused(void **state) {
    (void)state;
    fake.owner = ORDINAL + 1;
    assert_int_equal(use_adopted_slab(), DCD_BAD_ARGUMENT);
    assert_int_equal(fake.held, 0);
}

static void a_process_opens_one_device(void **state) {
    (void)state;
    device_info device;
    assert_int_equal(gpu_open(ORDINAL + 1, &device, NULL), DCD_BAD_ARGUMENT);
    assert_int_equal(use_device_slab(), DCD_OK);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(running_out_of_memory_leaks_nothing, reset),
        cmocka_unit_test_setup(a_bad_handle_is_a_device_error_only_if_the_device_is_lost, reset),
        cmocka_unit_test_setup(memory_of_another_device_is_refused, reset),
        cmocka_unit_test_setup(a_process_opens_one_device, reset),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
