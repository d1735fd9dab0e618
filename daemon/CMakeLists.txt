pkg_check_modules(systemd REQUIRED IMPORTED_TARGET libsystemd)

# Everything but main, so that tests and fuzzers can link it.
add_library(daemon STATIC
  config.c log.c
  keeper/keeper.c keeper/link.c keeper/store.c
  device/doorbells.c device/lanes.c device/launch.c device/merge.c device/merged_pass.c device/plans.c
  device/scheduler.c
  server/bells.c server/buffers.c server/call_requests.c server/clients.c server/descriptors.c
  server/engine.c server/extents.c server/journal.c server/memory_requests.c
  server/name_requests.c server/names.c server/request_types.c server/requests.c server/resolve.c
  server/restore.c server/slabs.c server/staging.c server/stats.c server/steps.c
  server/http.c server/metrics.c server/preload.c
  server/checks.c server/credentials.c server/handover.c server/restart.c
  server/reaper_watch.c server/transfer_requests.c server/transport.c)
target_include_directories(daemon PUBLIC ${UTHASH_INCLUDE_DIR})
target_link_libraries(daemon
  PUBLIC kernels nvidia_survey wire nng::nng PkgConfig::uv PkgConfig::systemd)

add_executable(decoded main.c nng_fixes.c)
target_link_libraries(decoded PRIVATE daemon nng_streams)
if(TARGET decoded_cuda)
  add_dependencies(decoded decoded_cuda)
endif()
if(TARGET decoded_hip)
  add_dependencies(decoded decoded_hip)
endif()
