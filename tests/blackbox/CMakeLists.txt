# What the Python tests run beside the product.
add_executable(soak_client soak_client.c)
target_link_libraries(soak_client PRIVATE harness decoded_client)
add_executable(soak_talker soak_talker.c)
target_link_libraries(soak_talker PRIVATE decoded_client m)

add_library(faulty_backend MODULE faulty_backend.c)
target_link_libraries(faulty_backend PRIVATE kernels)

add_library(mock_driver MODULE mock_driver.c)
add_library(old_kernel MODULE old_kernel.c)
set_target_properties(old_kernel PROPERTIES COMPILE_OPTIONS "" LINK_OPTIONS "") # no sanitizer
