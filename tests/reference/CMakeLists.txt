# Every op in float64, and seeded random tensors, for the conformance tests and the benchmarks.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(reference STATIC ${sources})
target_link_libraries(reference PUBLIC proto Threads::Threads)
# It is the yardstick, and most of the tests' time, so it stays fast under the sanitizers too.
target_compile_options(reference PRIVATE -O3 -fno-sanitize=all)
