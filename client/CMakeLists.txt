file(GLOB library CONFIGURE_DEPENDS lib/*.c checkpoint/*.c models/*.c)
add_library(decoded_client SHARED ${library})
set_target_properties(decoded_client PROPERTIES OUTPUT_NAME decoded)
target_include_directories(decoded_client
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
         $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/proto/include>
  PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(decoded_client
  PRIVATE wire drivers nng::nng PkgConfig::jansson Threads::Threads ${CMAKE_DL_LIBS})
public_library(decoded_client)

# Parts of decodectl that the tests also use.
add_library(safetensors STATIC checkpoint/safetensors.c)
target_include_directories(safetensors PUBLIC include)
target_link_libraries(safetensors PUBLIC proto PkgConfig::jansson)
add_library(private_daemon STATIC ctl/private_daemon.c)
target_link_libraries(private_daemon PUBLIC decoded_client wire)

file(GLOB commands CONFIGURE_DEPENDS ctl/*.c ctl/bench/*.c)
list(FILTER commands EXCLUDE REGEX private_daemon)
add_executable(decodectl ${commands})
target_include_directories(decodectl PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(decodectl PRIVATE decoded_client drivers private_daemon safetensors)

target_link_libraries(decodectl PRIVATE kernels nng::nng) # for bench's baselines

add_executable(example_gemv examples/gemv.c)
target_link_libraries(example_gemv PRIVATE decoded_client)
add_executable(example_step examples/step.c)
target_link_libraries(example_step PRIVATE decoded_client)
add_executable(example_generate examples/generate.c)
target_link_libraries(example_generate PRIVATE decoded_client)
add_executable(example_in_process examples/in_process.c)
target_link_libraries(example_in_process PRIVATE decoded_kernels)
