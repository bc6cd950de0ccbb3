target_sources(dropforge PRIVATE args.cpp attention.cpp operands.cpp plan.cpp reference.cpp)
target_sources(dropforge PRIVATE merge.cpp rope.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu cuda/merge.cu cuda/rope.cu)
  dropforge_hopper_kernels(cuda/decode.cu cuda/join.cu cuda/latent.cu cuda/prefill.cu)
endif()

add_subdirectory(sparse)
