# Every op in float64, and seeded random tensors, for the conformance tests and the benchmarks.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(reference_objects OBJECT ${sources})
target_link_libraries(reference_objects PUBLIC proto Threads::Threads)
# It is the yardstick, and most of the tests' time, so it stays fast under the sanitizers too.
target_compile_options(reference_objects PRIVATE -O3 -fno-sanitize=all)

# Linked as objects, since a weak symbol takes nothing from an archive.
add_library(reference INTERFACE)
target_sources(reference INTERFACE $<TARGET_OBJECTS:reference_objects>)
target_link_libraries(reference INTERFACE reference_objects)
