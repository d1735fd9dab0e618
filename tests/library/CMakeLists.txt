# libdecoded against a private daemon.
add_library(library_fixture STATIC fixture.c)
target_link_libraries(library_fixture PUBLIC private_daemon PkgConfig::cmocka PkgConfig::jansson)
add_dependencies(library_fixture decoded)

add_executable(test_library test_library.c)
target_link_libraries(test_library PRIVATE library_fixture)
add_test(NAME library COMMAND test_library)
set_tests_properties(library PROPERTIES LABELS threads TIMEOUT 300)

add_executable(test_models test_models.c)
target_link_libraries(test_models PRIVATE library_fixture Threads::Threads)
add_test(NAME models COMMAND test_models)
set_tests_properties(models PROPERTIES LABELS threads TIMEOUT 300)

add_executable(test_stream_order test_stream_order.c ../conformance/gpu_memory.c)
target_link_libraries(test_stream_order PRIVATE library_fixture drivers)
add_test(NAME stream_order.cuda COMMAND test_stream_order)
set_tests_properties(stream_order.cuda PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
