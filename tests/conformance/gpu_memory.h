/* What a CUDA or HIP frontend does with its own memory, through a driver that is loaded at run
 * time. */
#ifndef DECODED_TESTS_GPU_MEMORY_H
#define DECODED_TESTS_GPU_MEMORY_H

#include <decoded/types.h>

/* Makes the first GPU of that back end current. */
dcd_code gpu_memory_open(const char *backend, dcd_error *error);
/* As cudaMalloc does. */
dcd_code gpu_memory_allocate(size_t bytes, char **address, dcd_error *error);
dcd_code gpu_memory_free(char *address, dcd_error *error);
/* In either direction. It has finished when this returns. */
dcd_code gpu_memory_copy(void *to, const void *from, size_t bytes, dcd_error *error);

#endif
