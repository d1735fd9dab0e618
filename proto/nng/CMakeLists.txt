# Our own copy of nng, with mend.c between its parts: one object, made from nng's static library.
# The linker's --wrap sends nng's calls of these names to mend.c. No other code's calls change, so a
# program may also use another nng, and it does not matter how the system's shared one was linked.
set(wrapped
  nng_stream_send nng_stream_recv nni_aio_begin nni_aio_finish_error nni_pipe_send
  getsockopt stdout stderr)

# nng ships no pkg-config file, and its CMake package needs a TLS package that Debian lacks.
find_path(NNG_INCLUDE_DIR nng/nng.h REQUIRED)
find_library(NNG_ARCHIVE libnng.a REQUIRED)

add_library(nng_mend OBJECT mend.c)
target_include_directories(nng_mend PRIVATE ${PROJECT_SOURCE_DIR} ${NNG_INCLUDE_DIR})

list(TRANSFORM wrapped PREPEND -Wl,--wrap=)
add_custom_command(OUTPUT nng.o
  COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -o nng.o ${wrapped} $<TARGET_OBJECTS:nng_mend>
          -Wl,--whole-archive ${NNG_ARCHIVE} -Wl,--no-whole-archive
  DEPENDS nng_mend $<TARGET_OBJECTS:nng_mend> ${NNG_ARCHIVE} VERBATIM)

add_library(mended_nng STATIC nng.o)
set_target_properties(mended_nng PROPERTIES LINKER_LANGUAGE C)
target_include_directories(mended_nng SYSTEM INTERFACE ${NNG_INCLUDE_DIR})
target_link_libraries(mended_nng INTERFACE Threads::Threads)
add_library(nng::nng ALIAS mended_nng)

# An nng that was built without TLS needs none of these.
foreach(part mbedtls mbedx509 mbedcrypto)
  find_library(${part}_LIBRARY ${part})
  if(${part}_LIBRARY)
    target_link_libraries(mended_nng INTERFACE ${${part}_LIBRARY})
  endif()
endforeach()
