target_sources(dropforge PRIVATE attend.cpp operands.cpp reference.cpp select.cpp writers.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu cuda/items.cu cuda/top_k.cu)
endif()
