/* The CPU back end, whose device memory is host memory. */
#ifndef DECODED_KERNELS_CPU_CPU_H
#define DECODED_KERNELS_CPU_CPU_H

#include "kernels/backend.h"

extern const backend cpu_backend;

#endif
