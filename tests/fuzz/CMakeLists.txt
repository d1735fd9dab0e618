# Every build compiles the targets, so that they keep up. Only `./dev fuzz` links them.
function(fuzz_target name)
  if(DECODED_SANITIZE MATCHES fuzzer)
    add_executable(fuzz_${name} fuzz_${name}.c)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT fuzz_${name}.c)
  endif()
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
endfunction()

fuzz_target(request daemon)
fuzz_target(reply decoded_client wire nng::nng Threads::Threads)
fuzz_target(safetensors safetensors)
