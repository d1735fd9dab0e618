// Reading index tensors, which a client can change at any time. A kernel loads an entry once,
// checks that copy and uses that copy. Two threads that load one entry may get different values, so
// no barrier and no address may depend on their agreeing. One load of one entry by a converged warp
// is a single read, so its lanes do agree.
#ifndef DECODED_KERNELS_GPU_INDICES_CUH
#define DECODED_KERNELS_GPU_INDICES_CUH

#include "kernels/gpu/platform.cuh"

DEVICE int load_index(const operand &indices, int entry) {
    return load_once<int>(reinterpret_cast<const int *>(indices.data) + entry);
}

DEVICE int load_index(const operand &indices, int row, int column) {
    return load_once<int>(reinterpret_cast<const int *>(indices.data + row * indices.stride[0]) +
                          column);
}

DEVICE void report_bad_index(uint64_t *fault, int tensor, int position, int value) {
    *fault = FAULT_WORD(tensor, position, value);
}

// Whether [first, end) lies within [0, total) and has at most `most` members.
DEVICE bool is_range(int first, int end, int total, int most) {
    return first >= 0 && first <= end && end <= total && end - first <= most;
}

// Whether each of these tensors is absent, or may be read before the wait for the previous kernel.
inline bool are_constant(const op_context &context, uint32_t tensors) {
    return (context.constants & tensors) == tensors;
}
inline uint32_t bit_if(bool present, int tensor) { return present ? 1u << tensor : 0; }

#endif
