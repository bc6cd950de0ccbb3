target_sources(dropforge PRIVATE args.cpp moe.cpp plan.cpp reference.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/align.cu cuda/route.cu)
endif()

add_subdirectory(layer)
