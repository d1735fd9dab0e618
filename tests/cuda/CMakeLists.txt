function(test_with_gpu name)
  add_test(NAME ${name}.cuda
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with-gpu.sh ${CMAKE_BINARY_DIR} ${ARGN})
  set_tests_properties(${name}.cuda PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

test_with_gpu(demo $<TARGET_FILE:decodectl> demo --backend cuda)
test_with_gpu(sanitizer compute-sanitizer --error-exitcode 1
  $<TARGET_FILE:decoded-conformance> --backend cuda --runner isolated --small)
