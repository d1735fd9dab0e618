# The chips that there are kernels for, and which of NVIDIA's a build compiles for.
set(NVIDIA_CHIPS 80 86 89 90 100 120)
set(AMD_CHIPS gfx942 gfx950)
set(LEAST_CUDA 12.6)
set(LEAST_CUDA_FOR_BLACKWELL 12.8)

function(find_local_chips result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE listed ERROR_QUIET TIMEOUT 60)
  string(REPLACE "." "" listed "${listed}")
  set(found "")
  foreach(chip ${NVIDIA_CHIPS})
    if("\n${listed}" MATCHES "\n${chip}\n")
      list(APPEND found ${chip})
    endif()
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# Turns a value of DECODED_CUDA_TARGETS into a list of targets that nvcc `version` can compile for.
# A target is CHIP, or FORM:CHIP for the code of FORM assembled for CHIP, to test it there.
function(choose_cuda_targets wanted version result)
  string(REPLACE "," ";" targets "${wanted}")
  if(wanted STREQUAL "local")
    find_local_chips(targets)
    if(NOT targets AND NOT SKBUILD)
      message(STATUS "No supported NVIDIA card is here, so the CUDA back end is for sm_90 alone")
      set(targets 90)
    endif()
  endif()
  # Where pip sees no card, it is making an image or a wheel for some other machine.
  if(wanted STREQUAL "all" OR NOT targets)
    set(targets ${NVIDIA_CHIPS})
  endif()

  set(chosen "")
  list(JOIN NVIDIA_CHIPS "|" chip)
  foreach(target ${targets})
    if(NOT target MATCHES "^((${chip}):)?(${chip})$")
      message(FATAL_ERROR "DECODED_CUDA_TARGETS has '${target}': use local, all, or some of ${chip}")
    elseif(CMAKE_MATCH_3 GREATER_EQUAL 100 AND version VERSION_LESS LEAST_CUDA_FOR_BLACKWELL)
      message(WARNING "sm_${target} needs CUDA ${LEAST_CUDA_FOR_BLACKWELL} or later, and this "
        "toolkit is ${version}: building without it")
    else()
      list(APPEND chosen ${target})
    endif()
  endforeach()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
