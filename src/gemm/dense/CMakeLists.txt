target_sources(dropforge PRIVATE args.cpp dense.cpp operands.cpp plan.cpp reference.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu)
  dropforge_hopper_kernels(cuda/copy.cu cuda/narrow.cu cuda/wide.cu)
endif()
