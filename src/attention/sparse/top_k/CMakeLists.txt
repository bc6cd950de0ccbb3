target_sources(dropforge PRIVATE rank.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(top_k.cu)
endif()
