target_sources(dropforge PRIVATE packed.cpp quantized.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(task.cu)
endif()
