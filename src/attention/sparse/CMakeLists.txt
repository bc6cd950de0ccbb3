target_sources(dropforge PRIVATE attend.cpp operands.cpp reference.cpp select.cpp writers.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu cuda/items.cu)
endif()

add_subdirectory(indexer)
add_subdirectory(nsa)
add_subdirectory(top_k)
