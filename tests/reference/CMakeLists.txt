# Every op in float64, and seeded random tensors, for the conformance tests and the benchmarks.
add_library(reference STATIC compare.c gdn.c gemv.c mla.c numbers.c small.c walk.c)
target_link_libraries(reference PUBLIC proto Threads::Threads)
# It is the yardstick, and most of the tests' time, so it stays fast under the sanitizers too.
target_compile_options(reference PRIVATE -O3 -fno-sanitize=all)
