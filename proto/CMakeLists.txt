# The contract, which needs no library.
file(GLOB ops CONFIGURE_DEPENDS ops/*.c)
add_library(proto STATIC error.c layout.c ${ops})
target_include_directories(proto PUBLIC ${PROJECT_SOURCE_DIR} include)
target_link_libraries(proto PUBLIC m)

# How it travels between processes.
file(GLOB wire CONFIGURE_DEPENDS wire/*.c)
add_library(wire STATIC ${wire})
target_link_libraries(wire PUBLIC proto PkgConfig::msgpack)

# The GPUs' drivers, as seen without their toolkits.
file(GLOB drivers CONFIGURE_DEPENDS drivers/*.c)
add_library(drivers STATIC ${drivers})
list(JOIN NVIDIA_CHIPS " sm_" nvidia)
list(JOIN AMD_CHIPS " " amd)
target_compile_definitions(drivers PRIVATE NVIDIA_CHIPS="sm_${nvidia}" AMD_CHIPS="${amd}")
target_link_libraries(drivers PUBLIC proto Threads::Threads ${CMAKE_DL_LIBS})

add_subdirectory(nng)
