# Each FOLDER here is a small installation, with bin/ and lib/, whose HIP back end is emulated. The
# programs are copied there because they look for a back end beside themselves.
set(instructions -march=x86-64-v3)

add_library(emulator SHARED collectives.c memory.c runtime.c waves.c)
set_target_properties(emulator PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulated/lib)
target_compile_options(emulator PRIVATE ${instructions} -O3 -ffp-contract=fast)
target_include_directories(emulator PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(emulator PRIVATE hip::headers proto Threads::Threads m)

# emulated_kernels(TARGET SOURCE...) compiles kernels for the CPU.
function(emulated_kernels target)
  add_library(${target} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_compile_definitions(${target} PRIVATE DECODED_HIP_LANGUAGE="tests/emulator/language.cuh")
  target_compile_options(${target} PRIVATE -std=c++17 ${instructions} ${HIP_WARNINGS}
    -Wno-unknown-pragmas -Wno-maybe-uninitialized # it cannot follow a load and its use under one test
    -fno-strict-aliasing -fno-exceptions -fno-plt -fvisibility-inlines-hidden -O1)
  target_link_libraries(${target} PUBLIC proto emulator)
endfunction()

# emulated_backend(FOLDER LIBRARY...)
function(emulated_backend folder)
  add_library(${folder} MODULE)
  set_target_properties(${folder} PROPERTIES OUTPUT_NAME decoded_hip
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/${folder}/lib)
  target_link_libraries(${folder} PRIVATE gpu_host hip_host ${ARGN})
endfunction()

# copy_into(FOLDER bin|lib TARGET...)
function(copy_into folder kind)
  foreach(target ${ARGN})
    set(file $<TARGET_FILE:${target}>)
    if(kind STREQUAL lib)
      set(file $<TARGET_SONAME_FILE:${target}>)
    endif()
    set(into ${CMAKE_BINARY_DIR}/${folder}/${kind})
    add_custom_target(${folder}.${target} DEPENDS ${target} VERBATIM
      COMMAND ${CMAKE_COMMAND} -E make_directory ${into}
      COMMAND ${CMAKE_COMMAND} -E copy_if_different ${file} ${into})
    add_dependencies(${folder} ${folder}.${target})
  endforeach()
endfunction()

set(asan -fsanitize=address --param=asan-use-after-return=0 -g1) # fibers have plain stacks

# sanitized_backend(FOLDER LIBRARY...)
function(sanitized_backend folder)
  emulated_backend(${folder} ${ARGN})
  target_link_options(${folder} PRIVATE -fsanitize=address)
  copy_into(${folder} bin decoded-conformance-asan)
endfunction()

# ASan's library must be the program's first. Only the kernels are instrumented.
add_executable(decoded-conformance-asan ../conformance/runner_direct.c)
target_link_libraries(decoded-conformance-asan PRIVATE conformance_cases)
target_link_options(decoded-conformance-asan PRIVATE -fsanitize=address)

get_property(kernels GLOBAL PROPERTY HIP_KERNELS)
set(gemv ${PROJECT_SOURCE_DIR}/kernels/hip/gemv.hip)

emulated_kernels(asan_kernels ${kernels})
target_compile_options(asan_kernels PRIVATE ${asan})
sanitized_backend(emulated-asan asan_kernels)

list(REMOVE_ITEM kernels ${gemv})
emulated_kernels(other_kernels ${kernels})
emulated_kernels(gemv_kernels ${gemv})
emulated_backend(emulated other_kernels gemv_kernels)
copy_into(emulated bin decoded decodectl decoded-bench decoded-conformance decoded-conformance-daemon
  test_gpu_device)
copy_into(emulated lib decoded_client decoded_bench)

emulated_kernels(emulated_rig_kernels ../bench/rig_gpu.cu)
target_compile_definitions(emulated_rig_kernels PRIVATE "RIG_ROTATION=0,0")
add_library(emulated_rig MODULE)
target_link_libraries(emulated_rig PRIVATE emulated_rig_kernels)
set_target_properties(emulated_rig PROPERTIES OUTPUT_NAME decoded_rig_hip
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulated/lib)

add_executable(test_hip_client test_hip_client.c)
target_link_libraries(test_hip_client PRIVATE private_daemon emulator hip::headers PkgConfig::cmocka)
add_executable(test_hip_runtime test_hip_runtime.c)
target_link_libraries(test_hip_runtime PRIVATE gpu_host hip_host other_kernels gemv_kernels
  hip::headers PkgConfig::cmocka)
add_executable(test_hip_races test_hip_races.c ../conformance/runner_direct.c)
target_link_libraries(test_hip_races PRIVATE harness emulator PkgConfig::cmocka)
set(programs test_hip_client test_hip_runtime test_hip_races)
set_target_properties(${programs} PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/emulated/bin)

# ---- Planted bugs, which test_emulator.py expects to be caught ----

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${gemv})
function(plant name right wrong)
  file(READ ${gemv} source)
  string(REPLACE "${right}" "${wrong}" changed "${source}")
  if(changed STREQUAL source)
    message(FATAL_ERROR "gemv.hip no longer has: ${right}")
  endif()
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "${changed}" @ONLY)
  emulated_kernels(${name} ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_compile_options(${name} PRIVATE ${asan} -O0)
  sanitized_backend(planted-${name} other_kernels ${name})
endfunction()

plant(barrier "__syncthreads()" "(void)0")
# NVIDIA's kind of layout, in which the groups of lanes take turns with the rows.
plant(layout "4 * this_group() + i % 4" "this_group() + 4 * (i % 4)")
plant(overrun "k + 8 * OCTETS <= row.length" "k < row.length")

# ---- Tests ----

add_custom_target(hip_tests DEPENDS decoded_hip decoded_rig_hip decoded decoded-conformance
  decoded_kernels emulated emulated-asan emulated_rig ${programs}
  planted-barrier planted-layout planted-overrun)

# emulator_test(NAME SETTINGS FOLDER PROGRAM ARGUMENT...)
function(emulator_test name settings folder program)
  add_test(NAME emulator.${name} COMMAND ${CMAKE_BINARY_DIR}/${folder}/bin/${program} ${ARGN})
  set_tests_properties(emulator.${name} PROPERTIES LABELS hip TIMEOUT 900
    ENVIRONMENT "${settings};LD_LIBRARY_PATH=${CMAKE_BINARY_DIR}/emulated/lib")
endfunction()

foreach(chip gfx942 gfx950)
  emulator_test(${chip}.asan "EMULATED_CHIP=${chip};EMULATED_UNITS=4" emulated-asan
    decoded-conformance-asan --backend hip --small --runner isolated)
endforeach()
set(chips gfx942 gfx950)
set(real_units 304 256)
foreach(chip units IN ZIP_LISTS chips real_units)
  set(command emulated decoded-conformance --backend hip)
  emulator_test(${chip} EMULATED_CHIP=${chip} ${command} --small)
  # Of the large cases: each format's every code, far addresses and the kernels for large batches,
  emulator_test(${chip}.codes EMULATED_CHIP=${chip} ${command} "*/every_*_code/h16"
    "*/every_x_and_scale_code" "*/every_scale/h16" "*beyond_2_31*" "*/fp8/batch_invariant/h16"
    "*/fp8/batch/300" "*/f32/b600" backend/adopt_refusals)
  # and a request in as many pieces as the real chip makes.
  emulator_test(${chip}.whole "EMULATED_CHIP=${chip};EMULATED_UNITS=${units}" ${command}
    mla_decode/fp8/long/1x40000)
endforeach()

# Through the daemon, with each kind of buffer and either convention for descriptors.
set(command emulated decoded-conformance-daemon --backend hip --small step copy gdn_conv/b --runner)
foreach(runner owned mapped host imported inline)
  emulator_test(${runner} "" ${command} ${runner})
endforeach()
emulator_test(mapped.rocm642 EMULATED_ROCM=6.4.43484 ${command} mapped)
emulator_test(device "" emulated test_gpu_device hip)
emulator_test(client "" emulated test_hip_client)
emulator_test(runtime "" emulated test_hip_runtime)
emulator_test(races "" emulated test_hip_races)
emulator_test(bench "" emulated decoded-bench --backend hip --check
  mla/fp8/4x1024 gemv/w4a4/4096x2048x1 gdn/f32/t1/b1)
# The timing code runs too. Its figures mean nothing here.
emulator_test(bench.timed "" emulated decoded-bench --backend hip gdn/bf16/t1/b1)
