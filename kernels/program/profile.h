/* Where a program's time goes: one run of it, with a reading of the device's clock between calls.
 *
 * A call's time is from the end of the call before to its own end. The readings let kernels overlap
 * as they otherwise do, but each adds about a microsecond, and no calls are joined. */
#ifndef DECODED_KERNELS_PROGRAM_PROFILE_H
#define DECODED_KERNELS_PROGRAM_PROFILE_H

#include "kernels/program/compile.h"
#include "kernels/program/cost.h"

typedef struct call_profile {
    uint64_t ns;
    call_cost cost;
} call_profile;

/* Runs the program after the stream's earlier work and waits. The site is as for program_compile.
 * `found` has an entry for each call. */
dcd_code program_profile(const program *p, dcd_sizes sizes, planner *plans, const launch_site *site,
                         call_profile *found, int *failed_call, dcd_error *error);

#endif
