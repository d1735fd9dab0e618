# The contract, which needs no library.
file(GLOB ops CONFIGURE_DEPENDS ops/*.c)
add_library(proto STATIC error.c layout.c ${ops})
target_include_directories(proto PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(proto PUBLIC m)

# How it travels between processes.
file(GLOB wire CONFIGURE_DEPENDS wire/*.c)
add_library(wire STATIC ${wire})
target_link_libraries(wire PUBLIC proto PkgConfig::msgpack)

add_subdirectory(nng)
