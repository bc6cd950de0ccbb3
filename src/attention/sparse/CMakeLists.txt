target_sources(dropforge PRIVATE args.cpp attend.cpp operands.cpp plan.cpp reference.cpp)
target_sources(dropforge PRIVATE select.cpp writers.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu cuda/items.cu)
  dropforge_hopper_kernels(cuda/narrow.cu cuda/runs.cu cuda/wide.cu)
endif()

add_subdirectory(indexer)
add_subdirectory(nsa)
add_subdirectory(top_k)
