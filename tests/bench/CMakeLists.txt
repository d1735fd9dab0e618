# The method is a shared library, so that peers.py times other kernels with the very same code.
add_library(decoded_bench SHARED
  bench.c experts.c gdn.c gdn_forms.c gemv.c gqa.c mla.c rig_cpu.c rows.c sample.c samples.c
  workload.c)
target_include_directories(decoded_bench PRIVATE ${UTHASH_INCLUDE_DIR})
target_link_libraries(decoded_bench PRIVATE kernels reference)
target_link_options(decoded_bench PRIVATE LINKER:-Bsymbolic)
set_target_properties(decoded_bench PROPERTIES BUILD_RPATH $ORIGIN)

add_executable(decoded-bench main.c draw.c)
target_link_libraries(decoded-bench PRIVATE decoded_bench proto PkgConfig::jansson)

if(DECODED_HAVE_CUDA)
  add_library(decoded_rig_cuda MODULE rig_gpu.cu)
  target_link_libraries(decoded_rig_cuda PRIVATE proto)
  add_dependencies(decoded_bench decoded_rig_cuda decoded_cuda)
endif()
if(DECODED_HAVE_HIP)
  add_library(decoded_rig_hip MODULE)
  hip_sources(decoded_rig_hip rig_gpu.cu)
  target_link_libraries(decoded_rig_hip PRIVATE proto)
  add_dependencies(decoded_bench decoded_rig_hip decoded_hip)
endif()

add_test(NAME bench_rows COMMAND decoded-bench --backend cpu --check
  mla/*/4x1024 mla/topk/h128/bf16/1x2048 gqa/*/1x1024 gqa/prompt/h9_3x64/512x1024 gemv/w4*/4096x2048x1* gdn/*/b1
  gemv/fp8/2048x4096x1/n8 experts/nvfp4/*/4x8 gdn/fused_log/b8 sample/filtered/b1)
