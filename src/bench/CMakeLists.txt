# What every worker process has, whichever solution it holds.
add_library(dropforge_timer STATIC worker/cpu.cpp worker/cuda.cpp worker/protocol.cpp
                                   worker/serve.cpp worker/survey.cpp worker/timer.cpp
                                   worker/webgpu.cpp)
dropforge_warnings(dropforge_timer)
target_link_libraries(dropforge_timer PUBLIC dropforge_dataset)
if(DROPFORGE_CUDA)
  target_link_libraries(dropforge_timer PUBLIC CUDA::cudart_static)
endif()

add_library(
  dropforge_bench STATIC
  gdn_heads.cpp gdn_layer.cpp gdn_verify.cpp
  dense.cpp gemm.cpp gemm_reference.cpp narrow.cpp product.cpp quantize.cpp rows.cpp
  bank.cpp grouped.cpp grouped_reference.cpp moe.cpp moe_layer.cpp moe_layer_reference.cpp
  attention.cpp attention_reference.cpp heads.cpp merge.cpp requests.cpp rope.cpp
  loss.cpp rowwise.cpp
  nsa.cpp nsa_reference.cpp pool.cpp
  packed.cpp sparse.cpp sparse_reference.cpp
  contest.cpp custom.cpp domain.cpp explain.cpp indexer.cpp sampler.cpp verdict.cpp
  codec.cpp compare.cpp config.cpp crew.cpp entrant.cpp gdn.cpp hardware.cpp inputs.cpp judge.cpp
  layout.cpp operator.cpp plan.cpp process.cpp report.cpp result.cpp run.cpp worker/library.cpp)
dropforge_warnings(dropforge_bench)
target_compile_definitions(dropforge_bench PUBLIC DROPFORGE_VERSION="${PROJECT_VERSION}")
target_link_libraries(dropforge_bench PUBLIC dropforge_dataset dropforge_timer
                      PRIVATE OpenMP::OpenMP_CXX)

if(DROPFORGE_PYTHON)
  add_library(dropforge_worker MODULE worker/python.cpp)
  dropforge_warnings(dropforge_worker)
  target_link_libraries(dropforge_worker PRIVATE dropforge_timer)
  # Only the entry point is visible, so the CUDA runtime inside stays apart from PyTorch's.
  set_target_properties(dropforge_worker PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_options(dropforge_worker PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS dropforge_worker DESTINATION dropforge/_worker COMPONENT python EXCLUDE_FROM_ALL)
endif()
