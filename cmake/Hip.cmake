# Finds a toolchain for the HIP back end: any clang that knows the chips, and HIP's headers and
# runtime. ROCm's is found by itself; another clang is used only if DECODED_HIP_COMPILER names it.
#
# CMake's own HIP language is not used, since it needs packages that only ROCm has.
set(rocm $ENV{ROCM_PATH} /opt/rocm)
find_program(DECODED_HIP_COMPILER amdclang++ PATHS ${rocm} PATH_SUFFIXES bin llvm/bin
  DOC "The clang++ that compiles the HIP kernels")
if(NOT DECODED_HIP_COMPILER)
  message(STATUS "No ROCm: building without the HIP back end")
  return()
endif()

find_path(HIP_INCLUDE_DIR hip/hip_runtime_api.h HINTS ${rocm} PATH_SUFFIXES include REQUIRED)
find_library(HIP_LIBRARY amdhip64 HINTS ${rocm} PATH_SUFFIXES lib lib64 REQUIRED)
add_library(hip::headers INTERFACE IMPORTED)
set_target_properties(hip::headers PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES ${HIP_INCLUDE_DIR} INTERFACE_COMPILE_DEFINITIONS __HIP_PLATFORM_AMD__)

# The same warnings hold in the emulator's build of the kernels.
set(HIP_WARNINGS -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
if(DECODED_WERROR)
  list(APPEND HIP_WARNINGS -Werror)
endif()
set(HIP_FLAGS -x hip -std=c++17 -nogpulib -nogpuinc -mcode-object-version=5)

# ROCm 6 knows no gfx950.
set(DECODED_HIP_TARGETS "")
foreach(chip ${AMD_CHIPS})
  execute_process(COMMAND ${DECODED_HIP_COMPILER} ${HIP_FLAGS} --offload-arch=${chip}
    --cuda-device-only -fsyntax-only /dev/null RESULT_VARIABLE failed OUTPUT_QUIET ERROR_QUIET)
  if(failed)
    message(WARNING "${DECODED_HIP_COMPILER} cannot compile for ${chip}")
  else()
    list(APPEND DECODED_HIP_TARGETS ${chip})
  endif()
endforeach()
if(NOT DECODED_HIP_TARGETS)
  return()
endif()

enable_language(CXX) # to link
set(DECODED_HAVE_HIP ON)

# hip_sources(TARGET SOURCE...) compiles HIP sources into the target, for every chip.
function(hip_sources target)
  list(TRANSFORM DECODED_HIP_TARGETS PREPEND --offload-arch= OUTPUT_VARIABLE chips)
  foreach(source ${ARGN})
    get_filename_component(source ${source} ABSOLUTE)
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/kernels ${source})
    string(REPLACE / _ name ${name})
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d
      COMMAND ${DECODED_HIP_COMPILER} ${HIP_FLAGS} ${chips} ${HIP_WARNINGS} -O2 -fPIC
        -fno-strict-aliasing -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/proto/include
        "-DDECODED_HIP_LANGUAGE=\"kernels/hip/language.cuh\""
        -MD -MF ${object}.d -c ${source} -o ${object}
      COMMENT "Building HIP object ${name}.o" VERBATIM)
    target_sources(${target} PRIVATE ${object})
  endforeach()
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(${target} PRIVATE ${HIP_LIBRARY})
endfunction()
