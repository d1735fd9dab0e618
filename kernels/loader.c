/* Finds a back end. The CPU's is linked in; a GPU's is a library loaded by its full path and never
 * unloaded, so that one build starts on any machine.
 *
 * "auto" must not hide a broken GPU behind a slow CPU. The driver's device nodes tell whether a GPU
 * is there, whatever its back end can or cannot do. Only a model that decoded has no kernels for is
 * passed over. */
#include "kernels/backend.h"
#include "kernels/cpu/cpu.h"
#include "proto/drivers/support.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct gpu_kind {
    const char *name, *vendor, *toolkit;
    const char *nodes;   /* a glob */
    const char *visible; /* the environment variable with which a user hides devices */
    dcd_code (*check_model)(int ordinal, dcd_error *error);
} gpu_kind;

static const gpu_kind gpu_kinds[] = {
    {"cuda", "NVIDIA", "the CUDA toolkit, " LEAST_CUDA " or later,", "/dev/nvidia[0-9]*",
     "CUDA_VISIBLE_DEVICES", check_nvidia_model},
    {"hip", "AMD", "ROCm", "/dev/kfd", "HIP_VISIBLE_DEVICES", check_amd_model},
};

/* Looks for the back end's library in `folder`, which is relative to the folder of `file`. */
static bool find_near(const char *file, const char *folder, const char *name, char path[PATH_MAX]) {
    char real[PATH_MAX];
    if (!realpath(file, real)) return false;
    const int parent = (int)(strrchr(real, '/') - real);
    const int length =
        snprintf(path, PATH_MAX, "%.*s/%slibdecoded_%s.so", parent, real, folder, name);
    return length < PATH_MAX && access(path, F_OK) == 0;
}

static const char *substitute;

void backend_substitute(const char *path) { substitute = path; }

static bool find_library(const char *name, char path[PATH_MAX]) {
    if (substitute) return snprintf(path, PATH_MAX, "%s", substitute) < PATH_MAX;
    /* For a program, dladdr gives argv[0]; a bare name there says nothing of where it lies. */
    Dl_info self;
    if (dladdr(gpu_kinds, &self) && self.dli_fname && strchr(self.dli_fname, '/') &&
        find_near(self.dli_fname, "", name, path))
        return true;
    /* An installation may have another library folder than a build has. */
    if (find_near("/proc/self/exe", DECODED_BIN_TO_LIB "/", name, path)) return true;
    return find_near("/proc/self/exe", "../lib/", name, path);
}

static dcd_code load_gpu(const gpu_kind *kind, const backend **loaded, dcd_error *error) {
    char path[PATH_MAX];
    if (!find_library(kind->name, path))
        return fail(error, DCD_UNSUPPORTED,
                    "this build has no libdecoded_%s.so: install %s and build again", kind->name,
                    kind->toolkit);
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return fail(error, DCD_DEVICE_ERROR, "loading a back end: %s", dlerror());
    const backend *(*entry)(void) = (const backend *(*)(void))dlsym(library, "decoded_backend");
    const backend *table = entry ? entry() : NULL;
    if (!table || table->abi != BACKEND_ABI) {
        dlclose(library);
        return fail(error, DCD_DEVICE_ERROR, "%s is from another version of decoded: rebuild it",
                    path);
    }
    *loaded = table;
    return DCD_OK;
}

dcd_code backend_load(const char *name, const backend **loaded, dcd_error *error) {
    if (strcmp(name, cpu_backend.name) == 0) {
        *loaded = &cpu_backend;
        return DCD_OK;
    }
    for (size_t i = 0; i < COUNT_OF(gpu_kinds); i++)
        if (strcmp(name, gpu_kinds[i].name) == 0) return load_gpu(&gpu_kinds[i], loaded, error);
    return fail(error, DCD_BAD_ARGUMENT, "there is no back end '%s': use auto, cuda, hip or cpu",
                name);
}

static dcd_code open_named(const char *name, int ordinal, const backend **opened,
                           device_info *device, dcd_error *error) {
    const backend *loaded = NULL;
    TRY(backend_load(name, &loaded, error));
    TRY(loaded->open(ordinal, device, error));
    *opened = loaded;
    return DCD_OK;
}

static bool gpu_present(const gpu_kind *kind) {
    const char *visible = getenv(kind->visible);
    if (visible && (visible[0] == '\0' || visible[0] == '-')) return false;
    glob_t nodes = {0};
    const bool found = glob(kind->nodes, GLOB_NOSORT, NULL, &nodes) == 0;
    globfree(&nodes);
    return found;
}

/* DCD_NO_DEVICE only if the machine has no GPU of this kind that decoded supports. */
static dcd_code open_if_present(const gpu_kind *kind, int ordinal, const backend **opened,
                                device_info *device, dcd_error *error) {
    dcd_error cause = {0};
    const backend *loaded = NULL;
    dcd_code code = load_gpu(kind, &loaded, &cause);
    if (code == DCD_OK) code = loaded->open(ordinal, device, &cause);
    if (code == DCD_OK) {
        *opened = loaded;
        return DCD_OK;
    }
    /* Some systems have a GPU without the usual nodes, so a back end that saw one is believed. */
    const bool seen = loaded && code != DCD_NO_DEVICE;
    if (!seen && !gpu_present(kind)) return DCD_NO_DEVICE;
    if (kind->check_model(ordinal, NULL) != DCD_OK) return DCD_NO_DEVICE;
    if (code == DCD_NO_DEVICE) code = DCD_DEVICE_ERROR;
    return fail(error, code,
                "this machine has an %s GPU that cannot be used: %s (to run without it, choose the "
                "cpu back end)",
                kind->vendor, cause.message);
}

static void tune_drivers(void) {
    /* With the default of 8 hardware queues, streams that share one wait for each other. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    setenv("GPU_MAX_HW_QUEUES", "8", 0); /* likewise for ROCm, whose default is 4 */
    /* Loading a kernel at its first use can wait for every stream's work. */
    setenv("CUDA_MODULE_LOADING", "EAGER", 0);
}

dcd_code backend_open(const char *name, int ordinal, const backend **opened, device_info *device,
                      dcd_error *error) {
    tune_drivers();
    if (strcmp(name, "auto") != 0) return open_named(name, ordinal, opened, device, error);
    for (size_t i = 0; i < COUNT_OF(gpu_kinds); i++) {
        const dcd_code code = open_if_present(&gpu_kinds[i], ordinal, opened, device, error);
        if (code != DCD_NO_DEVICE) return code;
    }
    return open_named(cpu_backend.name, ordinal, opened, device, error);
}
