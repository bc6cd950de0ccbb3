target_sources(dropforge PRIVATE args.cpp combine.cpp layer.cpp plan.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(combine.cu)
endif()
