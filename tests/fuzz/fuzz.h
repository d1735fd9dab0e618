/* What the libFuzzer targets share. scripts/fuzz.sh builds and runs them. */
#ifndef DECODED_TESTS_FUZZ_H
#define DECODED_TESTS_FUZZ_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static inline void insist_at(int holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    abort();
}

/* A failure is a finding. */
#define INSIST(condition) insist_at(!!(condition), #condition, __FILE__, __LINE__)

#endif
