target_sources(dropforge PRIVATE plan.cpp)

if(DROPFORGE_CUDA)
  dropforge_hopper_kernels(products.cu)
endif()
