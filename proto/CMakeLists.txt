# The contract, which needs no library.
add_library(proto STATIC
  check.c check_gdn.c check_gemv.c check_mla.c check_runs.c error.c layout.c op_call.c op_check.c
  op_table.c)
target_include_directories(proto PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(proto PUBLIC m)

# How it travels between processes.
add_library(wire STATIC keepalive.c local.c wire_call.c wire_read.c wire_write.c)
target_link_libraries(wire PUBLIC proto PkgConfig::msgpack)

add_library(nng_streams OBJECT nng_streams.c)
target_link_libraries(nng_streams PUBLIC nng::nng ${CMAKE_DL_LIBS})
