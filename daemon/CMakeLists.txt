pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

# Everything but main, so that tests and fuzzers can link it.
file(GLOB rooms CONFIGURE_DEPENDS */*.c)
add_library(daemon STATIC
  config.c config_urls.c engine.c host.c life.c log.c slices.c tree.c workers.c ${rooms})
target_include_directories(daemon PUBLIC ${UTHASH_INCLUDE_DIR})
target_link_libraries(daemon
  PUBLIC kernels program drivers wire nng::nng PkgConfig::uv PkgConfig::systemd)

add_executable(decoded main.c)
target_link_libraries(decoded PRIVATE daemon)
if(TARGET decoded_cuda)
  add_dependencies(decoded decoded_cuda)
endif()
if(TARGET decoded_hip)
  add_dependencies(decoded decoded_hip)
endif()
