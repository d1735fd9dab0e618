# Sealed memfds, which the GPU back ends link too.
add_library(memfd STATIC memfd.c)
target_link_libraries(memfd PUBLIC proto)

# The loader and the CPU back end.
file(GLOB cpu CONFIGURE_DEPENDS cpu/*.c)
add_library(kernels STATIC loader.c ${cpu})
# Without fused multiply-adds, a vectorised loop and its remainder round alike.
target_compile_options(kernels PRIVATE -ffp-contract=off)
set_source_files_properties(cpu/rows.c PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(cpu/dots_avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()
set_source_files_properties(loader.c PROPERTIES
  COMPILE_DEFINITIONS "DECODED_BIN_TO_LIB=\"${DECODED_BIN_TO_LIB}\";LEAST_CUDA=\"${LEAST_CUDA}\"")
target_include_directories(kernels PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(kernels PUBLIC drivers memfd proto Threads::Threads ${CMAKE_DL_LIBS})

# Plans, workspaces and programs, over any back end.
file(GLOB program CONFIGURE_DEPENDS program/*.c)
add_library(program STATIC ${program})
target_include_directories(program PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(program PUBLIC proto Threads::Threads)

# The same for other programs, with no daemon.
add_library(decoded_kernels SHARED library/faults.c library/library.c)
target_include_directories(decoded_kernels
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
         $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/proto/include>)
target_link_libraries(decoded_kernels PRIVATE kernels program)
public_library(decoded_kernels)

add_subdirectory(gpu)
if(DECODED_HAVE_CUDA)
  add_subdirectory(cuda)
endif()
if(DECODED_HAVE_HIP)
  add_subdirectory(hip)
endif()
