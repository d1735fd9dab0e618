# The HIP back end: a module that links ROCm's runtime. The emulator builds the same parts again.
add_library(hip_host OBJECT allocation.c discover.c runtime.c status.c)
list(JOIN DECODED_HIP_TARGETS " " chips)
target_compile_definitions(hip_host PRIVATE DECODED_HIP_TARGETS="${chips}")
target_link_libraries(hip_host PUBLIC proto Threads::Threads PRIVATE hip::headers)

file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.hip ${PROJECT_SOURCE_DIR}/kernels/gpu/*.cu)
set_property(GLOBAL PROPERTY HIP_KERNELS ${kernels})

add_library(decoded_hip MODULE)
hip_sources(decoded_hip ${kernels})
target_link_libraries(decoded_hip PRIVATE gpu_host hip_host)
