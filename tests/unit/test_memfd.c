/* Sealed memfds: what their holders cannot do to them, and which descriptors are refused. */
#include "kernels/memfd.h"

#include <fcntl.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

enum { SIZE = 1 << 16 };

static int memfd_with(int seals) {
    const int fd = memfd_create("test", MFD_ALLOW_SEALING);
    assert_int_equal(ftruncate(fd, SIZE), 0);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, seals), 0);
    return fd;
}

/* Closes the descriptor, which must still be open. */
static void assert_refused(int fd, uint64_t size, const char *cause) {
    char *memory = NULL;
    dcd_error error;
    assert_int_equal(sealed_memfd_map(fd, size, &memory, &error), DCD_BAD_ARGUMENT);
    assert_non_null(strstr(error.message, cause));
    assert_int_equal(close(fd), 0);
}

static void a_new_memfd_is_zeroed_shared_and_fixed(void **state) {
    (void)state;
    int fd = -1;
    char *memory = NULL, byte = 0;
    assert_int_equal(sealed_memfd_create("test", SIZE, &fd, NULL), DCD_OK);
    assert_int_equal(sealed_memfd_map(fd, SIZE, &memory, NULL), DCD_OK);
    assert_int_equal(memory[SIZE - 1]++, 0);
    assert_int_equal(pread(fd, &byte, 1, SIZE - 1), 1);
    assert_int_equal(byte, 1);
    assert_int_equal(fcntl(fd, F_GETFD), FD_CLOEXEC);
    assert_int_equal(ftruncate(fd, SIZE - 1), -1);
    assert_int_equal(ftruncate(fd, SIZE + 1), -1);
    assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_FUTURE_WRITE), -1);
    munmap(memory, SIZE);
    close(fd);
}

static void unsafe_descriptors_are_refused(void **state) {
    (void)state;
    assert_refused(memfd_with(F_SEAL_GROW), SIZE, "F_SEAL_SHRINK");
    assert_refused(memfd_with(F_SEAL_SHRINK), SIZE + 1, "needs 65537");
    assert_refused(memfd_with(F_SEAL_SHRINK), 0, "0 bytes");
    assert_refused(memfd_with(F_SEAL_SHRINK | F_SEAL_WRITE), SIZE, "writable");

    int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_refused(ends[0], SIZE, "not a memfd");
    close(ends[1]);
}

static void more_than_the_machine_has_is_an_error(void **state) {
    (void)state;
    const uint64_t size = 2 * (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    int fd = -1;
    assert_int_equal(sealed_memfd_create("test", size, &fd, NULL), DCD_OUT_OF_MEMORY);
    assert_int_equal(sealed_memfd_create("test", UINT64_MAX, &fd, NULL), DCD_OUT_OF_MEMORY);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_memfd_is_zeroed_shared_and_fixed),
        cmocka_unit_test(unsafe_descriptors_are_refused),
        cmocka_unit_test(more_than_the_machine_has_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
