target_sources(dropforge PRIVATE args.cpp gdn.cpp plan.cpp reference.cpp saves.cpp)
target_sources(dropforge PRIVATE cpu/commit.cpp cpu/recurrent.cpp cpu/tile.cpp)
target_sources(dropforge PRIVATE cuda/kda/plan.cpp)

# Without wgpu-native these still build, but no device can be opened for them.
target_sources(dropforge PRIVATE webgpu/kernels.cpp webgpu/launch.cpp webgpu/operands.cpp
                                 webgpu/plan.cpp)
set(shaders call chain chunk gates part recurrent solve spans)
list(TRANSFORM shaders REPLACE ".+" "webgpu/\\0.wgsl")
dropforge_shaders(webgpu/kernels.cpp ${shaders})

if(DROPFORGE_CUDA)
  target_sources(dropforge PRIVATE cuda/launch.cpp ../sm90/tensor_map.cpp)
  dropforge_general_kernels(cuda/commit.cu cuda/decode.cu cuda/recurrent.cu cuda/replay.cu
                            cuda/verify.cu)
  dropforge_hopper_kernels(cuda/chunked/chain.cu cuda/chunked/solve.cu)
  dropforge_hopper_kernels(cuda/kda/chain.cu cuda/kda/index.cu cuda/kda/solve.cu)
endif()
