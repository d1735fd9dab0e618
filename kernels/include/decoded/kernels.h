/* libdecoded_kernels: the ops of docs/ops.md inside the caller's process, with no daemon.
 *
 * The caller owns all memory and the stream. Any number of threads may share a dcd_kernels. A
 * function that can fail describes the failure in `error`, which may be NULL. */
#ifndef DECODED_KERNELS_H
#define DECODED_KERNELS_H

#include <decoded/types.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct dcd_kernels dcd_kernels;

/* The back end is "cuda", "hip" or "cpu". A process can use one GPU, which must be the current
 * device of every thread that launches. Open it before any stream is being captured. */
dcd_code dcd_kernels_open(const char *backend_name, int device, dcd_kernels **kernels,
                          dcd_error *error);
/* Its launches must have finished, and graphs that hold one may not run again. NULL is fine. */
void dcd_kernels_close(dcd_kernels *kernels);

/* A tensor in memory that the device can reach. */
typedef struct dcd_argument {
    const char *name;
    void *data;
    dcd_layout layout;
} dcd_argument;

/* An option: `text` (a choice's name, or a number or flag as text), or `number` if that is NULL. */
typedef struct dcd_setting {
    const char *name;
    const char *text;
    double number;
} dcd_setting;

/* An option of every op, as in {DCD_CONSTANT_WEIGHTS, NULL, 1}. It promises that no kernel that is
 * still on the stream writes the call's weights (its tensors with DCD_TRAIT_WEIGHT). The call then
 * loads them while the kernel before it runs, which saves a microsecond or two. */
#define DCD_CONSTANT_WEIGHTS "constant_weights"

/* Each list ends at an entry with no name, and may be NULL. Nothing here outlives a function. */
typedef struct dcd_kernel_call {
    const char *op;
    const dcd_argument *tensors;
    const dcd_setting *options;
} dcd_kernel_call;

/* The dense layout that the output `argument` has for the call's inputs. Reads no `data`. */
dcd_code dcd_kernels_output_layout(const dcd_kernel_call *call, const char *argument,
                                   dcd_layout *layout, dcd_error *error);

/* How much device memory the launch needs for itself. Often 0. */
dcd_code dcd_kernels_workspace(dcd_kernels *kernels, const dcd_kernel_call *call, uint64_t *bytes,
                               dcd_error *error);

/* Puts the call on `stream` (a cudaStream_t or hipStream_t) and returns. It allocates no device
 * memory and never waits, so a graph can capture it. `workspace` may hold anything. It is free
 * again for later work on that stream, and no other stream may use it meanwhile. The CPU back end
 * ignores `stream` and returns when done.
 *
 * From sm_90 on, every kernel here is a programmatic dependent launch, and lets the next kernel
 * start before it has waited itself. Ordinary launches, copies and events around it see stream
 * order. A dependent launch of your own that follows may assume this much:
 *   - Before its cudaGridDependencySynchronize(), this call and any number of calls before it may
 *     still be running. It may write nothing that they use, and read nothing that they write.
 *   - After it, they have all ended and their results are visible.
 * A kernel of your own that comes first may trigger its completion at any time. If it is itself a
 * dependent launch it must synchronise before it exits, since a call waits only for it. */
dcd_code dcd_kernels_launch(dcd_kernels *kernels, const dcd_kernel_call *call, void *stream,
                            void *workspace, uint64_t workspace_bytes, dcd_error *error);

/* DCD_BAD_INDEX if any launch or replay met one since this was last asked. Ask after synchronising
 * the stream. Never blocks. */
dcd_code dcd_kernels_error(dcd_kernels *kernels, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
