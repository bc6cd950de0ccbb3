target_sources(dropforge PRIVATE args.cpp layer.cpp plan.cpp reference.cpp cpu/kernels.cpp)

if(DROPFORGE_CUDA)
  dropforge_general_kernels(cuda/conv_body.cu cuda/conv_edges.cu cuda/norm.cu)
  dropforge_hopper_kernels(cuda/decode.cu)
endif()
