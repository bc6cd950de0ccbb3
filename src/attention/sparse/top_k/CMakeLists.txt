target_sources(dropforge PRIVATE plan.cpp rank.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(long_rows.cu short_rows.cu)
endif()
