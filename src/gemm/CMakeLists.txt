target_sources(dropforge PRIVATE operands.cpp)
target_sources(dropforge PRIVATE args.cpp costs.cpp multiply.cpp plan.cpp reference.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/general.cu)
  dropforge_hopper_kernels(cuda/aiter.cu cuda/fp8.cu cuda/mxfp4.cu cuda/nvfp4.cu cuda/upright.cu)
endif()

add_subdirectory(convert)
add_subdirectory(dense)
add_subdirectory(grouped)
