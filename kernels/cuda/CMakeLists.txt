# The CUDA back end: a module that needs no CUDA library to load. Driver calls are looked up at run
# time, so a machine without a driver gets an error and not a failed dlopen.
find_package(CUDAToolkit REQUIRED)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS *.c *.cu ../gpu/*.cu)
add_library(decoded_cuda MODULE ${cuda_sources})
set_target_properties(decoded_cuda PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(decoded_cuda PRIVATE gpu_host drivers CUDA::cudart_static)
set_source_files_properties(discover.c PROPERTIES COMPILE_DEFINITIONS
  "TARGETS=${CUDA_TARGET_TABLE};LEAST_CUDA_FOR_BLACKWELL=\"${LEAST_CUDA_FOR_BLACKWELL}\"")
