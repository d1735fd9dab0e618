/* A descriptor as hipMemImportFromShareableHandle takes it, for the back end and for the client.
 *
 * Older runtimes read an int through the argument, and newer ones cut the argument itself down to
 * an int. The change came in ROCm 7.1 and was carried back into updates of 7.0, so no version
 * number tells which it is, and a wrong guess crashes. So the argument is both: the address of an
 * int that holds the descriptor, chosen so that its low 32 bits are the descriptor too. */
#ifndef DECODED_PROTO_WIRE_HIP_DESCRIPTOR_H
#define DECODED_PROTO_WIRE_HIP_DESCRIPTOR_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* As hipRuntimeGetVersion gives it: HIP 6.4.43484, of ROCm 6.4.2. Earlier ones never free memory
 * that is a descriptor. */
enum { FIRST_HIP_WITH_DESCRIPTORS = 60443484 };

typedef struct hip_descriptor {
    void *either_way;
    char *reserved; /* addresses only: enough that each value of the low bits occurs */
    size_t reserved_bytes;
} hip_descriptor;

static inline void hip_descriptor_close(const hip_descriptor *argument) {
    munmap(argument->reserved, argument->reserved_bytes);
}

/* False if the process is out of addresses. */
static inline bool hip_descriptor_open(int fd, hip_descriptor *argument) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), bytes = ((size_t)1 << 32) + page;
    char *reserved = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (reserved == MAP_FAILED) return false;
    const size_t offset = (uint32_t)((uintptr_t)fd - (uintptr_t)reserved);
    *argument = (hip_descriptor){reserved + offset, reserved, bytes};
    if (mprotect(reserved + offset / page * page, 2 * page, PROT_READ | PROT_WRITE) != 0) {
        hip_descriptor_close(argument);
        return false;
    }
    memcpy(argument->either_way, &fd, sizeof fd);
    return true;
}

#endif
