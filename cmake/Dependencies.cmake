find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(uv REQUIRED IMPORTED_TARGET libuv)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_search_module(msgpack REQUIRED IMPORTED_TARGET msgpack-c msgpack)

# nng ships no pkg-config file, and its CMake package needs a TLS package that Debian lacks.
find_path(NNG_INCLUDE_DIR nng/nng.h REQUIRED)
find_library(NNG_LIBRARY nng REQUIRED)
add_library(nng::nng UNKNOWN IMPORTED)
set_target_properties(nng::nng PROPERTIES
  IMPORTED_LOCATION ${NNG_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NNG_INCLUDE_DIR})

find_path(UTHASH_INCLUDE_DIR uthash.h REQUIRED)
