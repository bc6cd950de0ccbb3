target_sources(dropforge PRIVATE args.cpp grouped.cpp plan.cpp)

if(DROPFORGE_CUDA)
  dropforge_hopper_kernels(cuda/fp8.cu cuda/16_bit.cu)
endif()
