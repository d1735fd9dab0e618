# Finds a CUDA toolkit that can build the CUDA back end, and sets its compiler up for each target.
find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc HINTS ENV CUDA_PATH
  PATH_SUFFIXES bin NO_CACHE)
if(NOT nvcc)
  message(STATUS "No CUDA toolkit: building without the CUDA back end")
  return()
endif()

execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE version)
string(REGEX REPLACE ".*release ([0-9.]+).*" "\\1" version "${version}")
if(version VERSION_LESS LEAST_CUDA)
  message(WARNING "${nvcc} is of CUDA ${version}, and the CUDA back end needs ${LEAST_CUDA} or "
    "later: building without it")
  return()
endif()

choose_cuda_targets("${DECODED_CUDA_TARGETS}" ${version} CUDA_TARGETS)
if(NOT CUDA_TARGETS)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(WARNING "${nvcc} cannot compile a test program, as happens when the C++ compiler is newer "
    "than it knows: building without the CUDA back end. CUDAHOSTCXX names another compiler")
  return()
endif()

# CUDA_TARGET_TABLE has a cuda_target of kernels/cuda/chip.h for each.
set(CUDA_TARGET_TABLE "")
foreach(target ${CUDA_TARGETS})
  string(REGEX MATCH "^[0-9]+" form ${target})
  string(REGEX MATCH "[0-9]+$" chip ${target})
  set(code compute_${form},code=sm_${chip})
  set(wgmma false)
  if(target STREQUAL 86) # which has nothing new for us, so one pass of the compiler serves both
    set(code compute_80,code=sm_86)
  elseif(target MATCHES "^(90|100|120)$") # the suffix adds a chip's own instructions
    set(code compute_${chip}a,code=sm_${chip}a)
    string(COMPARE EQUAL ${chip} 90 wgmma)
  elseif(form GREATER chip) # all of Blackwell's code but its fp4 conversion
    set(code compute_${chip},code=sm_${chip})
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-gencode arch=${code}>")
  string(APPEND CUDA_TARGET_TABLE "{${chip},${form},${form}>=90,${wgmma}},")
endforeach()

set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CXX)
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall>")
if(DECODED_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:SHELL:-Werror all-warnings>")
endif()
set(DECODED_HAVE_CUDA ON)
