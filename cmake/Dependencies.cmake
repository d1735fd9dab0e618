find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(uv REQUIRED IMPORTED_TARGET libuv)
pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)
pkg_search_module(msgpack REQUIRED IMPORTED_TARGET msgpack-c msgpack)

find_path(UTHASH_INCLUDE_DIR uthash.h REQUIRED)
