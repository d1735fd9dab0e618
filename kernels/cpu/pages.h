/* Making the pages of a new slab. It is most of what loading weights costs on this back end. */
#ifndef DECODED_KERNELS_CPU_PAGES_H
#define DECODED_KERNELS_CPU_PAGES_H

#include <stdbool.h>
#include <stdint.h>

/* Has the kernel allocate and map them all now, on several threads. False if it could not,
 * as before Linux 5.14. */
bool populate_pages(char *memory, uint64_t size);

#endif
