/* Host memory that is a file descriptor, and that another process cannot pull away from us.
 *
 * Touching a mapping past its file's end raises SIGBUS, so only memfds that are sealed against
 * shrinking are mapped. The pages of a new one are reserved at once: a shortage is then an error
 * here and not the kernel's out-of-memory killer at the first touch. Another process's memfd is
 * mapped as it is, since its owner could punch out any page that we reserved. */
#ifndef DECODED_KERNELS_MEMFD_H
#define DECODED_KERNELS_MEMFD_H

#include "proto/error.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A zeroed, close-on-exec memfd whose size and seals can never change. `name` shows in /proc. */
dcd_code sealed_memfd_create(const char *name, uint64_t size, int *fd, dcd_error *error);
/* The same with no page reserved, for a file of which little is ever touched. */
dcd_code sparse_memfd_create(const char *name, uint64_t size, int *fd, dcd_error *error);
/* The two halves of reserving, for a sparse one. */
dcd_code check_host_room(uint64_t size, dcd_error *error);
dcd_code memfd_reserve(int fd, uint64_t size, dcd_error *error);

/* Maps the first `size` bytes, shared and writable; munmap undoes it. `fd` may come from anyone:
 * bad_argument unless it is a writable memfd of that size or more, sealed against shrinking. It
 * stays the caller's. */
dcd_code sealed_memfd_map(int fd, uint64_t size, char **memory, dcd_error *error);

#ifdef __cplusplus
}
#endif
#endif
