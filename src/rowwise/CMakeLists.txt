target_sources(dropforge PRIVATE activate.cpp loss.cpp norm.cpp operands.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/teams.cu)
endif()
