# The host side of every GPU back end. A back end's library links it and defines vendor_runtime.
add_library(gpu_host OBJECT backend.c device.c memory.c stream.c)
target_link_libraries(gpu_host PUBLIC memfd proto Threads::Threads)
target_link_options(gpu_host INTERFACE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  LINKER:--no-undefined LINKER:--as-needed)
