add_library(harness STATIC arena.c gdn_problem.c gemv_problem.c mla_problem.c tensors.c trial.c)
target_link_libraries(harness PUBLIC kernels program reference)
# Cases describe a problem by its first fields and leave the rest at their defaults.
target_compile_options(harness PUBLIC -Wno-missing-field-initializers)

file(GLOB cases CONFIGURE_DEPENDS cases_*.c)
add_library(conformance_cases OBJECT main.c ${cases})
target_link_libraries(conformance_cases PUBLIC harness)

add_executable(decoded-conformance runner_direct.c)
target_link_libraries(decoded-conformance PRIVATE conformance_cases)

if(DECODED_HAVE_CUDA)
  add_library(decoded_poison_cuda MODULE poison_cuda.cu)
  add_dependencies(decoded-conformance decoded_poison_cuda)
  set_target_properties(decoded-conformance PROPERTIES BUILD_RPATH $ORIGIN/../lib)
endif()

add_executable(decoded-conformance-daemon runner_daemon.c gpu_memory.c)
target_link_libraries(decoded-conformance-daemon PRIVATE drivers conformance_cases private_daemon)

add_executable(test_harness test_harness.c runner_direct.c)
target_link_libraries(test_harness PRIVATE harness PkgConfig::cmocka)

function(conformance_test name)
  add_test(NAME conformance.${name} COMMAND ${ARGN})
  set_tests_properties(conformance.${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

conformance_test(harness test_harness)
# This runner keeps all tensors in one allocation, within which a sanitizer sees no stray access.
if(NOT DECODED_SANITIZE)
  conformance_test(cpu decoded-conformance --backend cpu)
endif()
conformance_test(cpu.isolated decoded-conformance --backend cpu --runner isolated --small)
conformance_test(cuda decoded-conformance --backend cuda)
if(DECODED_HAVE_HIP)
  conformance_test(hip decoded-conformance --backend hip)
endif()

add_dependencies(decoded-conformance-daemon decoded)
foreach(runner owned mapped host imported inline)
  set(command decoded-conformance-daemon --runner ${runner})
  # The kernels have had every case above. Mapping differs from importing in the buffer alone.
  if(runner MATCHES "mapped|host")
    conformance_test(cpu.${runner} ${command} --backend cpu --small step copy)
  else()
    conformance_test(cpu.${runner} ${command} --backend cpu --small)
  endif()
  conformance_test(cuda.${runner} ${command} --backend cuda)
  if(DECODED_HAVE_HIP)
    conformance_test(hip.${runner} ${command} --backend hip)
  endif()
endforeach()
